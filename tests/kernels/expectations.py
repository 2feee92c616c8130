"""What the tests expect of each workload's compiled kernels, at any size."""

from dataclasses import dataclass, replace

from kinetrope.bench.workloads import attention, confidence, eight_bits, experts, grouped, ring, rope

# Between them, these launch each kernel in its largest form.
EVERY_KERNEL = [
    "rope:dreamzero",
    "rope:qwen3-vl",
    "residual_adaln:h3",
    "activation:waypoint",
    "varlen_attention:navit/window",
    "ring_attention:dreamzero",
    "ring_attention:waypoint/360p",
    "ring_append:dreamzero",
    "pixel_shuffle_downsample:navit",
    "pixel_shuffle:waypoint/nchw",
    "pixel_shuffle:waypoint/channels-last",
    "token_confidence:llada2",
    "grouped_linear:llada2/prompt",
    "route_experts:llada2",
    "expert_mlp:llada2/prompt",
    "weighted_sum:llada2",
    "quantize:waypoint/int8",
    "quantized_linear:dreamzero/int8",
]


@dataclass(frozen=True)
class Expected:
    tensor_cores: bool = False
    key_mask: bool = False  # so it loads single bytes, and masks every tile
    eight_bits: bool = False  # so it has no gradient, and moves scales one at a time
    most_launches: int = 1
    scalar_bits: tuple[int, ...] = ()  # the widths of the single numbers that it reads or writes for a whole row
    scalar_kernels: tuple[str, ...] = ()  # those that load and store single numbers, not 128 bits at a time
    scalar_stores: tuple[str, ...] = ()  # those that only store so


ATTENTION = Expected(tensor_cores=True, most_launches=2)
BY_WORKLOAD = {
    attention.Dense: ATTENTION,
    attention.PaddedBatch: replace(ATTENTION, key_mask=True),
    attention.Varlen: ATTENTION,
    confidence.Confidence: Expected(
        most_launches=2, scalar_kernels=("confidence_merge_kernel",), scalar_stores=("confidence_kernel",)
    ),
    eight_bits.QuantizedLinear: Expected(tensor_cores=True),
    experts.Router: Expected(most_launches=2, scalar_kernels=("router_logits_kernel", "route_kernel")),
    experts.ExpertMLP: Expected(tensor_cores=True, most_launches=3, scalar_kernels=("sort_pairs_kernel",)),
    experts.WeightedSum: Expected(scalar_bits=(32,)),
    grouped.Grouped: Expected(tensor_cores=True),
    ring.RingAttention: ATTENTION,
    ring.RingAppend: Expected(most_launches=2, scalar_kernels=("ring_advance_kernel",)),
    rope.ValueResidual: Expected(scalar_bits=(16,)),
}


def expected_of(workload):
    found = next((BY_WORKLOAD[kind] for kind in type(workload).__mro__ if kind in BY_WORKLOAD), Expected())
    return replace(found, eight_bits=type(workload).__module__ == eight_bits.__name__)
