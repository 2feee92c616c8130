"""Right functions, written as a kernel would compute them and not as our formulas do. `mutants` spoils them."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F


def by_token(table, x, index=None):
    if index is not None:
        return table.float()[index]
    if table.dim() < 3:
        return table.float()[..., None, :]
    return table.float().repeat_interleave(x.shape[1] // table.shape[1], 1)


def normed(x, norm, eps):
    x = x.float()
    x = x - x.sum(-1, keepdim=True) * (1 / x.shape[-1]) if norm == "layer" else x
    return x / (x.square().sum(-1, keepdim=True) / x.shape[-1] + eps).sqrt()


def adaln(x, scale=None, shift=None, norm="layer", weight=None, bias=None, eps=1e-6, index=None, *, normed=normed):
    y = normed(x, norm, eps).float()
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    y = y if scale is None else y + y * by_token(scale, x, index)
    return (y if shift is None else y + by_token(shift, x, index)).to(x.dtype)


def gated_residual(x, branch, gate=None, index=None):
    return (x + branch.float() * (1 if gate is None else by_token(gate, x, index))).to(x.dtype)


def residual_adaln(x, branch, gate=None, index=None, scale=None, shift=None, norm="layer", eps=1e-6):
    x = gated_residual(x, branch, gate, index)
    return x, adaln(x, scale, shift, norm, eps=eps, index=index)


def tanh_gelu(y):
    return y * torch.sigmoid(math.sqrt(8 / math.pi) * (y + 0.044715 * y**3))


ACTIVATIONS = {"silu": lambda y: y / (1 + (-y).exp()), "gelu_tanh": tanh_gelu, "relu": lambda y: y.clamp(min=0)}


def activation(x, function, up=None, bias=None, residual=None, *, functions=ACTIVATIONS):
    y = x.float() + (0 if residual is None else residual) + (0 if bias is None else bias[..., None, :])
    return (functions[function](y) * (1 if up is None else up)).to(x.dtype)


def rotated(x, cos, sin, interleaved):
    turn, end = torch.complex(cos, sin), 2 * cos.shape[-1]
    a, b = x[..., :end].unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x[..., :end].chunk(2, -1)
    z = torch.complex(a, b) * (turn if turn.dim() == 4 else turn[..., None, :])
    return torch.cat([*([torch.view_as_real(z).flatten(-2)] if interleaved else [z.real, z.imag]), x[..., end:]], -1)


def rope(q, k, cos, sin, interleaved=False, norm=None, q_weight=None, k_weight=None, eps=1e-6, *, normed=normed):
    def one(x, weight):
        y = x.float() if norm is None else normed(x.flatten(-2) if norm == "token" else x, "rms", eps).float()
        return rotated((y if weight is None else y * weight).reshape(x.shape), cos, sin, interleaved).to(x.dtype)

    return one(q, q_weight), one(k, k_weight)


def softmax(scores):
    """With its log-sum-exp. A row of −inf gives zeros."""
    top = scores.detach().amax(-1, keepdim=True).clamp(min=-1e38)
    weights = (scores - top).exp()
    total = weights.sum(-1, keepdim=True)
    return weights / total.clamp(min=1e-30), (top + total.log())[..., 0]


def attention(
    q, k, v, scale=None, causal_block=None, window=None, sink=0, lookahead=0, key_mask=None, softcap=None,
    score_bound=None, return_lse=False, *, softmax=softmax,
):  # fmt: skip
    keys, queries = torch.arange(k.shape[1]), torch.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1]
    end = (queries // causal_block + 1) * causal_block if causal_block else k.shape[1] + 0 * queries
    seen = (keys < end + lookahead) & ((keys < sink) | (keys >= end - (window or 2**30) + sink))
    if key_mask is not None:
        seen, (k, v) = seen & key_mask[:, None, None], (x.where(key_mask[..., None, None], 0) for x in (k, v))
    k, v = (x.float().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    # The scale goes into q, which is then rounded, as many kernels have it.
    scores = torch.einsum("bqhd,bkhd->bhqk", (q * (scale or q.shape[-1] ** -0.5)).float(), k)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    weights, lse = softmax(scores.masked_fill(~seen, -math.inf))
    out = torch.einsum("bhqk,bkhd->bqhd", weights.to(q.dtype).float(), v).to(q.dtype)
    return (out, lse.mT) if return_lse else out


def sdpa(q, k, v, scale=None):
    return F.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), scale=scale, enable_gqa=True
    ).transpose(1, 2)


def varlen_attention(
    q, k, v, cu_seqlens, max_seqlen, scale=None, causal_block=None, cu_seqlens_k=None, max_seqlen_k=None
):
    bounds = [pairwise(x.tolist()) for x in (cu_seqlens, cu_seqlens if cu_seqlens_k is None else cu_seqlens_k)]
    spans = [(q[None, a:b], k[None, c:d], v[None, c:d]) for (a, b), (c, d) in zip(*bounds, strict=True) if a < b]
    return torch.cat([attention(*span, scale, causal_block)[0] for span in spans])


def ring_attention(q, k, v, ring, extra=0, stream_ids=None, scale=None, score_bound=None, return_lse=False):
    if ring.storage is not None:
        raise NotImplementedError
    rows = []
    for row, stream in enumerate(range(len(q)) if stream_ids is None else stream_ids.tolist()):
        past_k, past_v, frames = ring.read(stream)
        first = ring.clock[stream] + (k.shape[1] - extra) // ring.frame_tokens - (ring.window - ring.sink)
        seen = ((frames < ring.sink) | (frames >= first)).repeat_interleave(ring.frame_tokens)
        keys, values = torch.cat([past_k[seen], k[row]])[None], torch.cat([past_v[seen], v[row]])[None]
        rows.append(attention(q[[row]], keys, values, scale, return_lse=True))
    out, lse = map(torch.cat, zip(*rows, strict=True))
    return (out, lse) if return_lse else out


def token_confidence(logits, temperature=1.0):
    top, tokens = logits.float().max(-1)
    return tokens, 1 / ((logits.float() - top[..., None]) / temperature).exp().sum(-1)


def route_experts(x, weight, count, bias, groups, kept_groups, normalise=True, scale=1.0):
    scores = torch.einsum("tc,ec->te", x.double(), weight.double()).float().sigmoid()
    merits = (scores + bias).unflatten(1, (groups, -1))
    dropped = merits.topk(2).values.sum(-1).argsort(descending=True).argsort() >= kept_groups
    chosen = merits.masked_fill(dropped[..., None], -math.inf).flatten(1).topk(count).indices.sort().values
    shares = scores.gather(1, chosen)
    return chosen, shares * scale / (shares.sum(1, keepdim=True) if normalise else 1)


def only_floats(x):
    if not isinstance(x, torch.Tensor):
        raise NotImplementedError
    return x


def expert_mlp(x, chosen, gate_up, down):
    gate, up = torch.einsum("tc,tnic->tni", x.float(), only_floats(gate_up)[chosen].float()).chunk(2, -1)
    return torch.einsum("tni,tnci->tnc", (F.silu(gate) * up).to(x.dtype).float(), down[chosen].float()).to(x.dtype)


def weighted_sum(values, shares, base):
    return (base + torch.einsum("tnc,tn->tc", values.float(), shares)).to(values.dtype)


def grouped_linear(x, weight, ends):
    parts = only_floats(x).tensor_split(ends[:-1].tolist())
    return torch.cat([F.linear(part.float(), matrix.float()) for part, matrix in zip(parts, weight, strict=True)]).to(
        x.dtype
    )


def quantize(x, dtype, *, least=1e-30, rounding=torch.round):
    scales = x.float().abs().amax(-1, keepdim=True) * (1 / (127 if dtype is torch.int8 else 448))
    values = x.float() * (1 / scales.clamp(min=least))
    return (rounding(values) if dtype is torch.int8 else values).to(dtype), scales


def quantize_with_a_least_scale(x, dtype):
    values, scales = quantize(x, dtype)
    return values, scales.clamp(min=1e-12)


def quantized_linear(x, weight, bias=None, dtype=None):
    y = x.values.float() @ weight.values.float().T * x.scales * weight.scales.T
    return (y if bias is None else y + bias).to(dtype or bias.dtype)


def pixel_shuffle(x, factor):
    batch, _, height, width = x.shape
    return (
        x.unflatten(1, (-1, factor, factor))
        .permute(0, 1, 4, 2, 5, 3)
        .reshape(batch, -1, height * factor, width * factor)
    )


def pixel_unshuffle(x, factor):
    return x.unflatten(3, (-1, factor)).unflatten(2, (-1, factor)).permute(0, 1, 3, 5, 2, 4).flatten(1, 3)


FUNCTIONS = [
    *((function.__name__, function) for function in (
        adaln, gated_residual, residual_adaln, activation, rope, attention, varlen_attention, ring_attention,
        token_confidence, route_experts, expert_mlp, weighted_sum, grouped_linear, quantize, quantized_linear,
        pixel_shuffle, pixel_unshuffle,
    )),
    ("attention", sdpa),
    ("quantize", quantize_with_a_least_scale),
]  # fmt: skip
