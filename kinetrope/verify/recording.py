"""Noting the calls that a model makes of the ops, and the file that turns them into cases on random values."""

import inspect
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import kinetrope.verify.cases  # noqa: F401  (which fills INFOS)
from kinetrope._checks import check_choice, check_int, check_type
from kinetrope._files import check_writable, read_versioned, to_json, write_atomically
from kinetrope.kernels.quantize.call import EIGHT_BITS
from kinetrope.ops.quantize.op import Quantized
from kinetrope.ops.ring.cache import RingKV, latest_clock
from kinetrope.ops.shuffle.op import PackedGrids
from kinetrope.runtime import watching
from kinetrope.runtime.dispatch import OPS, PublicOp
from kinetrope.verify.builder import INFOS, Arguments, New, OpWorkload, without_defaults
from kinetrope.verify.check import dtype_name
from kinetrope.verify.problem import Case

FORMAT, VERSION = "kinetrope-calls", 1
MOST_CALLS = 2000

_FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16, "float64": torch.float32}
_DTYPES = _FLOATS | {name: getattr(torch, name) for name in "bool uint8 int8 int16 int32 int64 float8_e4m3fn".split()}
_MOST_ELEMENTS = 2**35  # that one tensor may span

_RING_SIZES = ("window", "frame_tokens", "kv_heads", "head_dim", "sink", "dilation", "storage")
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, ArithmeticError, StopIteration)


class Calls:
    """Each distinct call, with its count: layouts and options, and of tensors' values only `cu_seqlens`."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()

    def __len__(self) -> int:
        return len(self._counts)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """As in the file: `op`, `count` and `arguments`."""
        return ({"op": op, "count": count, "arguments": json.loads(text)} for (op, text), count in self._counts.items())

    def __repr__(self) -> str:
        return f"Calls({self._counts.total()} calls, {len(self)} distinct)"

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = True) -> None:
        """For `--cases` of `verify`, `bench`, `inspect` and `tune`."""
        if not 0 < len(self) <= MOST_CALLS:
            raise ValueError(
                f"a file takes 1 to {MOST_CALLS} distinct calls, got {len(self)}: record one forward of a model that "
                "is patched or uses the ops, outside torch.compile"
            )
        check_writable(Path(path), overwrite=True)
        content = to_json({"format": FORMAT, "version": VERSION, "calls": list(self)})
        write_atomically(Path(path), content.encode(), overwrite=overwrite)

    def _noting(self, op: PublicOp, run: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            given = without_defaults(op.name, inspect.signature(OPS[op.name]).bind(*args, **kwargs).arguments)
            # Described first, since an append moves its ring's clock; counted last, since the op may refuse the call.
            stated = {_stored_name(key): _described(key, value) for key, value in given.items()}
            result = run(*args, **kwargs)
            self._counts[op.name, json.dumps(stated, default=float)] += 1
            return result

        return noted


@contextmanager
def record() -> Iterator[Calls]:
    """Note this thread's op calls, on any device, meta included. Compiled code and graph replays are not seen."""
    calls = Calls()
    with watching(PublicOp, calls._noting):
        yield calls


def add_calls(total: Calls, others: Calls, times: int) -> None:
    total._counts.update({call: count * times for call, count in others._counts.items()})


def _stored_name(parameter: str) -> str:
    """`ring_append` is a method of the ring."""
    return "ring" if parameter == "self" else parameter


