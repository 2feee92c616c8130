"""Bad arguments raise before any launch, and the message names the argument, what came and what was expected."""

import pytest
import torch
from torch import ones, tensor

from kinetrope import ops
from kinetrope.ops import RingKV
from tests.ops.support import assert_same, route

LONG, HALF = {"dtype": torch.int64}, {"dtype": torch.float16}
FREQ = ones(2, dtype=torch.float64)
QKV = {"q": ones(2, 5, 4, 8), "k": ones(2, 6, 2, 8), "v": ones(2, 6, 2, 8)}
SPANS = {"q": ones(6, 2, 8), "k": ones(6, 2, 8), "v": ones(6, 2, 8), "cu_seqlens": tensor([0, 2, 6]), "max_seqlen": 4}
ROTATION = {"q": QKV["q"], "k": ones(2, 5, 2, 8), "cos": ones(5, 4), "sin": ones(5, 4), "interleaved": True}


def ring():
    return RingKV(4, 2, 2, 8, streams=3, sink=1)


def ring_attention(ring=ring, **arguments):
    return ops.ring_attention(ring=ring() if callable(ring) else ring, **arguments)


def append(**arguments):
    ring().append(**arguments)


def reset(**arguments):
    ring().reset(**arguments)


def read(**arguments):
    ring().read(**arguments)


def state(**arguments):
    ring().state(**arguments)


