"""The one list of cases, which feeds `verify`, `bench`, `inspect`, `tune` and the tests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from kinetrope.bench.workloads.activation import Activation
from kinetrope.bench.workloads.adaln import AdaLN
from kinetrope.bench.workloads.attention import Dense, Varlen
from kinetrope.bench.workloads.confidence import Confidence
from kinetrope.bench.workloads.grouped import Grouped
from kinetrope.bench.workloads.problem import Workload
from kinetrope.bench.workloads.ring import RingAppend, RingAttention
from kinetrope.bench.workloads.rope import Rope
from kinetrope.bench.workloads.shuffle import Downsample, ImageShuffle


@dataclass(frozen=True)
class Case:
    op: str
    name: str  # the model, and after a slash which of its calls
    real: Workload
    medium: Workload  # for timing on a CPU
    small: Workload  # for the interpreter: real widths, few and awkward lengths

    @property
    def model(self) -> str:
        return self.name.partition("/")[0]

    @property
    def id(self) -> str:
        return f"{self.op}:{self.name}"


def make_case(op: str, name: str, real: Workload, medium: dict[str, Any], small: dict[str, Any]) -> Case:
    return Case(op, name, real, replace(real, **medium), replace(real, **small))


def _rope() -> Iterator[Case]:
    for name, real in {
        "waypoint": Rope(512, 32, 16, 64, 32, interleaved=True, norm="head"),
        "dreamzero": Rope(1785, 40, 40, 128, 64, interleaved=True, norm="token", weights=True, eager_float64=True),
        "navit": Rope(10764, 16, 16, 96, 48),
        "h3": Rope(59008, 56, 56, 128, 48, norm="head", weights=True, fused_qkv=False),
        "llada2": Rope(32, 16, 4, 128, 32, norm="head", weights=True),
        "qwen2.5-vl": Rope(10764, 16, 16, 80, 40),
        "qwen3-vl": Rope(10764, 16, 16, 72, 36),
    }.items():
        small = {"tokens": 3, "batch": 1 if real.weights else 2}
        yield make_case("rope", name, real, {"tokens": min(real.tokens, 512)}, small)


def _adaln() -> Iterator[Case]:
    models = {
        "waypoint": AdaLN(512, 2048, norm="rms", conditioning="shared"),
        "dreamzero": AdaLN(1785, 5120, conditioning="index", rows=2),
        "navit": AdaLN(10764, 1536, weight=True, bias=True),
        "h3": AdaLN(59008, 5376, norm="rms", conditioning="index", rows=12, weight=True),
        "llada2": AdaLN(32, 2048, norm="rms", weight=True),
        "flux": AdaLN(4608, 3072, batch=2, conditioning="sample"),
        "self-forcing": AdaLN(4680, 1536, conditioning="frame", rows=3),
    }
    for op in ("adaln", "gated_residual", "residual_adaln"):
        for name, real in models.items():
            if op == "gated_residual" and name not in ("waypoint", "dreamzero", "h3"):
                continue
            real = replace(real, residual=op != "adaln", norm=None if op == "gated_residual" else real.norm)
            rows = min(real.rows, 3)
            yield make_case(op, name, real, {"tokens": min(real.tokens, 513)}, {"tokens": 3, "batch": 2, "rows": rows})


def _activation() -> Iterator[Case]:
    for name, real in {
        "waypoint": Activation(512, 8192, "silu"),
        "smolvlm": Activation(1024, 3072, "gelu_tanh", batch=17),
        "llada2": Activation(32, 5120, "silu", gated=True),
    }.items():
        yield make_case("activation", name, real, {"batch": 1}, {"tokens": 3, "batch": 2})


def _attention() -> Iterator[Case]:
    two_heads = {"heads": 2, "kv_heads": 2}
    yield make_case(
        "attention",
        "dreamzero/text",
        Dense(1785, 512, 40, 40, 128),
        {"queries": 512, "heads": 8, "kv_heads": 8},
        {"queries": 35, "keys": 70, **two_heads},
    )
    yield make_case(
        "attention",
        "llada2/prompt",
        Dense(2048, 2048, 16, 4, 128, causal_block=32),
        {"queries": 512, "keys": 512},
        {"queries": 40, "keys": 100, "heads": 4, "kv_heads": 1},
    )
    # The windows of a 1080p picture; that picture with a 1024-pixel square and a 640×480 one; 112-pixel windows.
    windows = (*[1024] * 4, 320) * 2 + (*[448] * 4, 140)
    for name, real, medium in (
        ("navit/window", Varlen(windows, 16, 96), (1024, 448, 64, 28)),
        ("navit/full", Varlen((10764, 5476, 1564), 16, 96), (1024, 576, 576)),
        ("qwen2.5-vl/window", Varlen((64,) * 168, 16, 80), (64,) * 32),
        ("qwen3-vl", Varlen((10764,), 16, 72), (1024,)),
    ):
        small = (4, 132, 0, 30) if real.head_dim == 96 and max(real.lengths) == 1024 else (20, 70)
        yield make_case("varlen_attention", name, real, {"lengths": medium, "heads": 4}, {"lengths": small, "heads": 1})


def _ring() -> Iterator[Case]:
    local = RingAttention(16, 512, 16, 64, clock=41, group=2)
    llada2 = RingAttention(1024, 32, 4, 128, clock=127, group=4)
    for name, real, medium, small in (
        ("waypoint/720p", local, {"frame_tokens": 128}, {"frame_tokens": 18}),
        (
            "waypoint/720p-global",
            replace(local, window=128, dilation=8, clock=137),
            {"frame_tokens": 128},
            {"frame_tokens": 9, "clock": 152},
        ),
        ("waypoint/360p", replace(local, frame_tokens=128), {"frame_tokens": 32}, {"frame_tokens": 18, "clock": 0}),
        ("waypoint/4-worlds", replace(local, streams=4), {"frame_tokens": 32}, {"frame_tokens": 5, "clock": 7}),
        (
            "dreamzero",
            RingAttention(9, 880, 40, 128, clock=11, frames=2, extra=25),
            {"frame_tokens": 110, "kv_heads": 8},
            {"frame_tokens": 11},
        ),
        (
            "self-forcing",
            RingAttention(12, 1560, 12, 128, clock=18, frames=3, sink=3),
            {"frame_tokens": 104, "kv_heads": 4},
            {"frame_tokens": 13},
        ),
        ("llada2/4k", llada2, {"window": 128}, {"window": 16, "clock": 3, "frames": 2, "causal_block": 32, "group": 1}),
        ("smolvlm/decode", RingAttention(8192, 1, 3, 64, clock=4095, group=3), {}, {"window": 128, "clock": 70}),
        ("llada2/32k", replace(llada2, clock=1023), {"clock": 511}, {"window": 16, "clock": 9, "group": 1}),
    ):
        yield make_case("ring_attention", name, real, medium, {"kv_heads": 1, **small})
    for name, append in (
        ("waypoint", RingAppend(16, 512, 16, 64, clock=41)),
        ("dreamzero", RingAppend(9, 880, 40, 128, clock=17, frames=2)),
    ):
        small = {"frame_tokens": 3, "kv_heads": 4, "streams": 2}
        yield make_case("ring_append", name, append, {"frame_tokens": append.frame_tokens // 8}, small)


def _shuffle() -> Iterator[Case]:
    yield make_case(
        "pixel_shuffle_downsample",
        "navit",
        Downsample(((78, 138), (74, 74), (34, 46)), 1536, permuted=True),
        {"grids": ((34, 46), (32, 32))},
        {"grids": ((2, 6), (2, 2), (4, 2))},
    )
    yield make_case(
        "pixel_shuffle_downsample",
        "smolvlm",
        Downsample(((32, 32),) * 17, 768, factor=4, order="cell"),
        {"grids": ((32, 32),) * 4},
        {"grids": ((4, 8),) * 2},
    )
    for op, real in (
        ("pixel_shuffle", ImageShuffle(4, 12, 256, 512, down=False)),
        ("pixel_unshuffle", ImageShuffle(4, 3, 512, 1024, down=True)),
    ):
        for name, channels_last in (("waypoint/nchw", False), ("waypoint/channels-last", True)):
            small = {"batch": 2, "height": 4, "width": 144}
            yield make_case(op, name, replace(real, channels_last=channels_last), {"batch": 1}, small)


def _confidence() -> Iterator[Case]:
    yield make_case("token_confidence", "llada2", Confidence(32, 157184), {}, {"tokens": 2})


def _grouped() -> Iterator[Case]:
    for name, real in {
        "llada2/gate-up": Grouped(256, 256, 2048, 1024),
        "llada2/down": Grouped(256, 256, 512, 2048),
        "llada2/prompt": Grouped(16384, 256, 2048, 1024),
    }.items():
        medium, small = {"rows": real.rows // 32, "groups": 8}, {"rows": 5 if real.rows < 1024 else 70, "groups": 3}
        yield make_case("grouped_linear", name, real, medium, {**small, "outputs": 80})


CASES = (*_rope(), *_adaln(), *_activation(), *_attention(), *_ring(), *_shuffle(), *_confidence(), *_grouped())


def select(ops: Sequence[str] = (), shapes: Sequence[str] = (), among: Sequence[Case] = CASES) -> list[Case]:
    """The cases of these ops, and of these models or case names; of all, where none is named."""
    all_ops, models = list(dict.fromkeys(case.op for case in among)), list(dict.fromkeys(case.model for case in among))
    ops = [_known("op", op.replace("-", "_"), all_ops, all_ops) for op in ops]
    shapes = [_known("model", shape, [*models, *(case.name for case in among)], models) for shape in shapes]
    chosen = [case for case in among if case.op in (ops or all_ops) and {case.model, case.name} & {*(shapes or models)}]
    if not chosen:
        available = ", ".join(dict.fromkeys(case.model for case in among if case.op in ops))
        raise ValueError(f"{', '.join(shapes)} has no case for {', '.join(ops)}; these do: {available}")
    return chosen


def _known(kind: str, name: str, accepted: Sequence[str], listed: Sequence[str]) -> str:
    if name not in accepted:
        hint = "".join(f" Did you mean {guess}?" for guess in get_close_matches(name, accepted, n=1))
        raise ValueError(f"unknown {kind} {name!r}.{hint} The {kind}s are {', '.join(listed)}")
    return name
