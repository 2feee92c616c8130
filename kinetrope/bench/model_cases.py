"""Whole models and blocks, for `bench --models`. They have random weights, and are shrunk on a CPU."""

from collections.abc import Iterator

from kinetrope.bench.cases import Case, make_case
from kinetrope.bench.workloads.diffusers_blocks import FluxBlock, H3Block, QwenImageBlock, WanBlock
from kinetrope.bench.workloads.navit import NaViTEncode
from kinetrope.bench.workloads.waypoint import WaypointStep


def _waypoint() -> Iterator[Case]:
    # Four layers are the fewest that have every kind: local and global, with the controller and without.
    small = {"height": 1, "width": 2, "layers": 4, "kv_heads": 1, "decoder_width": 4}
    for name, height in (("720p", 16), ("360p", 8)):
        medium = {"height": height * 3 // 8, "width": height * 3 // 4, "layers": 4, "kv_heads": 2, "decoder_width": 16}
        for worlds in (1, 2, 4, 8):
            suffix = f"-{worlds}-worlds" if worlds > 1 else ""
            yield make_case("step", f"waypoint/{name}{suffix}", WaypointStep(height, 2 * height, worlds), medium, small)


def _navit() -> Iterator[Case]:
    # Pictures of 448², 640×480, 1024² and 1080p, and four seconds of video.
    real = NaViTEncode(images=((32, 32), (34, 46), (74, 74), (78, 138)), clips=((18, 32),))
    medium = {"images": ((12, 12), (8, 36), (34, 4)), "clips": ((4, 8),), "layers": 4, "heads": 4}
    small = {"images": ((2, 34), (4, 2)), "clips": ((2, 2),), "frames": 4, "layers": 2, "heads": 1}
    yield make_case("encode", "navit/mixed", real, medium, small)


def _diffusers() -> Iterator[Case]:
    for name, real in {
        "wan": WanBlock(32760, 40, words=512),  # 14B, 81 frames of 832×480
        "flux": FluxBlock(4096, 24, words=512),  # 1024²
        "qwen-image": QwenImageBlock(6889, 24, words=128),  # 1328²
        "h3": H3Block(59008, 56),  # 209 frames of 1248×768
    }.items():
        medium, small = {"tokens": 384, "heads": 4, "words": real.words // 8}, {"tokens": 7, "heads": 1}
        yield make_case("block", name, real, medium, small | {"words": min(real.words, 3)})


MODEL_CASES: tuple[Case, ...] = (
    *_waypoint(),
    *_navit(),
    *_diffusers(),
)