# For each function: a good call, then changes to it, each with what the message must hold.
STREAM_IDS = [
    ({"stream_ids": tensor([0, 3])}, ValueError, "stream_ids.*to 2, got 3"),
    ({"stream_ids": tensor([-2, 0])}, ValueError, "stream_ids.*got -2"),
    ({"stream_ids": tensor([1, 1])}, ValueError, r"stream_ids.*once.*\[1, 1\]"),
    ({"stream_ids": tensor([0.0, 1])}, TypeError, "stream_ids.*int64.*float32"),
    ({"stream_ids": tensor([[0, 1]])}, ValueError, r"stream_ids.*got \[1, 2\]"),
]
BAD_CALLS = [
    (ops.rope, ROTATION | {"norm": "head", "eps": 1}, [
        ({"q": [1.0]}, TypeError, "q must be a tensor, got list"),
        ({"q": None}, TypeError, "q must be a tensor, got None"),
        ({"q": ones(5, 8)}, ValueError, r"q.*\[B,S,H,D\].*got \[5, 8\]"),
        ({"q": ones(2, 5, 4, 8, **LONG)}, TypeError, "q.*float32.*got torch.int64"),
        ({"k": ones(2, 5, 2, 8, **HALF)}, TypeError, "k.*float32.*got torch.float16"),
        ({"k": ones(2, 4, 2, 8)}, ValueError, r"k.*\[2, 5, 2, 8\].*got \[2, 4, 2, 8\]"),
        ({"cos": ones(3, 4), "sin": ones(3, 4)}, ValueError, r"cos.*\[5, 4\].*got \[3, 4\]"),
        ({"cos": ones(1, 4), "sin": ones(1, 4)}, ValueError, r"cos.*\[5, 4\].*got \[1, 4\]"),
        ({"cos": ones(9, 4), "sin": ones(9, 4)}, ValueError, r"cos.*\[5, 4\].*got \[9, 4\]"),
        ({"cos": ones(3, 5, 4), "sin": ones(3, 5, 4)}, ValueError, r"cos.*got \[3, 5, 4\]"),
        ({"cos": ones(5, 8), "sin": ones(5, 8)}, ValueError, "cos.*at most 4.*got 8"),
        ({"sin": ones(5, 3)}, ValueError, r"sin.*\[5, 4\].*got \[5, 3\]"),
        ({"sin": ones(5, 4, device="meta")}, ValueError, "sin.*cpu.*got meta"),
        ({"interleaved": 1}, TypeError, "interleaved.*bool.*int"),
        ({"norm": "layer"}, ValueError, "norm.*'head'.*got 'layer'"),
        ({"norm": ["head"]}, ValueError, "norm.*'head'.*got"),
        ({"eps": True}, TypeError, "eps.*number.*bool"),
        ({"eps": -1}, ValueError, "eps.*at least 0.*-1"),
        ({"eps": float("nan")}, ValueError, "eps.*nan"),
        ({"q_weight": ones(32)}, ValueError, r"q_weight.*\[8\].*got \[32\]"),
        ({"k_weight": ones(32), "norm": "token"}, ValueError, r"k_weight.*\[16\].*got \[32\]"),
        ({"q_weight": ones(8), "norm": None}, ValueError, "q_weight.*norm=None"),
        ({"k": None, "k_weight": ones(8)}, ValueError, "k_weight.*None"),
        ({"q_mean_square": ones(2, 5)}, ValueError, "q_mean_square.*'token'.*'head'"),
        ({"q_mean_square": ones(2, 5), "norm": "token"}, ValueError, "k_mean_square.*together"),
        ({"k": None, "q_mean_square": ones(5), "norm": "token"}, ValueError, r"q_mean_square.*\[2, 5\].*got \[5\]"),
    ]),
    (ops.adaln, {"x": ones(2, 6, 8), "scale": ones(2, 8)}, [
        ({"x": ones(8)}, ValueError, r"x.*\[T,C\].*got \[8\]"),
        ({"x": ones(2, 6, 8).numpy()}, TypeError, "x must be a tensor, got ndarray"),
        ({"scale": 1.0}, TypeError, "scale must be a tensor, got float"),
        ({"scale": ones(6, 8)}, ValueError, r"scale.*B = 1 or 2.*got \[6, 8\]"),
        ({"scale": ones(2, 4, 8)}, ValueError, r"scale.*dividing 6.*got \[2, 4, 8\]"),
        ({"scale": ones(2, 0, 8)}, ValueError, r"scale.*dividing 6.*got \[2, 0, 8\]"),
        ({"shift": ones(2, 3, 2, 8)}, ValueError, r"shift.*\[B,G,1,C\].*got \[2, 3, 2, 8\]"),
        ({"shift": ones(2, 1)}, ValueError, r"shift.*C = 8.*got \[2, 1\]"),
        ({"x": ones(6, 8), "scale": ones(1, 6, 8)}, ValueError, r"scale.*\[G,C\].*got \[1, 6, 8\]"),
        ({"weight": ones(1, 8)}, ValueError, r"weight.*\[8\].*got \[1, 8\]"),
        ({"bias": ones(8, device="meta")}, ValueError, "bias.*cpu.*got meta"),
        ({"norm": None}, ValueError, "norm.*'rms'.*got None"),
    ]),
    (ops.adaln, {"x": ones(2, 3, 8), "scale": ones(4, 8), "index": tensor([0, 3, 1])}, [
        ({"index": tensor([0, 4, 1])}, ValueError, "index.*0 to 3, got 4"),
        ({"index": tensor([0, -1, 1])}, ValueError, "index.*0 to 3, got -1"),
        ({"index": torch.nn.Parameter(tensor([0, 4, 1]), False)}, ValueError, "index.*0 to 3, got 4"),
        ({"index": tensor([0, 1])}, ValueError, r"index.*\[3\].*got \[2\]"),
        ({"index": ones(3, dtype=torch.bool)}, TypeError, "index.*int64.*bool"),
        ({"scale": ones(8)}, ValueError, r"scale.*\[R,C\].*got \[8\]"),
        ({"scale": ones(0, 8)}, ValueError, r"scale.*a row.*\[0, 8\]"),
        ({"shift": ones(3, 8)}, ValueError, r"shift.*\[4, 8\].*got \[3, 8\]"),
    ]),
    *((function, {"x": ones(2, 6, 8, **HALF), "branch": ones(2, 6, 8, **HALF)}, [
        ({"branch": None}, TypeError, "branch must be a tensor, got None"),
        ({"branch": ones(1, 6, 8, **HALF)}, ValueError, r"branch.*\[2, 6, 8\].*got \[1, 6, 8\]"),
        ({"branch": ones(2, 6, 8)}, TypeError, "branch.*float16.*got torch.float32"),
        ({"gate": ones(3, 8)}, ValueError, r"gate.*got \[3, 8\]"),
    ]) for function in (ops.gated_residual, ops.residual_adaln)),
    (ops.attention, QKV | {"causal_block": 1}, [
        ({"q": ones(5, 4, 8)}, ValueError, r"q.*\[B,S,H,D\].*got \[5, 4, 8\]"),
        ({"q": ones(2, 5, 3, 8)}, ValueError, "k.*divides q's 3, got 2"),
        ({"k": ones(1, 6, 2, 8)}, ValueError, r"k.*\[2, 6, 2, 8\].*got \[1, 6, 2, 8\]"),
        ({"v": ones(2, 7, 2, 8)}, ValueError, r"v.*\[2, 6, 2, 8\].*got \[2, 7, 2, 8\]"),
        ({"v": ones(2, 6, 2, 8, **HALF)}, TypeError, "v.*float32.*got torch.float16"),
        (dict.fromkeys("qkv", ones(1, 1, 1, 12)), ValueError, "head size.*multiple of 8.*got 12"),
        (dict.fromkeys("qkv", ones(1, 1, 1, 264)), ValueError, "head size.*256, got 264"),
        ({"causal_block": 0}, ValueError, "causal_block.*at least 1, got 0"),
        ({"causal_block": True}, TypeError, "causal_block.*int, got bool"),
        ({"causal_block": 1.0}, TypeError, "causal_block.*int, got float"),
        ({"scale": tensor(1.0)}, TypeError, "scale.*number, got Tensor"),
        ({"scale": float("inf")}, ValueError, "scale.*finite.*inf"),
    ]),
    (ops.varlen_attention, SPANS, [
        ({"cu_seqlens": tensor([1, 2, 6])}, ValueError, r"cu_seqlens.*from 0.*got 1 at entry 0"),
        ({"cu_seqlens": tensor([0, 4, 2])}, ValueError, r"cu_seqlens.*rise.*got 2 at entry 2, after 4"),
        ({"cu_seqlens": tensor([0, 4, 7])}, ValueError, r"cu_seqlens.*6 tokens.*got 7 at entry 2"),
        ({"cu_seqlens": tensor([0, 1, 6])}, ValueError, "max_seqlen.*5, got 4"),
        ({"cu_seqlens": [0, 2, 6]}, TypeError, "cu_seqlens must be a tensor, got list"),
        ({"cu_seqlens": ones(0, **LONG)}, ValueError, "cu_seqlens.*empty"),
        ({"k": ones(5, 2, 8), "v": ones(5, 2, 8)}, ValueError, "cu_seqlens.*k's 5 tokens"),
        ({"cu_seqlens_k": tensor([0, 6])}, ValueError, r"cu_seqlens_k.*\[3\].*got \[2\]"),
        ({"cu_seqlens_k": tensor([0, 2, 9])}, ValueError, r"cu_seqlens_k.*got 9 at entry 2"),
        ({"cu_seqlens_k": tensor([0, 1, 6]), "max_seqlen_k": 4}, ValueError, "max_seqlen_k.*5, got 4"),
        ({"max_seqlen_k": 3}, ValueError, "max_seqlen_k.*4, got 3"),
        ({"max_seqlen": 4.0}, TypeError, "max_seqlen.*int, got float"),
    ]),
    (ring_attention, QKV | {"stream_ids": tensor([2, -1])}, [
        ({"ring": None}, TypeError, "ring must be a RingKV, got None"),
        ({"extra": 1}, ValueError, "k.*whole frames of 2.*extra=1, got 6"),
        ({"extra": 8}, ValueError, "k.*whole frames of 2.*extra=8, got 6"),
        ({"extra": -2}, ValueError, "extra.*at least 0, got -2"),
        (dict.fromkeys("kv", ones(2, 6, 1, 8)), ValueError, r"k.*kv_heads.*got \[2, 6, 1, 8\]"),
        (dict.fromkeys("qkv", ones(2, 6, 2, 8, **HALF)), TypeError, "k.*float32, got torch.float16"),
        (dict.fromkeys("qkv", ones(2, 6, 2, 8, device="meta")), ValueError, "k.*cpu.*ring.*got meta"),
        (dict.fromkeys("qkv", ones(4, 6, 2, 8)) | {"stream_ids": None}, ValueError, "k.*3 streams, got 4"),
        *STREAM_IDS,
    ]),
    (append, {"k": QKV["k"], "v": QKV["v"], "stream_ids": tensor([2, -1])}, [
        (dict.fromkeys("kv", ones(2, 5, 2, 8)), ValueError, "k.*whole frames of 2.*got 5"),
        ({"v": None}, TypeError, "v must be a tensor, got None"),
        ({"v": ones(2, 4, 2, 8)}, ValueError, r"v.*\[2, 6, 2, 8\].*got \[2, 4, 2, 8\]"),
        ({"stream_ids": tensor([0])}, ValueError, r"stream_ids.*\[2\].*got \[1\]"),
        *STREAM_IDS,
    ]),
    (reset, {"stream_ids": [-1, -1, 2]}, [
        ({"stream_ids": 1}, TypeError, "stream_ids.*got int"),
        ({"stream_ids": ["a"]}, TypeError, "stream_ids.*got"),
        *STREAM_IDS,
    ]),
    (state, {}, [({"stream_ids": [-1]}, ValueError, "stream_ids.*0 to 2, got -1"), *STREAM_IDS]),
    (read, {"stream": 2}, [
        ({"stream": 3}, ValueError, "stream.*at most 2, got 3"),
        ({"stream": -1}, ValueError, "stream.*at least 0, got -1"),
    ]),
    (RingKV, {"window": 4, "frame_tokens": 2, "kv_heads": 1, "head_dim": 8}, [
        *(({key: 0}, ValueError, f"{key}.*at least 1, got 0") for key in ("window", "streams", "dilation")),
        ({"sink": 4}, ValueError, "sink.*at most 3, got 4"),
        ({"head_dim": 20}, ValueError, "head_dim.*multiple of 8.*got 20"),
        ({"dtype": torch.int8}, ValueError, "dtype.*float32.*got torch.int8"),
        ({"window": 2**30}, ValueError, "window and frame_tokens.*got 2147483648"),
    ]),
    (ops.pixel_shuffle_downsample, {"x": ones(4, 8), "grids": [(2, 2)], "rows": tensor([3, 1, 0, 2])}, [
        ({"x": ones(9, 8), "grids": [(3, 3)], "rows": None}, ValueError, "factor 2.*3x3"),
        ({"x": ones(1, 8), "grids": [(1, 1)], "rows": None}, ValueError, "factor 2.*1x1"),
        ({"grids": [(1, 4)]}, ValueError, "factor 2.*1x4"),
        ({"grids": ops.PackedGrids([(4, 1)])}, ValueError, "factor 2.*4x1"),
        ({"grids": [(4, 2)]}, ValueError, "x.*8 tokens.*got 4"),
        ({"grids": (2, 2)}, TypeError, r"grids.*pairs, got \(2, 2\)"),
        ({"grids": [(2.0, 2)]}, TypeError, r"grids.*integer.*2\.0"),
        ({"grids": [(-2, -2)]}, ValueError, r"grids.*negative.*\(-2, -2\)"),
        ({"grids": ones(1, 2, device="meta")}, TypeError, "grids.*host.*meta"),
        ({"x": ones(4, 1, 8)}, ValueError, r"x.*\[T,C\].*got \[4, 1, 8\]"),
        ({"factor": 0.5}, TypeError, "factor.*int, got float"),
        ({"factor": 0}, ValueError, "factor.*at least 1, got 0"),
        ({"order": "row"}, ValueError, "order.*'cell', got 'row'"),
        ({"rows": tensor([4, 1, 0, 2])}, ValueError, "rows.*0 to 3, got 4"),
        ({"rows": tensor([1, 1, 0, 2])}, ValueError, "rows.*permutation, got 1"),
        ({"rows": tensor([1, 0])}, ValueError, r"rows.*\[4\].*got \[2\]"),
    ]),
    (ops.pixel_unshuffle, {"x": ones(1, 3, 4, 4), "factor": 2}, [
        ({"x": ones(1, 3, 4, 3)}, ValueError, "factor 2.*4x3"),
        ({"x": ones(3, 1, 1)}, ValueError, "factor 2.*1x1"),
        ({"x": ones(4, 4)}, ValueError, r"x.*C,H,W.*got \[4, 4\]"),
        ({"factor": 2.0}, TypeError, "factor.*int, got float"),
    ]),
    (ops.pixel_shuffle, {"x": ones(1, 4, 2, 2), "factor": 2}, [
        ({"x": ones(1, 6, 2, 2)}, ValueError, "x.*multiple of 4 channels.*got 6"),
        ({"x": None}, TypeError, "x must be a tensor, got None"),
    ]),
    (ops.rope_table, {"positions": ones(3, 2), "freqs": [FREQ, FREQ]}, [
        ({"positions": ones(3)}, ValueError, r"positions.*2\].*got \[3\]"),
        ({"freqs": FREQ}, TypeError, "freqs.*list.*got Tensor"),
        ({"freqs": []}, ValueError, "freqs.*none"),
        ({"freqs": [FREQ, FREQ.float()]}, TypeError, r"freqs\[1\].*float64, got torch.float32"),
    ]),
    (ops.rope_table_2d, {"grids": [(2, 2)], "head_dim": 8}, [
        ({"head_dim": 6}, ValueError, "head_dim.*multiple of 4, got 6"),
        ({"theta": 0}, ValueError, "theta.*positive, got 0"),
        ({"axes": "hw"}, ValueError, "axes.*'xy', got 'hw'"),
    ]),
]  # fmt: skip


