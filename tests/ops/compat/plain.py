"""What the other libraries' functions mean, one sequence at a time, in the inputs' dtype."""

from itertools import pairwise

import torch


def rotary(x, cos, sin, interleaved=False, seqlen_offsets=0, cu_seqlens=None, max_seqlen=None):
    sequences = list(x) if cu_seqlens is None else x.tensor_split(cu_seqlens[1:].tolist())
    offsets = torch.as_tensor(seqlen_offsets).expand(len(x) if cu_seqlens is None else len(cu_seqlens) - 1).tolist()
    pairs = torch.arange(cos.shape[1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    outputs = [sequence.clone() for sequence in sequences]
    for out, sequence, offset in zip(outputs, sequences, offsets, strict=False):
        c, s = (table[offset : offset + len(sequence), None].to(x.dtype) for table in (cos, sin))
        a, b = sequence[: len(c), :, first], sequence[: len(c), :, second]
        out[: len(c), :, first], out[: len(c), :, second] = a * c - b * s, a * s + b * c
    return torch.stack(outputs) if cu_seqlens is None else torch.cat(outputs)


def attention(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, return_attn_probs=False):
    k, v = (x.repeat_interleave(q.shape[-2] // k.shape[-2], -2) for x in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    (queries, keys), left, right = scores.shape[-2:], window_size[0], 0 if causal else window_size[1]
    seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
    seen = seen.tril(keys if right < 0 else keys - queries + right).triu(
        -queries if left < 0 else keys - queries - left
    )
    scores = scores.masked_fill(~seen, torch.finfo(q.dtype).min)
    out = torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1) * seen, v)
    return (out, scores.logsumexp(-1).masked_fill(~seen.any(-1), torch.inf)) if return_attn_probs else out


def varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options):
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    return torch.cat([attention(q[a:b], k[c:d], v[c:d], **options) for (a, b), (c, d) in spans])


def wan_rope(x, grid_sizes, freqs, start_frame=0):
    third = freqs.shape[1] // 3
    time, rows, columns = freqs.tensor_split([freqs.shape[1] - 2 * third, freqs.shape[1] - third], 1)
    turns = torch.ones(*x.shape[:2], freqs.shape[1], dtype=freqs.dtype)
    for sample, grid in enumerate(grid_sizes.tolist()):
        for token, (f, h, w) in enumerate(torch.cartesian_prod(*map(torch.arange, grid)).tolist()):
            turns[sample, token] = torch.cat([time[start_frame + f], rows[h], columns[w]])
    return torch.cat([rotary(x[i : i + 1], turn.real, turn.imag, interleaved=True) for i, turn in enumerate(turns)])


def tables(rows, pairs):
    angles = 7 * torch.rand(rows, pairs, dtype=torch.float64)
    return angles.cos().float(), angles.sin().float()


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


# x's leading sizes and the arguments, for tables of 12 rows.
ROTARY_CASES = {
    "plain": ((2, 9), {}),
    "int offset": ((2, 9), {"seqlen_offsets": 3}),
    "tensor offsets": ((3, 9), {"seqlen_offsets": int32(2, 0, 7)}),
    "packed": ((14,), {"cu_seqlens": int32(0, 4, 4, 14), "max_seqlen": 10, "seqlen_offsets": 2}),
    "packed offsets": ((14,), {"cu_seqlens": int32(0, 4, 4, 14), "max_seqlen": 10, "seqlen_offsets": int32(3, 1, 5)}),
}
