from tests.kernels.expected import Expected

LARGEST = ["token_confidence:llada2"]
EXPECTED = {
    "token_confidence": Expected(
        streams=False,
        most_launches=2,
        issue_share=0.8,  # an exponential and an argmax for every two bytes cannot be done in half
        scalar_kernels=("confidence_merge_kernel",),
        scalar_stores=("confidence_kernel",),
    )
}
