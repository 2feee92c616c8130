"""The speed that the kernels aim for, on a CPU and on an H100 or H200 in bfloat16, judged on one run's ratios."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from statistics import geometric_mean

from kinetrope.bench.cases import CASES
from kinetrope.bench.peers import COMPILE, COPY, CUDNN, EAGER, FLASH, OURS_COMPILED, PEERS, SDPA, UNQUANTISED
from kinetrope.bench.results import OURS, CaseResult, Results
from kinetrope.bench.training import SUFFIX
from kinetrope.bench.workloads.eight_bits import is_8bit
from kinetrope.bench.workloads.recorded import is_recorded

_LARGE_BYTES = 64_000_000


@dataclass(frozen=True)
class Goal:
    text: str
    least: float
    reached: float
    case: str | None  # the worst one, unless the goal is for a mean
    card: str = "an H100"

    @property
    def met(self) -> bool:
        return self.reached >= self.least


def goals(results: Results) -> Iterator[Goal]:
    """Those goals that the run has the cases and peers for."""
    forward = [case for case in results.timed if not case.id.endswith(SUFFIX) and not is_recorded(case.id)]
    quantised = [case for case in forward if is_8bit(case.id) and case.dtype == "bfloat16"]
    forward = [case for case in forward if not is_8bit(case.id)]
    if results.machine.gpu:
        yield from _gpu_goals([case for case in forward if case.dtype == "bfloat16"])
        if ratios := _speed_ups(_named(quantised, "step:waypoint/720p-*"), UNQUANTISED):
            least, card = (1.8, "an RTX 4090 or 5090") if "RTX" in results.machine.device else (1.15, "an H100")
            best = max(ratios, key=ratios.__getitem__)
            yield Goal("Waypoint's step in the better 8 bits ÷ bfloat16", least, ratios[best], best, card)
        return
    for dtype in dict.fromkeys(case.dtype for case in forward):
        for goal in _cpu_goals([case for case in forward if case.dtype == dtype]):
            yield replace(goal, text=f"{goal.text}, in {dtype},")


def _cpu_goals(cases: list[CaseResult]) -> Iterator[Goal]:
    memory_bound = _memory_bound(cases, "cpu")
    for peer, label, mean, least in ((COMPILE, "torch.compile", 1.5, 0.95), (EAGER, "eager", 3.0, 1.0)):
        if ratios := _speed_ups(memory_bound, peer):
            yield Goal(f"the row kernels' geometric mean ÷ {label}", mean, geometric_mean(ratios.values()), None)
            yield from _each(f"the worst of them ÷ {label}", least, ratios)
    large = [case for case in memory_bound if case.least_bytes > 16_000_000 and case.dtype == "float32"]
    yield from _each("those over 16 MB ÷ a copy", 0.85, _speed_ups(large, COPY))
    ratios = _speed_ups(_named(cases, "ring_attention:*"), *PEERS)
    yield from _each("ring attention ÷ the fastest peer", 1.0, ratios)
    yield from _each("the same for one query", 1.5, {name: ratios[name] for name in ratios if name.endswith("decode")})
    yield from _each("SmolVLM's caption ÷ stock", 1.05, _speed_ups(_named(cases, "caption:*"), EAGER))


def _gpu_goals(cases: list[CaseResult]) -> Iterator[Goal]:
    memory_bound = _memory_bound(cases, "gpu")
    waypoint = _named(cases, "ring_attention:waypoint*")
    large = _named(cases, "ring_attention:dreamzero*", "varlen_attention:navit*")

    shares = {case.id: case.copy_share for case in memory_bound if case.least_bytes >= _LARGE_BYTES}
    yield from _each("RoPE, AdaLN and shuffles of 64 MB or more ÷ a copy", 0.9, shares)
    yield from _each("RoPE, AdaLN and shuffles ÷ torch.compile", 1.0, _speed_ups(memory_bound, COMPILE))
    for peer, label, least in ((COMPILE, "torch.compile", 1.2), (EAGER, "eager", 4.0)):
        if ratios := _speed_ups(memory_bound, peer):
            yield Goal(f"their geometric mean ÷ {label}", least, geometric_mean(ratios.values()), None)
    for text, least, peer, names in (
        (
            "Self-Forcing's and DreamZero's rings",
            1.1,
            "cudnn-in-place",
            ("ring_attention:self-*", "ring_attention:dream*"),
        ),
        ("Waypoint's ring", 1.2, "cudnn-in-place", ("ring_attention:waypoint*",)),
        ("Flux's and Wan's attention", 1.0, "sdpa-cudnn", ("attention:flux", "attention:wan")),
    ):
        yield from _each(f"{text} ÷ cuDNN", least, _speed_ups(_named(cases, *names), peer))
    yield from _each("Waypoint's ring ÷ FlexAttention", 1.3, _speed_ups(waypoint, "flex"))
    yield from _each("Waypoint's ring ÷ the best SDPA", 1.0, _speed_ups(waypoint, *_group(SDPA)))
    yield from _each("DreamZero and NaViT ÷ FlashAttention-2", 1.0, _speed_ups(large, *_group(FLASH)))
    yield from _each("NaViT ÷ cuDNN", 1 / 1.15, _speed_ups(_named(cases, "varlen_attention:navit*"), *_group(CUDNN)))

    steps = _named(cases, "step:waypoint/720p")
    rates = {case.id: 4e6 / case.timings[OURS].median_us for case in steps}
    yield from _each("Waypoint's RGB frames a second (222 is 18 ms a step)", 4000 / 18, rates)
    yield from _each("Waypoint's step ÷ torch.compile", 1.3, _speed_ups(steps, COMPILE))

    towers = _named(cases, "encode:navit/mixed")
    yield from _each("NaViT on a mixed batch ÷ the transformers tower", 1.3, _speed_ups(towers, EAGER))

    blocks = _named(cases, "block:dreamzero")
    yield from _each("DreamZero's block ÷ upstream's", 1.25, _speed_ups(blocks, EAGER))
    compiled = {case.id: case.speed_up(COMPILE, ours=OURS_COMPILED) for case in blocks}
    yield from _each("the same, both compiled", 1.0, {name: ratio for name, ratio in compiled.items() if ratio})

    chunks = _named(cases, "chunk:longlive")
    yield from _each("a chunk of video ÷ upstream's shifting cache", 1.3, _speed_ups(chunks, EAGER))

    passes = {case.id: case.copy_share for case in _named(cases, "pass:llada2/mini")}
    yield from _each("LLaDA2's pass ÷ reading its active weights", 0.5, passes)


def _memory_bound(cases: list[CaseResult], device: str) -> list[CaseResult]:
    ops = {case.op for case in CASES if device in case.real.traits.bandwidth_goals}
    return [case for case in cases if case.op in ops]


def _named(cases: list[CaseResult], *patterns: str) -> list[CaseResult]:
    return [case for case in cases if any(fnmatchcase(case.id, pattern) for pattern in patterns)]


def _group(group: str) -> list[str]:
    return [name for name, peer in PEERS.items() if group in peer.groups]


def _speed_ups(cases: list[CaseResult], *peers: str) -> dict[str, float]:
    """Over the fastest of these peers."""
    ratios = {case.id: [ratio for ratio in map(case.speed_up, peers) if ratio is not None] for case in cases}
    return {name: min(found) for name, found in ratios.items() if found}


def _each(text: str, least: float, ratios: dict[str, float]) -> Iterator[Goal]:
    if ratios:
        worst = min(ratios, key=ratios.__getitem__)
        yield Goal(text, least, ratios[worst], worst)
