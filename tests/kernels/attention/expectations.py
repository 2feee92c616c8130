from tests.kernels.expected import Expected

LARGEST = [
    "varlen_attention:navit/window",
    "ring_attention:dreamzero",
    "ring_attention:waypoint/360p",
    "attention:wan/int8",
]
EXPECTED = dict.fromkeys(
    ("attention", "varlen_attention", "ring_attention"),
    Expected(
        backward=True,
        streams=False,
        tensor_cores=True,
        attention=True,
        most_launches=2,
        scalar_kernels=("attention_merge_kernel",),
    ),
)
