"""A recorded call as a workload: its layouts and options, on random values."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import kinetrope
from kinetrope._checks import check_int
from kinetrope.bench.accuracy import outputs_of
from kinetrope.bench.workloads import activation, adaln, attention, eight_bits, ring, rope
from kinetrope.bench.workloads.problem import Case, Filler, Problem, Traits, Workload, bytes_of
from kinetrope.kernels.runtime.calls import EIGHT_BITS
from kinetrope.ops import PackedGrids, Quantized
from kinetrope.ops._intercept import OPS

_PREFIX = "recorded/"
_FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16, "float64": torch.float32}
_DTYPES = _FLOATS | {name: getattr(torch, name) for name in "bool uint8 int8 int16 int32 int64 float8_e4m3fn".split()}
_MOST_ELEMENTS = 2**35  # that one tensor may span
_MOST_EMPTY_SPANS = 1024  # which pad a batch. Each span is a step of a loop on the host.
_SHUFFLES = ("pixel_shuffle", "pixel_unshuffle", "pixel_shuffle_downsample")
_PRODUCTS = ("quantized_linear", "grouped_linear", "expert_mlp", "route_experts")
# The plain code that a model would run. The other ops are timed beside their twins.
_FORMULAS: dict[str, Any] = {
    "adaln": adaln.adaln,
    "gated_residual": adaln.gated_residual,
    "residual_adaln": adaln.residual_adaln,
    "activation": activation.activation,
    "rope": rope.rope,
    "quantize": lambda x: x,
    "quantized_linear": lambda x, weight, bias=None: F.linear(x, weight, None if bias is None else bias.to(x.dtype)),
}
_WITH_BACKWARD = ("adaln", "gated_residual", "residual_adaln", "rope", "attention", "varlen_attention", *_SHUFFLES)


@dataclass(frozen=True)
class Recorded(Workload):
    op: str
    arguments: str  # JSON

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return Traits(attention=self.op.endswith("attention"))

    @property
    def shape(self) -> str:
        return "×".join(map(str, _first(json.loads(self.arguments))["shape"]))

    def build(self, fill: Filler) -> Problem:
        stated = json.loads(self.arguments)
        given = {name: self._make(name, value, stated, fill) for name, value in stated.items()}
        for name in ("", "_k") if self.op == "varlen_attention" else ():
            if f"max_seqlen{name}" in given:
                given[f"max_seqlen{name}"] = max(b - a for a, b in pairwise(_bounds(f"cu_seqlens{name}", stated)))
        floats = {name: x for name, x in given.items() if isinstance(x, Tensor) and x.is_floating_point()}
        names = [name for name in floats if name not in ("cos", "sin")] or [
            name for name in given if name == "x" and self.op in _SHUFFLES
        ]
        inputs = tuple(floats.get(name, given[name]) for name in names) or (
            fill.normal(1),
        )  # whose dtype the formula takes
        rounding = given.get("dtype" if self.op == "quantize" else "quantize")
        is_8bit = rounding is not None or any(isinstance(x, Quantized) for x in given.values())

        def op(*tensors: Tensor) -> Any:
            return OPS[self.op](**given | dict(zip(names, tensors, strict=False)))

        def twin(*tensors: Tensor) -> Any:
            with kinetrope.backend("torch"):
                return op(*tensors)

        def formula(*tensors: Tensor) -> Any:
            wide = torch.float64 if tensors[0].dtype is torch.float64 else fill.dtype
            plain = {name: x.dequantize(wide) if isinstance(x, Quantized) else x for name, x in given.items()}
            plain = {name: x for name, x in plain.items() if name not in ("quantize", "dtype", "score_bound")}
            return self._plainly(plain | dict(zip(names, tensors, strict=False)), stated)

        tensors = [x for value in given.values() if isinstance(value, Tensor | Quantized) for x in outputs_of(value)]
        meta = self.build(Filler(torch.device("meta"), fill.dtype)) if fill.device.type != "meta" else None
        problem = Problem(
            inputs,
            op,
            formula,
            least_bytes=meta.least_bytes if meta else bytes_of(*tensors, *outputs_of(twin(*inputs))),
            flops=self._flops(given, stated),
            eager=twin if self.op.endswith("attention") else None,
            backward_kernel=self.op in _WITH_BACKWARD and not is_8bit and inputs[0].is_floating_point(),
            exact=self.op in _SHUFFLES,
            capturable=self.op != "varlen_attention",
        )
        return problem if rounding is None else eight_bits.quantizing(problem, rounding)

    def _plainly(self, given: dict[str, Any], stated: dict[str, Any]) -> Any:
        if self.op == "attention":
            return attention.attention(**given)
        if self.op == "varlen_attention":
            bounds = [
                _bounds(name if name in stated else "cu_seqlens", stated) for name in ("cu_seqlens", "cu_seqlens_k")
            ]
            options = {name: x for name, x in given.items() if not name.startswith(("cu_seqlens", "max_seqlen"))}
            return attention.varlen_attention(bounds=bounds[0], k_bounds=bounds[1], **options)
        with kinetrope.backend("torch"):
            return _FORMULAS.get(self.op, OPS[self.op])(**given)

    def _flops(self, given: dict[str, Any], stated: dict[str, Any]) -> int:
        shapes = {name: value["shape"] for name, value in stated.items() if isinstance(value, dict)}
        if self.op.endswith("attention"):
            keys = given.get("max_seqlen_k") or given.get("max_seqlen") or shapes["k"][-3]
            return 4 * math.prod(shapes["q"]) * min(keys, given.get("window") or keys)
        if self.op == "expert_mlp":
            return 6 * math.prod(shapes["chosen"]) * math.prod(shapes["down"][1:])
        return 2 * math.prod(shapes["x"]) * shapes["weight"][-2] if self.op in _PRODUCTS else 0

    def _make(self, name: str, value: Any, stated: dict[str, Any], fill: Filler) -> Any:
        if name in ("dtype", "quantize"):
            return _DTYPES[value] if _DTYPES[value] in EIGHT_BITS else fill.dtype
        if name == "grids":
            return PackedGrids(value, fill.device)
        if not isinstance(value, dict):
            return value
        shape, stride, dtype = value["shape"], value["stride"], _DTYPES[value["dtype"]]
        check_int(
            f"the span of {name}",
            sum(map(math.prod, zip(shape, stride, strict=True))) + math.prod(shape),
            0,
            _MOST_ELEMENTS,
        )
        # An axis that was expanded has one entry in memory.
        own = [1 if step == 0 and size else size for size, step in zip(shape, stride, strict=True)]
        spread = shape[-1] ** -0.5 if self.op in _PRODUCTS and name != "x" and len(shape) > 1 else 1.0
        if dtype in EIGHT_BITS and self.op in _PRODUCTS:
            return eight_bits.quantize(fill.normal(*shape, std=spread), dtype)
        if dtype.is_floating_point:
            follows = value["dtype"] == _first(stated)["dtype"] or _DTYPES[_first(stated)["dtype"]] in EIGHT_BITS
            dtype = fill.dtype if follows and "mean_square" not in name else dtype
            values = fill.normal(*own, std=spread, dtype=dtype)
            values = values.abs() + 0.5 if "mean_square" in name else values
        else:
            values = _integers(name, own, stated, fill)
        laid = torch.empty_strided(own, stride, dtype=dtype, device=fill.device)
        return laid.copy_(values).expand(shape)


def _first(stated: dict[str, Any]) -> dict[str, Any]:
    return next(value for value in stated.values() if isinstance(value, dict) and "shape" in value)


def _bounds(name: str, stated: dict[str, Any]) -> list[int]:
    """Where they were not recorded, the spans are equal."""
    values, tokens = stated[name].get("values"), stated["k" if name.endswith("_k") else "q"]["shape"][0]
    spans = (len(values) if values else stated[name]["shape"][0]) - 1
    check_int(f"with {tokens} tokens, the spans of {name}", spans, 1, min(tokens + _MOST_EMPTY_SPANS, 2**20))
    return values or [tokens * span // spans for span in range(spans + 1)]


def _integers(name: str, shape: list[int], stated: dict[str, Any], fill: Filler) -> Tensor:
    if name.startswith("cu_seqlens"):
        return torch.tensor(_bounds(name, stated), device=fill.device)
    if name == "ends":
        return torch.arange(1, shape[0] + 1, device=fill.device) * stated["x"]["shape"][0] // shape[0]
    if name == "rows":
        return fill.permutation(shape[0])
    if name == "key_mask":
        return torch.arange(shape[-1], device=fill.device) >= shape[-1] // 8
    if name == "index":
        rows = (stated[table]["shape"][0] for table in ("scale", "shift", "gate") if table in stated)
        return fill.integers(next(rows, 1), *shape).sort().values
    return fill.integers(stated["down"]["shape"][0] if name == "chosen" else 100, *shape)


def is_recorded(case_id: str) -> bool:
    """By its id, which is all that a stored result has."""
    return case_id.partition(":")[2].startswith(_PREFIX)


def recorded_case(op: str, number: int, stated: dict[str, Any], count: int) -> Case:
    """It is timed at its own size on any device, and interpreted with few tokens."""
    dtype = _FLOATS.get(_first(stated)["dtype"]) or _FLOATS.get(stated.get("dtype", ""), torch.float32)
    forms: Sequence[Workload]
    if op.startswith("ring_"):
        forms = _on_a_ring(op, stated)
    else:
        forms = [Recorded(op, json.dumps(each)) for each in (stated, *_with_few_tokens(op, stated))]
    name, (real, *smaller) = f"{_PREFIX}{number}", forms
    _try(real, dtype)
    for small in smaller:
        with suppress(ValueError):
            _try(small, dtype)
            return Case(op, name, real, real, small, dtype, count)
    return Case(op, name, real, real, real, dtype, count)


def _try(workload: Workload, dtype: torch.dtype) -> None:
    problem = workload.build(Filler(torch.device("meta"), dtype))
    check_int("the bytes that it moves", problem.least_bytes, 0, 2**36)
    with kinetrope.backend("torch"):
        problem.op(*problem.inputs)


def _on_a_ring(op: str, stated: dict[str, Any]) -> tuple[Workload, Workload]:
    """A ring's contents need a history, which our own workloads make."""
    sizes, (streams, tokens, *_), extra = dict(stated["ring"]), stated["k"]["shape"], stated.get("extra", 0)
    storage, sizes["streams"], sizes["frames"] = (
        sizes.pop("storage"),
        streams,
        (tokens - extra) // sizes["frame_tokens"],
    )
    for name, size in sizes.items():
        check_int(name, size, 0, 2**20)
    kinds: Any = (ring.RingAppend, eight_bits.QuantizedRingAppend)
    if op == "ring_attention":
        kinds = (ring.MovedSinks if "sink_q" in stated else ring.RingAttention, eight_bits.QuantizedRingAttention)
        sizes |= {
            "group": stated["q"]["shape"][2] // sizes["kv_heads"],
            "extra": extra,
            "bounded": "score_bound" in stated,
        }
        sizes["causal_block"] = stated.get("causal_block")
    real = kinds[0](**sizes) if storage is None else kinds[1](**sizes, bits="int8" if storage == "int8" else "fp8")
    few = {"frame_tokens": 3, "clock": 40, "frames": 5, "streams": 2, "kv_heads": 2}
    return real, replace(real, **{name: min(getattr(real, name), most) for name, most in few.items()})


