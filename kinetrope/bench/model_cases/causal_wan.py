"""One layer of DreamZero's CausalWan, in a denoising pass with a full window."""

from collections.abc import Iterator

from kinetrope.bench.cases import Case, make_case
from kinetrope.bench.workloads.causal_wan import CausalWanBlock


def cases() -> Iterator[Case]:
    medium = {"height": 8, "width": 14, "heads": 4, "words": 64, "image_tokens": 33}
    small = {"height": 1, "width": 3, "heads": 2, "words": 3, "image_tokens": 2}
    yield make_case("block", "dreamzero", CausalWanBlock(22, 40), medium, small)
