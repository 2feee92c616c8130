"""flash-attn's attention: on separate or packed q, k and v, and over a cache that the caller holds."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import ops
from kinetrope._checks import FLOATS, INDICES, check_head_dim, check_number, check_shape, check_tensor
from kinetrope._tensors import needs_gradients
from kinetrope._torch import Function
from kinetrope.ops.compat._arguments import attend_within, check_packed, lengths_of, longest_span, refuse, sight
from kinetrope.ops.compat._rotary import apply_rotary_emb


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`ops.attention` on q `[B,Sq,H,D]` and k and v `[B,Sk,Hk,D]`. Masks align at the bottom right.

    Args:
        window_size: how many keys a query sees before its own and after it, where −1 is all.
        return_attn_probs: return `(out, lse, an empty tensor)`, as flash-attn does without dropout. lse is `[B,H,Sq]`.

    Raises:
        ValueError: for dropout or ALiBi.
    """
    refuse(dropout_p, alibi_slopes=alibi_slopes)
    attend = partial(ops.attention, **sight(causal, window_size))
    found = run(attend, (q, k, v), "B,S,H,D", softmax_scale, softcap, return_attn_probs, deterministic)
    return (*found, q.new_empty(0)) if return_attn_probs else found


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` within each span of packed tokens `[T,H,D]`. lse is `[H,T]`. It refuses a `block_table`."""
    refuse(dropout_p, alibi_slopes=alibi_slopes, block_table=block_table)
    for name, x, boundaries in (("q", q, cu_seqlens_q), ("k", k, cu_seqlens_k)):
        check_tensor(name, x, FLOATS, "T,H,D")
        check_tensor(f"cu_seqlens_{name}", boundaries, INDICES, "N+1", beside=("q", q))
    attend = partial(
        ops.varlen_attention,
        cu_seqlens=cu_seqlens_q,
        max_seqlen=longest_span("max_seqlen_q", max_seqlen_q, unread=len(q)),
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_k=longest_span("max_seqlen_k", max_seqlen_k, unread=len(k)),
        **sight(causal, window_size),
    )
    found = run(attend, (q, k, v), "T,H,D", softmax_scale, softcap, return_attn_probs, deterministic)
    return (*found, q.new_empty(0)) if return_attn_probs else found


def _with_the_usual_options(function: Function) -> Function:
    """Spells `*args, **kwargs` out, for `help` and `inspect`, as what `flash_attn_func` takes after q, k and v."""
    signature = inspect.signature(function)
    *own, _, _ = signature.parameters.values()
    _, _, _, *options = inspect.signature(flash_attn_func).parameters.values()
    vars(function)["__signature__"] = signature.replace(parameters=own + options)
    return function


@_with_the_usual_options
def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` with q, k and v in one tensor, `[B,S,3,H,D]`."""
    check_packed("qkv", qkv, "B,S,3,H,D")
    q, k, v = qkv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **kwargs)


@_with_the_usual_options
def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` with k and v in one tensor, `[B,S,2,H,D]`."""
    check_packed("kv", kv, "B,S,2,H,D")
    k, v = kv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **kwargs)


@_with_the_usual_options
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int | Tensor, *args: Any, **kwargs: Any
) -> Any:
    """`flash_attn_varlen_func` with q, k and v in one tensor, `[T,3,H,D]`."""
    check_packed("qkv", qkv, "T,3,H,D")
    q, k, v = qkv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


@_with_the_usual_options
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`flash_attn_varlen_func` with k and v in one tensor, `[T,2,H,D]`."""
    check_packed("kv", kv, "T,2,H,D")
    k, v = kv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *args, **kwargs)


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
    _check_caches(q, k_cache, v_cache, k, v, cache_seqlens, cache_batch_idx)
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


def _check_caches(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any, cache_seqlens: object, rows: object
) -> None:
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


def run(
    attend: Callable[..., Any],
    qkv: tuple[Tensor, Tensor, Tensor],
    layout: str,
    scale: float | None,
    softcap: float = 0.0,
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """An op's result, and its log-sum-exp if asked, in flash-attn's forms: heads first, and +inf for no keys."""
    q = qkv[0]
    for name, x in zip("qkv", qkv, strict=True):
        check_tensor(name, x, FLOATS, layout)
        check_shape(name, x, (*x.shape[:-1], q.shape[-1]), why="q's head size")
    head_dim = q.shape[-1]
    # flash-attn takes any head size, and the ops a multiple of 8. Channels of zeros change no score.
    padded = [F.pad(x, (0, -head_dim % 8)) for x in qkv] if head_dim % 8 else qkv
    scale = head_dim**-0.5 if scale is None and head_dim % 8 else scale
    # Only SDPA's backward on a GPU may vary, and SDPA has no log-sum-exp to give.
    avoid_sdpa = deterministic and not q.is_cpu and needs_gradients(*qkv)
    with_lse = bool(return_lse or avoid_sdpa)
    found = attend(*padded, scale=scale, softcap=softcap or None, return_lse=with_lse)
    out, lse = found if with_lse else (found, found)
    out = out[..., :head_dim].contiguous() if head_dim % 8 else out
    return (out, lse.masked_fill(lse == -torch.inf, torch.inf).mT.contiguous()) if return_lse else out
