from tests.kernels.expected import Expected

LARGEST = ["ring_append:dreamzero"]
EXPECTED = {"ring_append": Expected(streams=False, most_launches=2, scalar_kernels=("ring_advance_kernel",))}
