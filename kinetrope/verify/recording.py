"""Noting the calls that a model makes of the ops, and the file that turns them into cases."""

import inspect
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kinetrope._checks import check_choice, check_int, check_type
from kinetrope._files import check_writable, read_versioned, to_json, write_atomically
from kinetrope.runtime import watching
from kinetrope.runtime.public import OPS, PublicOp
from kinetrope.verify.builder import without_defaults
from kinetrope.verify.problem import Case
from kinetrope.verify.recorded import described, recorded_case

FORMAT, VERSION = "kinetrope-calls", 1
MOST_CALLS = 2000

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
            stated = {_stored_name(key): described(key, value) for key, value in given.items()}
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
        except _DAMAGE as error:
            why = f"it has no {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
            raise ValueError(f"call {number} cannot be made: {why[:200]}") from None
    return cases
