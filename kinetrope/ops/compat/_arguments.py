"""flash-attn's arguments and padded batches, turned into what the ops take."""

from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import ops
from kinetrope._checks import FLOATS, INDICES, check_int, check_range, check_shape, check_tensor, check_type
from kinetrope._tensors import is_readable

_UNLIMITED = 2**30  # tokens; a constant, so that a new length plans and compiles nothing


def longest_span(name: str, value: Any, unread: int) -> int:
    """Callers often pass `lengths.max()`. Reading that would wait for the GPU, so `unread` stands in for it."""
    if isinstance(value, Tensor) and not is_readable(value):
        return unread
    if not isinstance(value, int) and isinstance(value, (Tensor, Integral)):
        value = value.__index__()
    check_int(name, value, least=0)
    return value


def check_packed(name: str, x: Tensor, layout: str) -> None:
    """`layout` says how many tensors x packs, as in "B,S,3,H,D"."""
    check_tensor(name, x, FLOATS, layout)
    check_shape(name, x, (*x.shape[:-3], int(layout.split(",")[-3]), *x.shape[-2:]), why=f"[{layout}]")


def refuse(dropout_p: float = 0.0, **tensors: object) -> None:
    if dropout_p:
        raise ValueError(f"dropout_p is not supported: it must be 0.0, got {dropout_p}")
    for name, tensor in tensors.items():
        if tensor is not None:
            raise ValueError(f"{name} is not supported: it must be None, got a {type(tensor).__name__}")


def sight(causal: bool, window_size: Any) -> dict[str, Any]:
    """The options of `ops.attention` that let a query see `left` keys before its own and `right` after it."""
    sides = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    if isinstance(sides, (tuple, list)):
        sides = [side.tolist() if isinstance(side, Tensor) else side for side in sides]
    pair = isinstance(sides, list) and len(sides) == 2
    if not pair or not all(isinstance(side, (int, Integral)) and not isinstance(side, bool) for side in sides):
        raise TypeError(f"window_size must be a pair of integers (left, right), got {window_size!r:.80}")
    left, right = min(int(sides[0]), _UNLIMITED), 0 if causal else min(int(sides[1]), _UNLIMITED)
    if left < 0 and right < 0:
        return {}
    return {
        "causal_block": 1,
        "window": None if left < 0 else left + 1,
        "lookahead": _UNLIMITED if right < 0 else right,
    }


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens of `[B,S,...]` where either `[B,S]` mask is not 0. It waits for the device, to count them.

    Returns:
        The tokens, their places among all B·S, `cu_seqlens`, `max_seqlen`, and each row's count in `attention_mask`.
    """
    check_type("hidden_states", hidden_states, Tensor)

    def marked(name: str, mask: Tensor) -> Tensor:
        check_type(name, mask, Tensor)
        check_tensor(name, mask, [mask.dtype], "B,S", beside=("hidden_states", hidden_states))
        check_shape(name, mask, hidden_states.shape[:2], why="one for each token")
        return mask != 0

    used = marked("attention_mask", attention_mask)
    kept = used if unused_mask is None else used | marked("unused_mask", unused_mask)
    lengths, indices = kept.sum(1), kept.flatten().nonzero().flatten()
    cu_seqlens, longest = F.pad(lengths.cumsum(0), (1, 0)).int(), max(lengths.tolist(), default=0)
    return hidden_states.flatten(0, 1).index_select(0, indices), indices, cu_seqlens, longest, used.sum(1).int()


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`: `[batch, seqlen, ...]`, with zeros for the padding."""
    check_type("hidden_states", hidden_states, Tensor)
    check_tensor("indices", indices, INDICES, beside=("hidden_states", hidden_states))
    check_shape("indices", indices, hidden_states.shape[:1], why="one for each token")
    check_int("batch", batch, least=0)
    check_int("seqlen", seqlen, least=0)
    if is_readable(indices):
        check_range("indices", indices, 0, batch * seqlen)
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy(0, indices.long(), hidden_states).unflatten(0, (batch, seqlen))


def lengths_of(name: str, lengths: Tensor | int, x: Tensor, most: int) -> Tensor:
    """An int, or one for each row of x, as int64 `[B]` beside x. Those that cannot be checked are clamped."""
    check_type(name, lengths, (Tensor, int, Integral), "be an integer tensor or an int")
    if not isinstance(lengths, Tensor):
        check_int(name, lengths, least=0, most=most)
        return torch.full(x.shape[:1], lengths, device=x.device)
    check_tensor(name, lengths, INDICES, x.shape[:1], why="one for each batch row")
    if is_readable(lengths):
        check_range(name, lengths, 0, most + 1)
    return lengths.to(x.device, torch.int64).clamp(0, most)


def attend_within(
    q: Tensor, k: Tensor, v: Tensor, *, q_ends: Tensor, k_starts: Tensor, k_ends: Tensor, **options: Any
) -> Any:
    """`ops.attention` of each row's first `q_ends` queries on its keys from `k_starts` to `k_ends`.

    The padding becomes spans that have no queries or no keys, so none of it is read.
    """
    check_shape("k", k, (q.shape[0], *k.shape[1:]), why="q's batch")
    check_shape("v", v, k.shape, why="as k")
    (batch, queries), keys = q.shape[:2], k.shape[1]

    def boundaries(tokens: int, *ends: Tensor) -> Tensor:
        first = torch.arange(batch, device=q.device)[:, None] * tokens
        return F.pad((first + torch.stack(ends, 1)).flatten(), (1, 0))

    none, all_q, all_k = (torch.full_like(q_ends, count) for count in (0, queries, keys))
    q_spans = boundaries(queries, none, q_ends, q_ends, all_q)
    k_spans = boundaries(keys, k_starts.minimum(k_ends), k_ends, all_k, all_k)
    q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    found = ops.varlen_attention(q, k, v, q_spans, queries, cu_seqlens_k=k_spans, max_seqlen_k=keys, **options)
    if isinstance(found, Tensor):
        return found.unflatten(0, (batch, queries))
    return tuple(x.unflatten(0, (batch, queries)) for x in found)
