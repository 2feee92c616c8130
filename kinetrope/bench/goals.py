"""The speed that the kernels aim for, on a CPU and on an H100 or H200 in bfloat16, judged on one run's ratios."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import geometric_mean

from kinetrope.bench.results import COPY, EAGER, OURS, OURS_COMPILED, CaseResult, Results

_LARGE_BYTES = 64_000_000
_STREAMING_OPS = ("rope", "adaln", "gated_residual", "residual_adaln", "pixel_")


@dataclass(frozen=True)
class Goal:
    text: str
    least: float
    reached: float
    case: str | None  # the worst one, unless the goal is for a mean

    @property
    def met(self) -> bool:
        return self.reached >= self.least


def goals(results: Results) -> Iterator[Goal]:
    """Those goals that the run has the cases and peers for."""
    if results.machine.gpu:
        yield from _gpu_goals([case for case in results.timed if case.dtype == "bfloat16"])
        return
    for dtype in dict.fromkeys(case.dtype for case in results.timed):
        for goal in _cpu_goals([case for case in results.timed if case.dtype == dtype]):
            yield replace(goal, text=f"{goal.text}, in {dtype},")


def _cpu_goals(cases: list[CaseResult]) -> Iterator[Goal]:
    streaming = [case for case in cases if case.op.startswith((*_STREAMING_OPS, "token_confidence"))]
    for peer, label, mean, least in (("compile", "torch.compile", 1.5, 0.95), (EAGER, "eager", 3.0, 1.0)):
        if ratios := _speed_ups(streaming, peer):
            yield Goal(f"the row kernels' geometric mean ÷ {label}", mean, geometric_mean(ratios.values()), None)
            yield from _each(f"the worst of them ÷ {label}", least, ratios)
    large = [case for case in streaming if case.least_bytes > 16_000_000 and case.dtype == "float32"]
    yield from _each("those over 16 MB ÷ a copy", 0.85, _speed_ups(large, COPY))
    rings = [case for case in cases if case.op == "ring_attention"]
    ratios = _speed_ups(rings, EAGER, "compile", "sdpa-flash", "flash-in-place", "flex")
    yield from _each("ring attention ÷ the fastest peer", 1.0, ratios)
    yield from _each("the same for one query", 1.5, {name: ratios[name] for name in ratios if name.endswith("decode")})
    yield from _each(
        "SmolVLM's caption ÷ stock", 1.1, _speed_ups([case for case in cases if case.op == "caption"], EAGER)
    )


def _gpu_goals(cases: list[CaseResult]) -> Iterator[Goal]:
    streaming = [case for case in cases if case.op.startswith(_STREAMING_OPS)]
    waypoint = [case for case in cases if case.id.startswith("ring_attention:waypoint")]
    large = [case for case in cases if case.id.startswith(("ring_attention:dreamzero", "varlen_attention:navit"))]

    shares = {case.id: case.copy_share for case in streaming if case.least_bytes >= _LARGE_BYTES}
    yield from _each("RoPE, AdaLN and shuffles of 64 MB or more ÷ a copy", 0.9, shares)
    yield from _each("RoPE, AdaLN and shuffles ÷ torch.compile", 1.0, _speed_ups(streaming, "compile"))
    for peer, label, least in (("compile", "torch.compile", 1.2), (EAGER, "eager", 4.0)):
        if ratios := _speed_ups(streaming, peer):
            yield Goal(f"their geometric mean ÷ {label}", least, geometric_mean(ratios.values()), None)
    yield from _each("Waypoint's ring ÷ FlexAttention", 1.3, _speed_ups(waypoint, "flex"))
    yield from _each("Waypoint's ring ÷ the best SDPA", 1.0, _speed_ups(waypoint, EAGER, "sdpa-cudnn", "sdpa-flash"))
    yield from _each(
        "DreamZero and NaViT ÷ FlashAttention-2",
        1.0,
        _speed_ups(large, "flash-attn", "sdpa-flash", "flash-in-place", "varlen"),
    )
    yield from _each("DreamZero and NaViT ÷ cuDNN", 1 / 1.15, _speed_ups(large, "sdpa-cudnn", "cudnn-in-place"))

    steps = [case for case in cases if case.id == "step:waypoint/720p"]
    rates = {case.id: 4e6 / case.timings[OURS].median_us for case in steps}
    yield from _each("Waypoint's RGB frames a second (160 is 25 ms a step)", 160, rates)
    yield from _each("Waypoint's step ÷ torch.compile", 1.3, _speed_ups(steps, "compile"))

    towers = [case for case in cases if case.id == "encode:navit/mixed"]
    yield from _each("NaViT on a mixed batch ÷ the transformers tower", 1.3, _speed_ups(towers, EAGER))

    blocks = [case for case in cases if case.id == "block:dreamzero"]
    yield from _each("DreamZero's block ÷ upstream's", 1.25, _speed_ups(blocks, EAGER))
    compiled = {case.id: case.speed_up("compile", ours=OURS_COMPILED) for case in blocks}
    yield from _each("the same, both compiled", 1.0, {name: ratio for name, ratio in compiled.items() if ratio})

    passes = {case.id: case.copy_share for case in cases if case.id == "pass:llada2/mini"}
    yield from _each("LLaDA2's pass ÷ reading its active weights", 0.5, passes)


def _speed_ups(cases: list[CaseResult], *peers: str) -> dict[str, float]:
    """Over the fastest of these peers."""
    ratios = {case.id: [ratio for ratio in map(case.speed_up, peers) if ratio is not None] for case in cases}
    return {name: min(found) for name, found in ratios.items() if found}


def _each(text: str, least: float, ratios: dict[str, float]) -> Iterator[Goal]:
    if ratios:
        worst = min(ratios, key=ratios.__getitem__)
        yield Goal(text, least, ratios[worst], worst)
