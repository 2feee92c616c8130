"""Argument checks. Each error names the argument, what came and what was expected."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from kinetrope._tensors import is_readable

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INDICES = (torch.int64, torch.int32)

StreamIds = Tensor | Sequence[int] | None
Beside = tuple[str, Tensor] | None  # a tensor, with its name, whose device another must share

# A row stays in registers while it is normalised.
WIDEST_ROW = 65_536


def check_type(name: str, value: object, kind: Any, must: str = "") -> None:
    """`must` ends the sentence "`name` must …", by default with "be a" and the name of `kind`."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must {must or f'be a {kind.__name__}'}, got {type(value).__name__}")


def check_seed(seed: Any) -> None:
    check_int("seed", seed, least=0, most=2**64 - 1)


def check_tensor(
    name: str, value: Any, dtypes: Sequence[torch.dtype], *forms: Any, why: str = "", beside: Beside = None
) -> None:
    """`forms` are layouts such as "B,S,C", which give the ranks allowed, or with a `why` the exact shapes allowed."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        expected = " or ".join(str(dtype) for dtype in dict.fromkeys(dtypes))
        raise TypeError(f"{name} must have dtype {expected}, got {value.dtype}")
    if why:
        check_shape(name, value, *forms, why=why)
    elif forms and value.dim() not in [layout.count(",") + 1 for layout in forms]:
        expected = " or ".join(f"[{layout}]" for layout in forms)
        raise ValueError(f"{name} must have shape {expected}, got {list(value.shape)}")
    if beside is not None and value.device != beside[1].device:
        raise ValueError(f"{name} must be on {beside[1].device}, as {beside[0]} is, got {value.device}")


def check_optional(name: str, value: Any, dtypes: Sequence[torch.dtype], *shapes: Sequence[int], **rest: Any) -> None:
    if value is not None:
        check_tensor(name, value, dtypes, *shapes, **rest)


def check_shape(name: str, tensor: Tensor, *shapes: Sequence[int], why: str) -> None:
    if not any(tuple(tensor.shape) == tuple(shape) for shape in shapes):
        expected = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        raise ValueError(f"{name} must have shape {expected} ({why}), got {list(tensor.shape)}")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(repr(choice) for choice in choices)}, got {value!r}")


def check_int(name: str, value: Any, least: int, most: int = 2**31 - 1) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if value > most:
        raise ValueError(f"{name} must be at most {most}, got {value}")


def check_number(name: str, value: Any, least: float | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float, torch.SymFloat)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not -1e38 < value < 1e38:
        raise ValueError(f"{name} must be finite in float32, got {value}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def is_head_dim(size: int) -> bool:
    return size % 8 == 0 and 8 <= size <= 256


def check_head_dim(name: str, head_dim: int) -> None:
    if not is_head_dim(head_dim):
        raise ValueError(f"{name} must be a multiple of 8 up to 256, got {head_dim}")


def check_range(name: str, values: Tensor, least: int, end: int) -> None:
    """For tensors that are `is_readable`."""
    for extreme in map(int, values.aminmax() if values.numel() else ()):
        if not least <= extreme < end:
            raise ValueError(f"{name} must hold values from {least} to {end - 1}, got {extreme}")


def check_stream_values(stream_ids: Tensor | None, streams: int, padding: bool = True) -> None:
    if stream_ids is not None and is_readable(stream_ids):
        check_range("stream_ids", stream_ids, -1 if padding else 0, streams)
        named = [stream for stream in stream_ids.tolist() if stream >= 0]
        if len(set(named)) < len(named):
            raise ValueError(f"stream_ids must name each stream once, got {stream_ids.tolist()!s:.120}")


def check_rising(name: str, boundaries: Tensor, most: int, of: str, *, starts_at_0: bool = True) -> None:
    """For tensors that are `is_readable`. `of` says what `most` counts."""
    for entry, (before, value) in enumerate(pairwise([0, *boundaries.tolist()])):
        if not before <= value <= (0 if starts_at_0 and entry == 0 else most):
            after = f", after {before}" if entry else ""
            raise ValueError(f"{name} must rise from 0 to at most {of}, got {value} at entry {entry}{after}")


def check_boundaries(name: str, boundaries: Tensor, beside: Beside) -> None:
    check_tensor(name, boundaries, INDICES, "N+1", beside=beside)
    if len(boundaries) == 0:
        raise ValueError(f"{name} must hold at least the leading 0, got an empty tensor")


def check_spans(name: str, boundaries: Tensor, owner: str, tokens: int, longest_name: str, longest: int) -> None:
    """For tensors that are `is_readable`: they must cut `owner`'s tokens into spans of at most `longest`."""
    check_rising(name, boundaries, tokens, f"{owner}'s {tokens} tokens")
    if (found := max(boundaries.diff().tolist(), default=0)) > longest:
        raise ValueError(f"{longest_name} must be at least the longest span, {found}, got {longest}")


def choose_device(name: str | None) -> torch.device:
    """The device that a user named, or else the GPU if there is one."""
    name = (name or ("cuda" if torch.cuda.is_available() else "cpu")).lower()
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "cuda" and gpus:
        name = gpus[torch.cuda.current_device()]
    if name not in ("cpu", *gpus):
        raise ValueError(f"there is no device {name!r} here; the devices are {', '.join(('cpu', *gpus))}")
    return torch.device(name)
