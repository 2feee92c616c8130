"""LLaDA2's prefix cache against rerunning the window, and one pass against reading its active weights."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kinetrope.bench.cases import Case, make_case
from kinetrope.bench.workloads.llada2 import LLaDA2Run


def cases() -> Iterator[Case]:
    narrow: dict[str, Any] = {"layers": 4, "width": 512, "experts": 16, "vocabulary": 4096}
    small = {"prompt": 8, "new_tokens": 8, "block_length": 4, "layers": 2, "width": 64, "experts": 16, "vocabulary": 64}
    mini = LLaDA2Run(whole=True)
    yield make_case("generate", "llada2/narrow", replace(mini, **narrow), {}, small)
    # Whole, these two take a CPU many minutes, so there they time one pass unless given `--set whole=true`.
    # Two layers, the second with experts, take 5.6 GiB in float32.
    yield make_case("generate", "llada2/real-width", mini, {"layers": 2, "whole": False}, small)
    yield make_case("generate", "llada2/long-prompt", replace(mini, prompt=2048), {**narrow, "whole": False}, small)
    yield make_case("pass", "llada2/mini", LLaDA2Run(whole=False), {**narrow, "experts": 256}, small)
