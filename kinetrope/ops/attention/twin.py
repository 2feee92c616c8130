"""Attention with every option in plain PyTorch, which the three twins share. Its memory is linear in the tokens.

A call whose mask or scores would be large is cut in halves by its queries, and each half keeps only the keys that it
sees. The pieces are checkpointed, or autograd would keep all their masks.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kinetrope import _torch
from kinetrope._tensors import needs_gradients, widened
from kinetrope.kernels.attention.call import AttentionCall
from kinetrope.ops.attention import formula
from kinetrope.ops.attention.sdpa import sdpa

MOST_SCORES = 2**23  # of one piece's mask, or of its scores
_FEWEST_QUERIES = 16


class Keys(NamedTuple):
    """A run of keys and values `[B,S,Hk,D]`."""

    k: Tensor
    v: Tensor
    counts: Tensor | None = None  # bool [B,S]. Keys that do not count must be finite.
    first: int = 0  # the first one's position. A ring's past has negative ones, which every query sees.

    def between(self, start: int, end: int) -> "Keys":
        start, end = max(start - self.first, 0), max(end - self.first, 0)
        counts = None if self.counts is None else self.counts[:, start:end]
        return Keys(self.k[:, start:end], self.v[:, start:end], counts, self.first + start)


class Rule(NamedTuple):
    """A call's options without its tensors, which a checkpoint would keep alive."""

    scale: float | None
    softcap: float | None
    return_lse: bool
    block: int | None
    recent: int | None
    sink: int
    lookahead: int
    sinks_apart: int  # how many of the first keys meet `sink_q`

    @classmethod
    def of(cls, call: AttentionCall, sinks_apart: int = 0) -> "Rule":
        sight = call.causal_block, call.recent, call.sink, call.lookahead
        return cls(call.scale, call.softcap, call.return_lse, *sight, sinks_apart)

    def block_end(self, position: Any) -> Any:
        return (position // (self.block or 1) + 1) * (self.block or 1)

    def sees(self, position: Tensor, key: Tensor) -> Tensor:
        """`[..., queries, keys]`, from their positions."""
        end = self.block_end(position)[..., None]
        seen = key < (end + self.lookahead).clamp(min=0)
        return seen if self.recent is None else seen & ((key < self.sink) | (key >= end - self.recent))


def attend(
    call: AttentionCall,
    q: Tensor,
    keys: Keys,
    shift: Tensor | None = None,
    sink_q: Tensor | None = None,
    sinks_apart: int = 0,
) -> list[Tensor]:
    """With the call's options. The last query stands at the last key, unless query i stands at `shift[b] + i`."""
    if call.quant is not None:
        options: Any = {"scale": call.scale, "causal_block": call.causal_block, "past": -keys.first}
        options |= {"key_mask": keys.counts, "quant": formula.weights_dtype(q, call.causal_block) or torch.float16}
        return [formula.attention(q.float(), keys.k.float(), keys.v.float(), **options).to(q.dtype)]
    rule, queries, end = Rule.of(call, sinks_apart), q.shape[1], keys.first + keys.k.shape[1]
    if rule.recent is None and shift is None and (rule.block is None or queries <= 1):
        rule = rule._replace(block=None)
    if keys.counts is None and shift is None and not _needs_scores(rule, sink_q):
        if rule.block is None:
            return [sdpa(q, keys.k, keys.v, rule.scale)]
        if rule.block == 1 and rule.recent is None and not rule.lookahead and queries == end and keys.first == 0:
            return [sdpa(q, keys.k, keys.v, rule.scale, causal=True)]
    windowed = rule.recent is not None and rule.sink > 0
    runs = [keys.between(0, rule.sink), keys.between(rule.sink, end)] if windowed else [keys]
    return _in_pieces(rule, q, sink_q, runs, end - queries if shift is None else shift[:, None])


def _needs_scores(rule: Rule, sink_q: Tensor | None) -> bool:
    """Whether the call asks for something that SDPA lacks."""
    return rule.return_lse or rule.softcap is not None or sink_q is not None


def _in_pieces(
    rule: Rule, q: Tensor, sink_q: Tensor | None, runs: list[Keys], position: int | Tensor, is_piece: bool = False
) -> list[Tensor]:
    """`position` is the first query's."""
    batch, queries, heads = q.shape[:3]
    if not isinstance(position, Tensor) and rule.block is not None and (is_piece or rule.recent is not None):
        end = max(rule.block_end(position + queries - 1) + rule.lookahead, 0)
        start = runs[-1].first if rule.recent is None else rule.block_end(position) - rule.recent
        runs = [*(sinks.between(0, end) for sinks in runs[:-1]), runs[-1].between(start, end)]

    size = queries * sum(run.k.shape[1] for run in runs)
    if _needs_scores(rule, sink_q):
        size *= batch * heads
    elif rule.block is None:
        size = 0
    elif runs[0].counts is not None:
        size *= batch
    mostly_hidden = rule.recent is not None and queries > max(256, rule.recent + rule.lookahead)
    if queries > _FEWEST_QUERIES and (size > MOST_SCORES or mostly_hidden):
        sizes = [queries // 2, queries - queries // 2]
        (q_0, q_1), (sink_0, sink_1) = q.split(sizes, 1), (None, None) if sink_q is None else sink_q.split(sizes, 1)
        first = _in_pieces(rule, q_0, sink_0, runs, position, is_piece=True)
        second = _in_pieces(rule, q_1, sink_1, runs, position + sizes[0], is_piece=True)
        return [torch.cat(pair, 1) for pair in zip(first, second, strict=True)]

    piece = partial(_piece, rule)
    tensors: tuple[Any, ...] = q, sink_q, position, *(field for run in runs for field in run)
    if is_piece and needs_gradients(*tensors) and not _torch.in_func_transform():
        return checkpoint(piece, *tensors, use_reentrant=False, preserve_rng_state=False)
    return piece(*tensors)


def _piece(rule: Rule, q: Tensor, sink_q: Tensor | None, position: int | Tensor, *fields: Any) -> list[Tensor]:
    """`fields` are those of the runs of keys. A checkpoint notices a change only in a tensor that it is handed."""
    k, v, counts = (_joined(fields[place :: len(Keys._fields)]) for place in range(3))
    mask = None if counts is None else counts[:, None]
    if rule.block is not None:
        runs = zip(fields[:: len(Keys._fields)], fields[3 :: len(Keys._fields)], strict=True)
        key = torch.cat([first + torch.arange(x.shape[1], device=q.device) for x, first in runs])
        seen = rule.sees(position + torch.arange(q.shape[1], device=q.device), key)
        mask = seen if mask is None else mask & seen
    # A softmax over no keys is NaN, and SDPA's back ends disagree about it. So such a query sees all, and is zeroed.
    blind = None
    if mask is not None:
        blind = ~mask.any(-1, keepdim=True)
        mask = mask | blind
    if _needs_scores(rule, sink_q):
        out, lse = _from_scores(rule, q, sink_q, k, v, mask)
        lses = [lse if blind is None else lse.masked_fill(blind, -torch.inf)] if rule.return_lse else []
    else:
        out, lses = sdpa(q, k, v, rule.scale, mask), []
    return [out if blind is None else out.masked_fill(blind[..., None], 0), *lses]


def _joined(parts: tuple[Any, ...]) -> Any:
    return parts[0] if len(parts) == 1 or parts[0] is None else torch.cat(parts, 1)


def _from_scores(
    rule: Rule, q: Tensor, sink_q: Tensor | None, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    def products(q: Tensor, k: Tensor) -> Tensor:
        grouped = widened(q).unflatten(2, (k.shape[2], q.shape[2] // k.shape[2]))
        return torch.einsum("bqhgd,bkhd->bhgqk", grouped, widened(k))

    if sink_q is None:
        scores = products(q, k)
    else:
        scores = torch.cat([products(sink_q, k[:, : rule.sinks_apart]), products(q, k[:, rule.sinks_apart :])], -1)
    scores = scores * (q.shape[-1] ** -0.5 if rule.scale is None else rule.scale)
    if rule.softcap is not None:
        scores = rule.softcap * torch.tanh(scores / rule.softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask[..., None, None, :, :], -torch.inf)
    out = torch.einsum("bhgqk,bkhd->bqhgd", scores.softmax(-1), widened(v)).flatten(2, 3)
    return out.to(q.dtype).contiguous(), scores.logsumexp(-1).flatten(1, 2).transpose(1, 2).contiguous()


def concatenated(results: list[list[Tensor]]) -> list[Tensor]:
    """Several calls' results as one call's, along the first axis."""
    return results[0] if len(results) == 1 else [torch.cat(each) for each in zip(*results, strict=True)]
