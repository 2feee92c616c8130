"""Noting the calls that a model makes of the ops, and the file that turns them into cases."""

import inspect
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kinetrope._checks import check_choice, check_int, check_type
from kinetrope._files import check_writable, read_versioned, to_json, write_atomically
from kinetrope.bench.workloads.problem import Case
from kinetrope.bench.workloads.recorded import recorded_case
from kinetrope.ops import PackedGrids, Quantized, RingKV
from kinetrope.ops._intercept import OPS, intercepting

FORMAT, VERSION = "kinetrope-calls", 1
MOST_CALLS = 2000

_RING_SIZES = ("window", "frame_tokens", "kv_heads", "head_dim", "sink", "dilation", "storage")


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

    def _note(self, name: str, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(OPS[name])
        given = signature.bind(*args, **kwargs).arguments
        # Described first, since an append moves its ring's clock; counted last, since the op may refuse the call.
        described = {
            _stored_name(key): _describe(key, value)
            for key, value in given.items()
            if value is not None or signature.parameters[key].default is not None
        }
        result = op(*args, **kwargs)
        defaults = {key: parameter.default for key, parameter in signature.parameters.items()}
        self._counts[
            name, json.dumps({key: x for key, x in described.items() if x != defaults.get(key)}, default=float)
        ] += 1
        return result


@contextmanager
def record() -> Iterator[Calls]:
    """Note this thread's op calls, on any device, meta included. Compiled code and graph replays are not seen."""
    calls = Calls()
    with intercepting(calls._note):
        yield calls


def _stored_name(parameter: str) -> str:
    """`ring_append` is a method of the ring."""
    return "ring" if parameter == "self" else parameter


def _describe(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        layout = {"shape": list(value.shape), "stride": list(value.stride()), "dtype": _describe(name, value.dtype)}
        return layout | ({"values": value.tolist()} if name.startswith("cu_seqlens") and not value.is_meta else {})
    if isinstance(value, Quantized):
        return _describe(name, value.values)
    if isinstance(value, RingKV):
        clock = value.window if value.device.type == "meta" else int(value._clock.max())
        # Rounded up to a power of two, or a rollout would have a distinct call for each step.
        sizes = {key: _describe(key, getattr(value, key)) for key in _RING_SIZES}
        return sizes | {"clock": min(clock and 1 << (clock - 1).bit_length(), value.window)}
    if isinstance(value, PackedGrids):
        value = value.sizes
    if isinstance(value, list | tuple):
        return [_describe(name, item) for item in value]
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value


def load_cases(path: str | os.PathLike[str]) -> list[Case]:
    calls = read_versioned(Path(path), FORMAT, VERSION, "calls that `kinetrope.record` saved").get("calls")
    if not isinstance(calls, list) or not 0 < len(calls) <= MOST_CALLS:
        raise ValueError(f"{path} is damaged: it must list 1 to {MOST_CALLS} calls")
    try:
        return cases_of(calls)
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
            cases.append(recorded_case(call["op"], number, arguments, call["count"]))
        except (
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            RuntimeError,
            ArithmeticError,
            StopIteration,
        ) as error:
            why = f"it has no {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
            raise ValueError(f"call {number} cannot be made: {why[:200]}") from None
    return cases
