"""Other people's implementations of the ops, to time beside ours.

Each `for_*` gives functions that set a peer up for one problem, or raise `Absent` with the reason.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kinetrope.bench.accuracy import Function

Peers = dict[str, Callable[[], Function]]
Visibility = Callable[[Tensor, Tensor], Tensor]  # whether a query, by number, sees a key


class Absent(Exception):
    """This peer cannot run here."""


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """SDPA on [B,S,H,D], as a model calls it."""
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=q.shape[2] != k.shape[2]).transpose(1, 2)


def for_rope(normalised: Callable[..., list[Tensor]], cos: Tensor, sin: Tensor, interleaved: bool, q: Tensor) -> Peers:
    def flash_attn() -> Function:
        rotary = _library("flash_attn.layers.rotary", q)
        if len(cos) > 1:
            raise Absent("takes one table for the batch")
        tables = cos[0].to(q.dtype), sin[0].to(q.dtype)
        return lambda *inputs: [rotary.apply_rotary_emb(x, *tables, interleaved) for x in normalised(*inputs)]

    def liger() -> Function:
        rope = _library("liger_kernel.transformers.rope", q)
        if interleaved or 2 * cos.shape[-1] != q.shape[-1]:
            raise Absent("rotates only whole heads, in halves")
        tables = [torch.cat([table, table], -1).to(q.dtype) for table in (cos, sin)]

        def rotate(*inputs: Tensor) -> list[Tensor]:
            # It overwrites contiguous inputs and copies the others, so it gets its one copy here.
            copies = [x.clone(memory_format=torch.contiguous_format).transpose(1, 2) for x in normalised(*inputs)]
            return [x.transpose(1, 2) for x in rope.liger_rotary_pos_emb(*copies, *tables)]

        return rotate

    return {"flash-attn": flash_attn, "liger": liger}


def for_adaln(names: Sequence[str], norm: str | None, x: Tensor) -> Peers:
    def liger() -> Function:
        functional = _library("liger_kernel.transformers.functional", x)
        if list(names) == ["x", "weight"] and norm == "rms":
            return lambda x, weight: functional.liger_rms_norm(x, weight, 1e-6)
        if list(names) == ["x", "weight", "bias"] and norm == "layer":
            return lambda x, weight, bias: functional.liger_layer_norm(x, weight, bias, 1e-6)
        raise Absent("is timed for plain norms only")

    return {"liger": liger}


def for_dense(eager: Function, q: Tensor, keys: int, causal_block: int | None) -> Peers:
    def flash_attn() -> Function:
        return _flash_attention(q, causal_block)

    def flex() -> Function:
        return _flex(q, keys, _block_causal(q.shape[1], keys, 0, causal_block))

    return {**_sdpa_back_ends(eager, q), "flex": flex, "flash-attn": flash_attn}


def for_varlen(eager: Function, q: Tensor, cu_seqlens: Tensor, longest: int) -> Peers:
    def flash_attn() -> Function:
        attend = _library("flash_attn", q).flash_attn_varlen_func
        return lambda q, k, v: attend(q, k, v, cu_seqlens, cu_seqlens, longest, longest)

    def flex() -> Function:
        span = torch.searchsorted(cu_seqlens.long(), torch.arange(len(q), device=q.device), right=True)
        attend = _flex(q[None], len(q), lambda query, key: span[query] == span[key])
        return lambda q, k, v: attend(q[None], k[None], v[None])[0]

    def varlen() -> Function:
        attend = _library("torch.nn.attention.varlen", q).varlen_attn  # torch's own FlashAttention, in one call
        return lambda q, k, v: attend(q, k, v, cu_seqlens, cu_seqlens, longest, longest)

    return {**_sdpa_back_ends(eager, q), "varlen": varlen, "flex": flex, "flash-attn": flash_attn}


def for_ring(
    eager: Function,
    joined: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    qkv: Sequence[Tensor],
    mask: Tensor | None,
    causal_block: int | None,
) -> Peers:
    q, k, v = qkv

    def in_place(set_up: Callable[[int], Function]) -> Function:
        """As Waypoint's engine has it: a cache that is never copied, whose last rows take this call's keys."""
        caches = [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in joined(k, v)]
        past = caches[0].shape[1] - k.shape[1]
        attend = set_up(past)

        def write_and_attend(q: Tensor, *kv: Tensor) -> Tensor | Sequence[Tensor | None]:
            for cache, new in zip(caches, kv, strict=True):
                cache[:, past:] = new
            return attend(q, *caches)

        return write_and_attend

    def flex(past: int) -> Function:
        return _flex(q, past + k.shape[1], _block_causal(q.shape[1], k.shape[1], past, causal_block))

    vendors = _sdpa_back_ends(partial(sdpa, mask=mask), q)
    return {
        **_sdpa_back_ends(eager, q),
        "cudnn-in-place": lambda: in_place(lambda past: vendors["sdpa-cudnn"]()),
        "flash-in-place": lambda: in_place(lambda past: vendors["sdpa-flash"]()),
        "flex": lambda: in_place(flex),
        "flash-attn": lambda: in_place(lambda past: _flash_attention(q, causal_block)),
    }


def _sdpa_back_ends(eager: Function, q: Tensor) -> Peers:
    def set_up(back_end: SDPBackend) -> Function:
        if back_end is SDPBackend.CUDNN_ATTENTION:
            _need_gpu(q)

        def attend(*qkv: Tensor) -> Tensor | Sequence[Tensor | None]:
            with sdpa_kernel(back_end):
                return eager(*qkv)

        return attend

    return {
        "sdpa-cudnn": partial(set_up, SDPBackend.CUDNN_ATTENTION),
        "sdpa-flash": partial(set_up, SDPBackend.FLASH_ATTENTION),
    }


def _flash_attention(q: Tensor, causal_block: int | None) -> Callable[..., Tensor]:
    attend = _library("flash_attn", q).flash_attn_func
    if causal_block not in (None, 1):
        raise Absent("has no block-causal mask")
    return partial(attend, causal=causal_block == 1)


def _block_causal(queries: int, keys: int, past: int, block: int | None) -> Visibility:
    if block is None:
        return lambda query, key: key >= 0
    return lambda query, key: (key < past) | ((key - past) // block <= (query + (keys - queries)) // block)


def _flex(q: Tensor, keys: int, sees: Visibility) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, query, key: sees(query, key), None, None, q.shape[1], keys, device=q.device)
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = compiled(*heads_first, block_mask=mask, enable_gqa=q.shape[2] != k.shape[2])
        assert isinstance(out, Tensor)
        return out.transpose(1, 2)

    return attend


def _library(name: str, x: Tensor) -> ModuleType:
    _need_gpu(x)
    try:
        return import_module(name)
    except ImportError:
        raise Absent("not installed") from None


def _need_gpu(x: Tensor) -> None:
    if not x.is_cuda:
        raise Absent("needs a GPU")
