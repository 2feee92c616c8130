"""Attention over a dense batch and over packed spans, and joining its results over disjoint sets of keys."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kinetrope import _checks
from kinetrope._checks import FLOATS, INDICES, check_int, check_tensor, check_type
from kinetrope._tensors import is_readable, without_autocast
from kinetrope.kernels.attention.call import AttentionCall, DenseCall, VarlenCall
from kinetrope.ops.attention import shared
from kinetrope.ops.attention.formula import weights_dtype
from kinetrope.ops.attention.sdpa import cudnn_obstacle, sdpa
from kinetrope.ops.attention.shared import NO_8_BITS, attention_op, check_attention, in_8_bits, results
from kinetrope.ops.attention.twin import Keys, attend, concatenated
from kinetrope.ops.shuffle.op import runs_of
from kinetrope.runtime import library_route, public, twin_route, uses_tf32


@public
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal_block: int | None = None,
    window: int | None = None,
    sink: int = 0,
    lookahead: int = 0,
    key_mask: Tensor | None = None,
    softcap: float | None = None,
    score_bound: float | None = None,
    return_lse: bool = False,
    quant: str | None = None,
) -> Any:
    """`softmax(q · kᵀ · scale) · v`. A query with no keys gives zeros.

    Products are in the inputs' dtype (float32 follows torch's TF32 setting) and accumulate in float32. The
    probabilities are rounded to that dtype before they multiply v.

    Args:
        q: `[B,Sq,H,D]`, with D a multiple of 8 up to 256.
        k, v: `[B,Sk,Hk,D]`. Query head h reads head `h // (H/Hk)`.
        scale: `D**-0.5` by default.
        causal_block: n cuts the keys into blocks of n. Query i stands at key `p = i + Sk − Sq`, and sees the keys
            before `e = (p // n + 1) · n`, the end of that block. 1 is ordinary causal attention.
        window, sink: of those keys it sees only the first `sink`, and the `window − sink` before e.
        lookahead: it also sees this many keys from e on.
        key_mask: bool `[B,Sk]`, true where a key counts. The other keys and values may hold NaN.
        softcap: c turns a scaled score s into `c · tanh(s / c)`.
        score_bound: your promise that no scaled score exceeds this in magnitude. The kernel then needs no running
            maximum. It is not checked.
        return_lse: return `(out, lse)`. lse is float32 `[B,Sq,H]`: the natural log of the softmax's sum, or −inf.
        quant: `"int8"` takes the scores from INT8 products, for inference. k first loses its mean; q has a scale for
            each row, and k one for each 128 keys. Weights times values run in FP8 on sm_90, and otherwise in float16.
            A call that no 8-bit kernel serves runs as it would without.
    """
    options = scale, causal_block, uses_tf32(q), return_lse, score_bound
    call = DenseCall(q, k, v, *options, window, sink, lookahead, softcap, key_mask)
    return results(_DENSE(call if quant is None else in_8_bits(call, quant)), return_lse)


def quant_applies(q: Tensor, *, causal_block: int | None = None) -> bool:
    """Whether an 8-bit kernel serves attention with such a q on its device. If none does, `quant` changes nothing."""
    return weights_dtype(q, causal_block) is not None


@public
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    *,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_k: int | None = None,
    scale: float | None = None,
    causal_block: int | None = None,
    window: int | None = None,
    sink: int = 0,
    lookahead: int = 0,
    softcap: float | None = None,
    score_bound: float | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` within each span of packed tokens. Tokens past the last span have no keys.

    Args:
        q: `[T,H,D]`.
        k, v: `[Tk,Hk,D]`.
        cu_seqlens: `[N+1]`, the spans' boundaries, rising from 0, on q's device.
        max_seqlen: at least the longest span of `cu_seqlens`.
        cu_seqlens_k: the keys' boundaries, if they differ.
        max_seqlen_k: at least the longest span of those. Optional; it saves the twin memory on a GPU.
    """
    if cu_seqlens_k is None:
        cu_seqlens_k, max_seqlen_k = cu_seqlens, max_seqlen if max_seqlen_k is None else max_seqlen_k
    elif max_seqlen_k is None:
        max_seqlen_k = 2**31 - 1
    options = scale, causal_block, uses_tf32(q), return_lse, score_bound
    spans = max_seqlen, max_seqlen_k, cu_seqlens, cu_seqlens_k
    return results(_VARLEN(VarlenCall(q, k, v, *options, *spans, window, sink, lookahead, softcap)), return_lse)


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` of one call over all the keys, from those of calls over disjoint sets of them.

    It is plain PyTorch on every backend. A query with no keys in any call gives zeros and −inf.

    Args:
        outs: each call's result, `[B,Sq,H,D]` or `[T,H,D]`.
        lses: each call's log-sum-exp, from `return_lse=True`.
    """
    _check_parts(outs, lses)
    with without_autocast(outs[0]):
        stacked = torch.stack(list(lses), -1)
        blind = (stacked == -torch.inf).all(-1, keepdim=True)
        stacked = stacked.masked_fill(blind, 0)  # or its gradient would be NaN
        shares = stacked.softmax(-1).masked_fill(blind, 0).split(1, -1)
        first, *others = (out * share for out, share in zip(outs, shares, strict=True))
        lse = stacked.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)
        return sum(others, first).to(outs[0].dtype).contiguous(), lse


def _check_parts(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    for name, given in (("outs", outs), ("lses", lses)):
        check_type(name, given, (list, tuple), "be a list or tuple of tensors")
    if not len(outs) == len(lses) > 0:
        raise ValueError(
            f"outs and lses must have one entry for each of 1 or more calls, got {len(outs)} and {len(lses)}"
        )
    check_tensor("outs[0]", outs[0], FLOATS, "B,Sq,H,D", "T,H,D")
    dtype, beside = outs[0].dtype, ("outs[0]", outs[0])
    wide = torch.float32, torch.promote_types(dtype, torch.float32)
    for place, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        check_tensor(f"outs[{place}]", out, [dtype], outs[0].shape, why="as outs[0]", beside=beside)
        check_tensor(f"lses[{place}]", lse, wide, out.shape[:-1], why="one for each query and head", beside=beside)


def _dense_twin(call: AttentionCall) -> list[Tensor]:
    k, v = call.k, call.v
    if call.key_mask is not None:
        k, v = (x.masked_fill(~call.key_mask[..., None, None], 0) for x in (k, v))
    return attend(call, call.q, Keys(k, v, call.key_mask))


def _varlen_twin(call: VarlenCall) -> list[Tensor]:
    q, k, v, cu_seqlens, cu_seqlens_k = call.q, call.k, call.v, call.cu_seqlens, call.cu_seqlens_k
    if cu_seqlens.shape[0] == 1 or min(q.numel(), k.numel(), call.max_seqlen, call.max_seqlen_k) == 0:
        return [x[0] for x in attend(call, q[None], Keys(k[None, :0], v[None, :0]))]
    if is_readable(cu_seqlens) and is_readable(cu_seqlens_k):
        return _attend_span_by_span(call, cu_seqlens.diff().tolist(), cu_seqlens_k.diff().tolist())

    # The lengths cannot be read, so every span is padded to the longest.
    padded_q, queries = _pad_spans(q, cu_seqlens, call.max_seqlen)
    padded_k, keys = _pad_spans(k, cu_seqlens_k, call.max_seqlen_k)
    padded_v, _ = _pad_spans(v, cu_seqlens_k, call.max_seqlen_k)
    counts = torch.arange(padded_k.shape[1], device=q.device) < keys[:, None]
    out, *lse = attend(call, padded_q, Keys(padded_k, padded_v, counts), shift=keys - queries)

    # Not len(), which fixes a size when torch.compile traces the backward.
    token, spans = torch.arange(q.shape[0], device=q.device), out.shape[0]
    span = (torch.searchsorted(cu_seqlens.long().contiguous(), token, right=True) - 1).clamp(0, spans - 1)
    place, unused = (span, (token - cu_seqlens[span]).clamp(0, out.shape[1] - 1)), (token >= cu_seqlens[-1])[:, None]
    return [out[place].masked_fill(unused[..., None], 0), *(x[place].masked_fill(unused, -torch.inf) for x in lse)]


def _attend_span_by_span(call: AttentionCall, q_lengths: list[int], k_lengths: list[int]) -> list[Tensor]:
    """Neighbouring spans of equal lengths go as one batch."""
    spans, unused = list(zip(q_lengths, k_lengths, strict=True)), len(call.q) - sum(q_lengths)
    runs = runs_of((*spans, (unused, 0)) if unused else tuple(spans))

    def batches(x: Tensor, side: int) -> list[Tensor]:
        sizes = [run[0] * run[side] for run in runs]
        parts = x.split([*sizes, len(x) - sum(sizes)])
        return [part.unflatten(0, (run[0], run[side])) for part, run in zip(parts, runs, strict=False)]

    each = zip(batches(call.q, 1), batches(call.k, 2), batches(call.v, 2), strict=True)
    return concatenated([[x.flatten(0, 1) for x in attend(call, q, Keys(k, v))] for q, k, v in each])


def _pad_spans(x: Tensor, cu_seqlens: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """The spans as a batch, padded with zeros, and their lengths."""
    lengths = cu_seqlens[1:] - cu_seqlens[:-1]
    offset = torch.arange(min(longest, x.shape[0]), device=x.device)
    padded = x[(cu_seqlens[:-1, None] + offset).clamp(0, x.shape[0] - 1)]
    return padded.masked_fill((offset >= lengths[:, None])[..., None, None], 0), lengths


def _check_varlen(call: VarlenCall) -> None:
    check_attention(call, "T,H,D")
    q, cu_seqlens, cu_seqlens_k = call.q, call.cu_seqlens, call.cu_seqlens_k
    _checks.check_boundaries("cu_seqlens", cu_seqlens, beside=("q", q))
    check_tensor("cu_seqlens_k", cu_seqlens_k, INDICES, cu_seqlens.shape, why="as cu_seqlens", beside=("q", q))
    check_int("max_seqlen", call.max_seqlen, least=0)
    check_int("max_seqlen_k", call.max_seqlen_k, least=0)


def _check_spans(call: VarlenCall) -> None:
    queries = "", "q", call.q, call.cu_seqlens, call.max_seqlen
    for suffix, name, x, boundaries, longest in (queries, ("_k", "k", call.k, call.cu_seqlens_k, call.max_seqlen_k)):
        if is_readable(boundaries):
            argument = f"cu_seqlens{'' if boundaries is call.cu_seqlens else suffix}"
            _checks.check_spans(argument, boundaries, name, len(x), f"max_seqlen{suffix}", longest)


def _beyond_sdpa(call: AttentionCall) -> str | None:
    if call.quant is not None:
        return NO_8_BITS
    return "it has no soft cap and gives no log-sum-exp" if call.softcap is not None or call.return_lse else None


def _is_masked(call: AttentionCall) -> bool:
    return call.causal_block is not None or call.key_mask is not None


def _masked_on_a_gpu(call: AttentionCall) -> str | None:
    return "its fused kernels lose their lead with a mask" if _is_masked(call) and not call.q.is_cpu else None


def _beyond_cudnn(call: AttentionCall) -> str | None:
    if _is_masked(call):
        return "it is given no masks"
    return _beyond_sdpa(call) or cudnn_obstacle(call.q, call.k, call.v)


def _on_cudnn(call: AttentionCall) -> list[Tensor]:
    return [sdpa(call.q, call.k, call.v, call.scale, on_cudnn=True)]


_SDPA = library_route("sdpa", "torch's SDPA", _dense_twin, _beyond_sdpa, _masked_on_a_gpu, differentiable=True)
_CUDNN = library_route("cudnn", "cuDNN's attention", _on_cudnn, _beyond_cudnn, differentiable=True)
_DENSE_ROUTES = [_SDPA, shared.GENERAL_KERNEL, twin_route(_dense_twin), shared.HOPPER_KERNEL, _CUDNN]
_DENSE = attention_op("attention", DenseCall, _DENSE_ROUTES, check_attention)
_VARLEN_ROUTES = [shared.GENERAL_KERNEL, twin_route(_varlen_twin), shared.HOPPER_KERNEL, *shared.PACKED_LIBRARIES]
_VARLEN = attention_op("varlen_attention", VarlenCall, _VARLEN_ROUTES, _check_varlen, check_values=_check_spans)