@pytest.mark.parametrize("name", ["torch", "triton"])
@pytest.mark.parametrize(("function", "good", "changes"), BAD_CALLS, ids=[row[0].__name__ for row in BAD_CALLS])
def test_bad_arguments(function, good, changes, name):
    for after_a_good_call in (False, True):  # which leaves a plan that the bad one must not be given
        with route(name) as launched:
            if after_a_good_call:
                function(**good)
                launched.clear()
            for change, error, message in changes:
                with pytest.raises(error, match=message):
                    function(**good | change)
            assert not launched


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_values_are_checked_when_a_gradient_is_wanted(name):
    with route(name), pytest.raises(ValueError, match=r"index.*got 4"):
        ops.adaln(ones(2, 8, requires_grad=True), ones(4, 8), index=tensor([0, 4]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"extra": ones(1)}, ValueError, "state must hold keys.*extra"),
        ({"geometry": tensor([4, 2, 0, 1])}, ValueError, r"\[4, 2, 1, 1\], got \[4, 2, 0, 1\]"),
        ({"values": ones(3, 4, 2, 2, 8, **HALF)}, TypeError, "values.*float32, got torch.float16"),
        ({"values": ones(2, 4, 2, 2, 8)}, ValueError, r"values.*\[3, 4, 2, 2, 8\].*got \[2, 4, 2, 2, 8\]"),
        ({"clock": tensor([1, -1, 1])}, ValueError, "clock.*got -1"),
        ({"clock": tensor([1])}, ValueError, r"clock.*\[3\].*got \[1\]"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, error, message):
    full = ring()
    full.append(*torch.randn(2, 3, 6, 2, 8))
    before = list(full.state().values())
    with pytest.raises(error, match=message):
        full.load_state(ring().state() | change)
    assert_same(list(full.state().values()), before)
