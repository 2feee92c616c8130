from tests.kernels.expected import Expected

LARGEST = ["pixel_shuffle_downsample:navit", "pixel_shuffle:waypoint/nchw", "pixel_shuffle:waypoint/channels-last"]
EXPECTED = {
    "pixel_shuffle_downsample": Expected(backward=True),
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle"), Expected(backward=True, issue_share=0.5)),
}
