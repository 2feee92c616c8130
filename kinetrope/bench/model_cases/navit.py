"""NaViT on a mixed batch."""

from collections.abc import Iterator

from kinetrope.bench.cases import Case, make_case
from kinetrope.bench.workloads.navit import NaViTEncode


def cases() -> Iterator[Case]:
    # Pictures of 448², 640×480, 1024² and 1080p, and four seconds of video.
    real = NaViTEncode(images=((32, 32), (34, 46), (74, 74), (78, 138)), clips=((18, 32),))
    medium = {"images": ((12, 12), (8, 36), (34, 4)), "clips": ((4, 8),), "layers": 4, "heads": 4}
    small = {"images": ((2, 34), (4, 2)), "clips": ((2, 2),), "frames": 4, "layers": 2, "heads": 1}
    yield make_case("encode", "navit/mixed", real, medium, small)
