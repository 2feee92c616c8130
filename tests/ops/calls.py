"""One call of each form of each op, for the tests of what all ops promise. Lengths are multiples of `n`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from kinetrope import ops
from kinetrope.bench.accuracy import outputs_of
from tests import formulas
from tests.ops import oracles
from tests.ops.support import Maker, assert_accurate


class Call(NamedTuple):
    function: Callable
    formula: Callable
    inputs: dict  # the tensors that get a gradient
    others: dict
    exact: bool = False

    def arguments(self, tensors):
        return {**dict(zip(self.inputs, tensors, strict=True)), **self.others}

    @property
    def tensors(self):
        return list(self.inputs.values())

    def op(self, *tensors):
        return outputs_of(self.function(**self.arguments(tensors or self.tensors)))

    def plain(self, *tensors):
        return self.formula(**self.arguments(tensors))

    def leaves(self):
        return [x.detach().requires_grad_() for x in self.tensors]

    def check(self, **options):
        return assert_accurate(self.op, self.plain, self.tensors, exact=self.exact, **options)


def _rope(make, n):
    cos, sin = make.table(3 * n, 8)
    inputs = {"q": make(3, 3 * n, 4, 16), "k": make(3, 3 * n, 3, 16)}
    return Call(ops.rope, oracles.rope, inputs, {"cos": cos, "sin": sin})


def _rope_head_norm(make, n):
    cos, sin = make.table(3, 3 * n, 3)
    inputs = {"q": make(3, 3 * n, 4, 24), "k": make(3, 3 * n, 3, 24), "q_weight": make(24), "k_weight": make(24)}
    return Call(ops.rope, oracles.rope, inputs, {"cos": cos, "sin": sin, "norm": "head", "eps": 0.1})


def _rope_token_norm(make, n):
    cos, sin = make.table(5 * n, 6)
    inputs = {"q": make(5 * n, 3, 16), "q_weight": make(48)}
    return Call(
        ops.rope, oracles.rope, inputs, {"k": None, "cos": cos, "sin": sin, "norm": "token", "interleaved": True}
    )


def _rope_mean_square(make, n):
    cos, sin = make.table(1, 5 * n, 8)
    inputs = {"q": make(3, 5 * n, 3, 24), "k": make(3, 5 * n, 1, 24), "k_weight": make(24)}
    inputs |= {"q_mean_square": make.positive(3, 5 * n), "k_mean_square": make.positive(3, 5 * n)}
    return Call(ops.rope, oracles.rope, inputs, {"cos": cos, "sin": sin, "norm": "token"})


def _value_residual(make, n):
    cos, sin = make.table(3 * n, 8)
    inputs = {"q": make(3, 3 * n, 4, 24)} | {name: make(3, 3 * n, 3, 24) for name in ("k", "v", "first_v")}

    def formula(q, k, v, first_v, share, **options):
        return *oracles.rope(q, k, **options), v + share.to(v.dtype) * (first_v - v)

    others = {"cos": cos, "sin": sin, "share": make(1)[0], "norm": "head"}
    return Call(ops.rope_with_value_residual, formula, inputs, others)


def _adaln(make, n):
    inputs = {"x": make(3, 3 * n, 40), "scale": make(3, 40), "shift": make(3, 3, 1, 40)}
    return Call(ops.adaln, formulas.adaln, inputs | {"weight": make(40), "bias": make(40)}, {"eps": 0.1})


def _adaln_indexed(make, n):
    inputs = {"x": make(5 * n, 24), "scale": make(4, 24), "shift": make(4, 24)}
    return Call(ops.adaln, formulas.adaln, inputs, {"norm": "rms", "index": make.index(4, 5 * n)})


def _gated_residual(make, n):
    inputs = {"x": make(3, 3 * n, 40), "branch": make(3, 3 * n, 40), "gate": make(1, 3, 40)}
    return Call(ops.gated_residual, formulas.gated_residual, inputs, {})


def _residual_adaln(make, n):
    inputs = {"x": make(3, 3 * n, 40), "branch": make(3, 3 * n, 40), "weight": make(40)}
    inputs |= {name: make(4, 40) for name in ("gate", "scale", "shift")}
    return Call(ops.residual_adaln, oracles.residual_adaln, inputs, {"index": make.index(4, 3, 3 * n)})


def _activation(make, n, function):
    inputs = {"x": make(3, 3 * n, 40), "up": make(3, 3 * n, 40), "bias": make(3, 40)}
    return Call(ops.activation, formulas.activation, inputs, {"function": function})


def _attention(make, n, **options):
    inputs = {"q": make(3, 3 * n, 6, 16), "k": make(3, 5 * n, 3, 16), "v": make(3, 5 * n, 3, 16)}
    return Call(ops.attention, formulas.attention, inputs, options)


def _attention_options(make, n):
    call = _attention(make, n, causal_block=2, window=5, sink=1, lookahead=1, softcap=2.0, return_lse=True)
    key_mask = torch.arange(5 * n) != torch.tensor([[2], [3], [-1]])
    return call._replace(others=call.others | {"key_mask": make.place(key_mask)})


def _varlen_attention(make, n):
    bounds, k_bounds = [0, n, n, 4 * n], [0, 3 * n, 4 * n, 7 * n]
    inputs = {"q": make(5 * n, 6, 16), "k": make(7 * n, 3, 16), "v": make(7 * n, 3, 16)}
    others = {"cu_seqlens": make.integers(bounds, torch.int32), "cu_seqlens_k": make.integers(k_bounds)}

    def formula(q, k, v, **_):
        return formulas.varlen_attention(q, k, v, bounds, k_bounds, causal_block=2, scale=0.15)

    return Call(ops.varlen_attention, formula, inputs, others | {"max_seqlen": 3 * n, "causal_block": 2, "scale": 0.15})


def _ring_attention(make, n):
    size, ids = max(n, 1), [2, -1, 0]
    ring = oracles.stale_ring(7, size, 3, 16, streams=3, sink=1, dilation=2, dtype=make.dtype, device=make.device)
    history = oracles.History(ring).fill(make, [2, 0, 11])
    inputs = {"q": make(3, 3 * n, 3, 16), "k": make(3, 2 * size + 1, 3, 16), "v": make(3, 2 * size + 1, 3, 16)}
    others = {"ring": ring, "extra": 1, "stream_ids": make.integers(ids)}
    return Call(ops.ring_attention, lambda q, k, v, **_: history.attention(q, k, v, None, ids, extra=1), inputs, others)


def _ring_attention_options(make, n):
    size, at = max(n, 1), [7, 1, 3]
    ring = oracles.stale_ring(5, size, 3, 16, streams=3, sink=2, spare=3, dtype=make.dtype, device=make.device)
    history = oracles.History(ring).fill(make, [10, 1, 4])
    inputs = {name: make(3, size if name in "kv" else 3 * n, 3, 16) for name in ("q", "k", "v", "sink_q")}

    def formula(q, k, v, sink_q, **_):
        return history.attention(q, k, v, sink_q, at=at, return_lse=True)

    return Call(ops.ring_attention, formula, inputs, {"ring": ring, "at": make.integers(at), "return_lse": True})


def _downsample(make, n):
    others = {"grids": [(2 * n, 4), (2 * n, 2), (4 * n, 6)], "rows": make.permutation(36 * n)}
    return Call(ops.pixel_shuffle_downsample, formulas.pixel_shuffle_downsample, {"x": make(36 * n, 24)}, others, True)


def _downsample_cells(make, n):
    others = {"grids": [(3 * n, 6)] * 2, "factor": 3, "order": "cell"}
    return Call(ops.pixel_shuffle_downsample, formulas.pixel_shuffle_downsample, {"x": make(36 * n, 10)}, others, True)


def _image(make, n, *, down, channels, channels_last=False):
    x = make(3 * min(n, 1), 2 * n + 2, 6, channels) if channels_last else make(3 * min(n, 1), channels, 2 * n + 2, 6)

    def formula(x, factor):
        shuffle = F.pixel_unshuffle if down else F.pixel_shuffle
        return shuffle(x, factor) if len(x) else shuffle(x.new_zeros(1, *x.shape[1:]), factor)[:0] + x.sum()

    inputs = {"x": x.permute(0, 3, 1, 2) if channels_last else x}
    return Call(ops.pixel_unshuffle if down else ops.pixel_shuffle, formula, inputs, {"factor": 2}, True)


def _confidence(make, n):
    def probabilities(library):  # the tokens have no gradient, and tests of their own
        return lambda logits, **options: library.token_confidence(logits, **options)[1]

    return Call(probabilities(ops), probabilities(formulas), {"logits": make(3, 3 * n, 40)}, {"temperature": 0.7})


def _grouped(make, n):
    ends = [2 * n, 2 * n, 4 * n]  # an empty group, and rows in none
    inputs = {"x": make(5 * n, 24), "weight": make(3, 16, 24)}
    return Call(ops.grouped_linear, formulas.grouped_linear, inputs, {"ends": make.integers(ends)})


def _route(make, n):
    def shares(library):  # the choices have no gradient, and tests of their own
        return lambda x, weight, **options: library.route_experts(x, weight, **options)[1]

    inputs = {"x": make(5 * n, 24), "weight": make(12, 24)}
    others = {"count": 3, "bias": make(12), "groups": 3, "kept_groups": 2, "scale": 2.5}
    return Call(shares(ops), shares(formulas), inputs, others)


def _experts(make, n):
    # About 1 / √fan-in, as in a real layer. Otherwise outputs reach hundreds, and their sines hang on the last bit.
    inputs = {"x": make(5 * n, 24), "gate_up": make(3, 32, 24, std=0.25), "down": make(3, 24, 16, std=0.25)}
    return Call(ops.expert_mlp, oracles.expert_mlp, inputs, {"chosen": make.index(4, 5 * n, 2)})


def _weighted_sum(make, n):
    inputs = {"values": make(5 * n, 3, 24), "shares": make(5 * n, 3), "base": make(5 * n, 24)}
    return Call(ops.weighted_sum, formulas.weighted_sum, inputs, {})


_BUILDERS = {
    "rope": _rope,
    "rope-head_norm": _rope_head_norm,
    "rope-token_norm": _rope_token_norm,
    "rope-mean_square": _rope_mean_square,
    "rope-value_residual": _value_residual,
    "adaln": _adaln,
    "adaln-indexed": _adaln_indexed,
    "gated_residual": _gated_residual,
    "residual_adaln": _residual_adaln,
    "activation": partial(_activation, function="gelu_tanh"),
    "attention": _attention,
    "attention-causal": partial(_attention, causal_block=2, scale=0.15),
    "attention-options": _attention_options,
    "varlen_attention": _varlen_attention,
    "ring_attention": _ring_attention,
    "ring_attention-options": _ring_attention_options,
    "downsample": _downsample,
    "downsample-cells": _downsample_cells,
    "pixel_shuffle": partial(_image, down=False, channels=12),
    "pixel_unshuffle": partial(_image, down=True, channels=3),
    "pixel_shuffle-channels_last": partial(_image, down=False, channels=32, channels_last=True),
    "pixel_unshuffle-channels_last": partial(_image, down=True, channels=3, channels_last=True),
    "token_confidence": _confidence,
    "grouped_linear": _grouped,
    "route_experts": _route,
    "expert_mlp": _experts,
    "weighted_sum": _weighted_sum,
}
NAMES = tuple(_BUILDERS)
every_call = pytest.mark.parametrize("name", NAMES)


def build(name, n=2, **making):
    return _BUILDERS[name](Maker(**making), n)