def _with_few_tokens(op: str, stated: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Forms of a call with the same strides and shorter axes, to be tried in turn."""
    shape, factor = _first(stated)["shape"], stated.get("factor", 2)
    by_head = op.startswith("rope") or op.endswith("attention")
    kept = partial(_kept_axes, op, by_head)
    if op in _SHUFFLES[:2]:
        lengths = [{side: min(side, 3 * factor) for side in shape[-2:]}]
    elif op == "pixel_shuffle_downsample":
        stated, lengths = stated | {"grids": [[2 * factor, 3 * factor]]}, [{shape[0]: 6 * factor**2}]
    elif len(shape) < 2:
        lengths = []
    else:
        axis = -3 if by_head or op == "weighted_sum" else -2
        keys = (stated.get("k") or _first(stated))["shape"][axis]
        # Conditioning may have a row for each of several frames, which must divide the tokens.
        frames = [value["shape"][1] for value in stated.values() if isinstance(value, dict) and len(value["shape"]) > 2]
        lengths = [
            {keys: min(keys, 2 * few + 1), shape[axis]: min(shape[axis], few)}
            for few in (5, *sorted(2 * n for n in frames))
        ]

    for shorter in lengths:

        def shrunk(name: str, value: Any, shorter: dict[int, int] = shorter) -> Any:
            if not isinstance(value, dict):
                return value
            if name.startswith("cu_seqlens"):
                return {**value, "shape": [min(value["shape"][0], 3)], "values": None}
            sizes = value["shape"]
            return {
                **value,
                "shape": [
                    size if i - len(sizes) in kept(name, value) else shorter.get(size, size)
                    for i, size in enumerate(sizes)
                ],
            }

        yield {name: shrunk(name, value) for name, value in stated.items()}


def _kept_axes(op: str, by_head: bool, name: str, value: dict[str, Any]) -> tuple[int, ...]:
    """Those that hold channels or heads, whatever their size."""
    if op in _SHUFFLES[:2]:
        return (-3,)
    if name in ("index", "key_mask", "rows") or "mean_square" in name:
        return ()
    if name in ("weight", "gate_up", "down"):
        return (-3, -2, -1)
    return (-2, -1) if by_head and name not in ("cos", "sin") else (-1,)
