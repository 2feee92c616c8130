"""Other libraries' kernels with axes of size 0 and 1, whose strides mean nothing and often mislead them."""

import inspect
from functools import partial
from itertools import combinations, product

import pytest
import torch

import kinetrope
from kinetrope import ops
from kinetrope.runtime.routes import Refusal
from tests.ops.support import Maker

INT8, FP8 = torch.int8, torch.float8_e4m3fn


def quantized(make, storage, *shape):
    values = (3 * make(*shape)).round().to(storage)
    return ops.Quantized(values, make(*shape[:-1], 1).float().abs())


def linear(storage):
    def build(make, rows=32, inputs=16, outputs=16):
        x, weight = quantized(make, storage, rows, inputs), quantized(make, storage, outputs, inputs)
        return lambda: ops.quantized_linear(x, weight, dtype=make.dtype)

    return build


def linear_gelu(make, rows=3, inputs=8, outputs=8):
    given = make(rows, inputs), make(outputs, inputs), make(outputs)
    return lambda: ops.linear_gelu(*given)


def grouped(make, rows=5, groups=2, inputs=8, outputs=8):
    given = make(rows, inputs), make(groups, outputs, inputs), make.integers([rows // 2, rows][2 - groups :])
    return lambda: ops.grouped_linear(*given)


def experts(make, rows=5, count=2, experts=3, width=8, hidden=8):
    weights = make(experts, 2 * hidden, width, std=0.3), make(experts, width, hidden, std=0.3)
    x, chosen = make(rows, width), make.index(max(experts, 1), rows, count)
    return lambda: ops.expert_mlp(x, chosen=chosen, gate_up=weights[0], down=weights[1])


def dense(make, batch=2, queries=3, keys=4, group=2, kv_heads=2):
    given = make(batch, queries, group * kv_heads, 8), make(batch, keys, kv_heads, 8), make(batch, keys, kv_heads, 8)
    return partial(ops.attention, *given)


def ring(make, batch=2, queries=3, frames=2, past=3, tokens=2, group=2, kv_heads=2):
    held = ops.RingKV(4, tokens, kv_heads, 8, streams=2, dtype=make.dtype, device=make.device)
    held.append(*make(2, 2, past * tokens, kv_heads, 8))
    given = make(batch, queries, group * kv_heads, 8), *make(2, batch, frames * tokens, kv_heads, 8)
    return partial(ops.ring_attention, *given, held)


def packed(make, spans=2, queries=3, keys=4, group=2, kv_heads=2):
    q, (k, v) = make(spans * queries, group * kv_heads, 8), make(2, spans * keys, kv_heads, 8)
    bounds, k_bounds = (make.integers([each * span for span in range(spans + 1)]) for each in (queries, keys))
    return partial(ops.varlen_attention, q, k, v, bounds, queries, cu_seqlens_k=k_bounds, max_seqlen_k=keys)


def on_gpu(*row, **options):
    return pytest.param("cuda", *row, marks=pytest.mark.gpu, **options)


@pytest.mark.parametrize(
    ("device", "route", "build"),
    [
        ("cpu", "int-mm", linear(INT8)),
        ("cpu", "grouped-mm", grouped),
        ("cpu", "grouped-mm", experts),
        ("cpu", "sdpa", dense),
        ("cpu", "sdpa", ring),
        on_gpu("int-mm", linear(INT8)),
        on_gpu("scaled-mm", linear(FP8)),
        on_gpu("cublas", linear_gelu),
        on_gpu("grouped-mm", grouped),
        on_gpu("grouped-mm", experts),
        on_gpu("sdpa", dense),
        on_gpu("cudnn", partial(dense, queries=130), id="torchs_real_kernel-cudnn"),
        on_gpu("varlen", packed, id="torchs_real_kernel-packed"),
    ],
)
def test_a_route_is_right_or_declines(device, route, build):
    axes, served = list(inspect.signature(build).parameters)[1:], 0
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 2**-6)
    for pair, sizes in product(combinations(axes, 2), product([0, 1, None], repeat=2)):
        changes = {axis: size for axis, size in zip(pair, sizes, strict=True) if size is not None}
        try:
            run = build(Maker(dtype, device=device), **changes)
            with kinetrope.backend("torch"):
                # Without a log-sum-exp to give, the twin would itself call SDPA.
                expected = run(return_lse=True)[0] if isinstance(run, partial) else run()
        except ValueError:  # no route takes it
            continue
        try:
            with kinetrope.backend(route):
                found = run()
        except Refusal:
            continue
        served += 1
        largest = float(expected.abs().max()) if expected.numel() else 0
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * largest, msg=str(changes))
    assert served


def test_one_input_channel_in_int8():
    x, weight = (ops.Quantized(torch.tensor(rows, dtype=INT8), torch.ones(2, 1)) for rows in ([[1], [2]], [[3], [4]]))
    assert ops.quantized_linear(x, weight).tolist() == [[3, 4], [6, 8]]
