"""One block of each diffusers model that `patch` knows."""

from collections.abc import Iterator

from kinetrope.bench.cases import Case, make_case
from kinetrope.bench.workloads.diffusers_blocks import FluxBlock, H3Block, QwenImageBlock, WanBlock


def cases() -> Iterator[Case]:
    for name, real in {
        "wan": WanBlock(32760, 40, words=512),  # 14B, 81 frames of 832×480
        "flux": FluxBlock(4096, 24, words=512),  # 1024²
        "qwen-image": QwenImageBlock(6889, 24, words=128),  # 1328²
        "h3": H3Block(59008, 56),  # 209 frames of 1248×768
    }.items():
        medium, small = {"tokens": 384, "heads": 4, "words": real.words // 8}, {"tokens": 7, "heads": 1}
        yield make_case("block", name, real, medium, small | {"words": min(real.words, 3)})
