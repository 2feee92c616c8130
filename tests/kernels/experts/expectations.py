from tests.kernels.expected import Expected

LARGEST = ["grouped_linear:llada2/prompt", "route_experts:llada2", "expert_mlp:llada2/prompt", "weighted_sum:llada2"]
EXPECTED = {
    "grouped_linear": Expected(streams=False, tensor_cores=True),
    "route_experts": Expected(streams=False, most_launches=2, scalar_kernels=("router_logits_kernel", "route_kernel")),
    "expert_mlp": Expected(streams=False, tensor_cores=True, most_launches=3, scalar_kernels=("sort_pairs_kernel",)),
    "weighted_sum": Expected(issue_share=0.5, scalar_bits=(32,)),
}
