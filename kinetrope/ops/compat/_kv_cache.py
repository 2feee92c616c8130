"""flash-attn's attention over a cache that the caller holds."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kinetrope._checks import FLOATS, check_head_dim, check_number, check_shape, check_tensor
from kinetrope.ops.compat._arguments import refuse, sight
from kinetrope.ops.compat._attention import run
from kinetrope.ops.compat._padding import attend_within, lengths_of
from kinetrope.ops.compat._rotary import apply_rotary_emb


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write k and v into the caches `[rows,S,Hk,D]`, in place, and attend to those. As there, it has no backward.

    Args:
        rotary_cos, rotary_sin: rotate k from position `cache_seqlens` on. So is q under a causal mask or a window,
            and otherwise every query stands at that one position.
        cache_seqlens: the tokens that each batch row's cache holds before the call, with any left padding.
        cache_batch_idx: `[B]`, each batch row's row of the caches. Those rows are copied for the call.
        cache_leftpad: `[B]`, the tokens to skip at the start.
        num_splits: has no effect, since the kernel chooses.
        return_softmax_lse: return `(out, lse)`, with lse `[B,H,Sq]`.
    """
    refuse(alibi_slopes=alibi_slopes, block_table=block_table)
    options = sight(causal, window_size)
    _check(q, k_cache, v_cache, k, v, cache_seqlens, cache_batch_idx)
    # Before the cache is written, so that a refused call leaves it as it was.
    check_head_dim("q's head size, rounded up,", q.shape[3] + -q.shape[3] % 8)
    check_number("softcap", softcap or 1.0, least=1e-6)
    check_number("softmax_scale", softmax_scale or 1.0)
    batch, room, added = q.shape[0], k_cache.shape[1], 0 if k is None else k.shape[1]
    held = lengths_of("cache_seqlens", room if cache_seqlens is None else cache_seqlens, q, most=room - added)
    starts = lengths_of("cache_leftpad", 0 if cache_leftpad is None else cache_leftpad, q, most=room)
    rows = torch.arange(batch, device=q.device)
    if cache_batch_idx is not None:
        rows = lengths_of("cache_batch_idx", cache_batch_idx, q, most=k_cache.shape[0] - 1)

    if rotary_cos is not None or rotary_sin is not None:
        if k is None or rotary_cos is None or rotary_sin is None:
            raise ValueError("rotary_cos and rotary_sin must be given together, and with new k and v")
        lengths_of("cache_seqlens, as a row of rotary_cos,", held, q, len(rotary_cos) - added)
        rotate = partial(
            apply_rotary_emb, cos=rotary_cos, sin=rotary_sin, interleaved=rotary_interleaved, seqlen_offsets=held
        )
        k, q = rotate(k), rotate(q) if options else rotate(q.flatten(1, 2)[:, None]).view(q.shape)
    attend = partial(attend_within, q_ends=torch.full_like(held, q.shape[1]), k_starts=starts, k_ends=held + added)
    if k is not None and v is not None:
        places = rows[:, None], held[:, None] + torch.arange(added, device=q.device)
        k_cache[places], v_cache[places] = k, v
    keys, values = (cache[:batch] if cache_batch_idx is None else cache[rows] for cache in (k_cache, v_cache))
    return run(partial(attend, **options), (q, keys, values), "B,S,H,D", softmax_scale, softcap, return_softmax_lse)


def _check(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any, cache_seqlens: object, rows: object) -> None:
    check_tensor("q", q, FLOATS, "B,S,H,D")
    check_tensor("k_cache", k_cache, [q.dtype], "rows,S,Hk,D", beside=("q", q))
    check_tensor("v_cache", v_cache, [q.dtype], k_cache.shape, why="as k_cache", beside=("q", q))
    check_shape("k_cache", k_cache, (*k_cache.shape[:3], q.shape[3]), why="q's head size")
    if k_cache.shape[2] == 0 or q.shape[2] % k_cache.shape[2]:
        raise ValueError(f"k_cache must have a head count that divides q's {q.shape[2]}, got {k_cache.shape[2]}")
    if rows is None and q.shape[0] > k_cache.shape[0]:
        raise ValueError(f"k_cache must have a row for each of q's {q.shape[0]}, got {k_cache.shape[0]}")
    if k is None and v is None:
        return
    for name, x in (("k", k), ("v", v)):
        check_tensor(name, x, [q.dtype], "B,S,Hk,D", beside=("q", q))
        check_shape(name, x, (q.shape[0], k.shape[1], *k_cache.shape[2:]), why="q's batch, and the cache's heads")
    if cache_seqlens is None:
        raise ValueError("cache_seqlens must say where k and v go, got None")
    if k.shape[1] > k_cache.shape[1]:
        raise ValueError(f"k must have at most the cache's {k_cache.shape[1]} tokens, got {k.shape[1]}")