def _described(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        layout = {"shape": list(value.shape), "stride": list(value.stride()), "dtype": _described(name, value.dtype)}
        return layout | ({"values": value.tolist()} if name.startswith("cu_seqlens") and not value.is_meta else {})
    if isinstance(value, Quantized):
        return _described(name, value.values)
    if isinstance(value, RingKV):
        clock = latest_clock(value)
        # Rounded up to a power of two, or a rollout would have a distinct call for each step.
        sizes = {key: _described(key, getattr(value, key)) for key in _RING_SIZES}
        return sizes | {"clock": min(clock and 1 << (clock - 1).bit_length(), value.window)}
    if isinstance(value, PackedGrids):
        value = value.sizes
    if isinstance(value, list | tuple):
        return [_described(name, item) for item in value]
    return dtype_name(value) if isinstance(value, torch.dtype) else value


def load_cases(path: str | os.PathLike[str]) -> list[Case]:
    calls = read_versioned(Path(path), FORMAT, VERSION, "calls that `kinetrope.record` saved").get("calls")
    if not isinstance(calls, list) or not 0 < len(calls) <= MOST_CALLS:
        raise ValueError(f"{path} is damaged: it must list 1 to {MOST_CALLS} calls")
    try:
        return [replace(case, chosen_by=(f"--cases={path}",)) for case in cases_of(calls)]
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def cases_of(calls: Any) -> list[Case]:
    cases = []
    for number, call in enumerate(calls, 1):
        try:
            check_type("a call", call, dict)
            check_choice("op", call["op"], tuple(OPS))
            check_int("count", call["count"], 1, 2**53)
            # In the op's own order, since a tool may have sorted the file's keys.
            given, names = call["arguments"], map(_stored_name, inspect.signature(OPS[call["op"]]).parameters)
            arguments = {name: given[name] for name in names if name in given} | given
            cases.append(_recorded_case(call["op"], number, arguments, call["count"]))
        except _DAMAGE as error:
            why = f"it has no {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
            raise ValueError(f"call {number} cannot be made: {why[:200]}") from None
    return cases


class Recorded(OpWorkload):
    op: str  # type: ignore[misc]
    arguments: str  # JSON

    @property
    def shape(self) -> str:
        return "×".join(map(str, _first(json.loads(self.arguments))["shape"]))

    def call(self, new: New) -> Arguments:
        stated, working = json.loads(self.arguments), new(0).dtype
        first = _first(stated)["dtype"]

        def like(name: str, value: Any) -> Any:
            if name in ("dtype", "quantize"):
                return _DTYPES[value] if _DTYPES[value] in EIGHT_BITS else working
            if not isinstance(value, dict):
                return value
            shape, stride, dtype = value["shape"], value["stride"], _DTYPES[value["dtype"]]
            span = sum(map(math.prod, zip(shape, stride, strict=True))) + math.prod(shape)
            check_int(f"the span of {name}", span, 0, _MOST_ELEMENTS)
            if value.get("values"):
                return torch.tensor(value["values"], dtype=dtype, device="cpu")
            follows = value["dtype"] in _FLOATS and (value["dtype"] == first or _DTYPES[first] in EIGHT_BITS)
            return torch.empty_strided(shape, stride, dtype=working if follows else dtype, device="meta")

        return {name: like(name, value) for name, value in stated.items()}


def _first(stated: dict[str, Any]) -> dict[str, Any]:
    return next(value for value in stated.values() if isinstance(value, dict) and "shape" in value)


def _recorded_case(op: str, number: int, stated: Arguments, count: int) -> Case:
    """It is timed at its own size on any device, and interpreted with few tokens."""
    dtype = _FLOATS.get(_first(stated)["dtype"]) or _FLOATS.get(stated.get("dtype", ""), torch.float32)
    name, info = f"recorded/{number}", INFOS[op]
    real, *smaller = info.recorded_as(stated) if info.recorded_as else [Recorded(op, json.dumps(stated))]
    check_int("the bytes that it moves", real.least_bytes(dtype), 0, 2**36)
    if isinstance(real, Recorded):  # forms with the same strides and shorter axes, to be tried in turn
        call = real.call(partial(torch.empty, dtype=dtype, device="meta"))
        for shorter in info.shortened(call) if info.shortened else _with_few_tokens(call, info.token_axes(call)):
            smaller.append(Recorded(op, json.dumps({key: _described(key, value) for key, value in shorter.items()})))
    for small in smaller:
        with suppress(ValueError):
            small.least_bytes(dtype)
            return Case(op, name, real, real, small, dtype, count)
    return Case(op, name, real, real, real, dtype, count)


def _with_few_tokens(call: Arguments, axes: Mapping[str, int]) -> Iterator[Arguments]:
    tensors = {name: x for name, x in call.items() if isinstance(x, Tensor)}
    lengths = {name: x.shape[axes[name]] for name, x in tensors.items() if name in axes and x.dim() >= -axes[name]}
    # Conditioning may have a row for each of several frames, which must divide the tokens.
    frames = {size for name, x in tensors.items() if name not in axes for size in x.shape[:-1]}
    for few in (5, *sorted(2 * size for size in frames)):
        first = next(iter(lengths.values()), None)
        most = {name: few if length == first else 2 * few + 1 for name, length in lengths.items()}
        yield call | {name: call[name].narrow(axes[name], 0, min(lengths[name], most[name])) for name in lengths}
