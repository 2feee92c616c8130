"""This family's calls, for the tests of what all ops promise."""

from functools import partial

import torch

from kinetrope import ops
from tests import formulas
from tests.ops.oracles import over_spans
from tests.ops.support import Call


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
        return over_spans(q, k, v, bounds, k_bounds, causal_block=2, scale=0.15)

    return Call(ops.varlen_attention, formula, inputs, others | {"max_seqlen": 3 * n, "causal_block": 2, "scale": 0.15})


BUILDERS = {
    "attention": _attention,
    "attention-causal": partial(_attention, causal_block=2, scale=0.15),
    "attention-options": _attention_options,
    "varlen_attention": _varlen_attention,
}
