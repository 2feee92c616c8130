from tests.kernels.expected import Expected

LARGEST = ["rope:dreamzero", "rope:qwen3-vl"]
EXPECTED = {
    "rope": Expected(backward=True, issue_share=0.5),
    "rope_with_value_residual": Expected(backward=True, issue_share=0.5, scalar_bits=(16,)),
}
