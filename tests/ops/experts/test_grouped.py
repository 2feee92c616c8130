"""grouped_linear."""

from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st
from torch.utils.flop_counter import FlopCounterMode

import kinetrope
from kinetrope import ops
from kinetrope.ops.experts import op as _grouped
from kinetrope.runtime.offline.tracer import AccessError, tracing
from tests import formulas
from tests.ops.support import H100, ROUTES, Maker, assert_accurate, dtypes, examples, route, targets, unreadable

routes = pytest.mark.parametrize("name", ROUTES)


def check(x, weight, ends, traced=False):
    op, formula = partial(ops.grouped_linear, ends=ends), partial(formulas.grouped_linear, ends=ends)
    return assert_accurate(op, formula, [x, weight], traced=traced)


@pytest.mark.parametrize("name", [*ROUTES, "cpu-decode"])
@examples(30)
@given(data=st.data(), dtype=dtypes, target=targets, index=st.sampled_from([torch.int32, torch.int64]))
def test_any_groups_widths_and_layouts(name, data, dtype, target, index):
    *counts, spare = data.draw(st.lists(st.sampled_from([0, 0, 1, 15, 16, 17, 64, 70]), min_size=2, max_size=6))
    inputs, outputs = (data.draw(st.sampled_from([1, 7, 32, 64, 136])) for _ in range(2))
    make = Maker.drawing(data, dtype)
    x, weight = make(sum(counts) + spare, inputs), make(len(counts), outputs, inputs)
    with route(name, target):
        check(x, weight, make.integers(list(accumulate(counts)), index), traced=name == "triton")


@routes
def test_it_is_torchs_grouped_mm(name):
    x, weight, ends = torch.randn(9, 8), torch.randn(3, 4, 8), torch.tensor([2, 2, 7], dtype=torch.int32)
    with route(name):
        y = ops.grouped_linear(x, weight, ends)
    torch.testing.assert_close(y[:7], F.grouped_mm(x, weight.mT, offs=ends)[:7])
    assert not y[7:].any()


def test_only_the_matrices_with_rows_are_read_and_each_once():
    x, weight = torch.randn(5, 256).bfloat16(), torch.randn(8, 128, 256).bfloat16()
    with route("triton", H100):
        traffic = check(x, weight, torch.tensor([0, 3, 3, 3, 4, 4, 5, 5]), traced=True)
    (read,) = (each for each in traffic if each.argument == "weight")
    assert read.read == read.distinct_read == 3 * weight[0].nbytes


def test_more_groups_than_one_load_holds(launches, monkeypatch):
    monkeypatch.setattr("kinetrope.kernels.experts.grouped._MOST_SEARCHED", 2)
    check(torch.randn(9, 8), torch.randn(5, 4, 8), torch.tensor([1, 1, 4, 6, 8]), traced=True)


@pytest.mark.parametrize("rows", [0, 1, 2048])
def test_the_twin_that_cannot_read_does_about_twice_the_work(rows):
    x, weight = torch.randn(rows, 8), torch.randn(64, 4, 8)
    with route("unreadable"), FlopCounterMode(display=False) as counter:
        ops.grouped_linear(x, weight, torch.full((64,), rows))
    assert 0 < counter.get_total_flops() <= 2 * (rows + 2 * 64) * 2 * weight[0].numel()


@routes
@pytest.mark.parametrize("ends", [[2, 2, 5], [0, 2, 2], [0, 0, 0]])
def test_what_is_unused_reaches_no_gradient(name, ends):
    counts = torch.tensor([0, *ends]).diff()
    x, weight = torch.ones(6, 8), torch.ones(3, 4, 8)
    x[ends[-1] :], weight[counts == 0] = torch.nan, torch.nan
    with route(name), unreadable() if name == "triton" else nullcontext():
        ops.grouped_linear(x.requires_grad_(), weight.requires_grad_(), torch.tensor(ends)).sum().backward()
    assert x.grad.equal(4.0 * (torch.arange(6) < ends[-1])[:, None].expand(6, 8))
    assert weight.grad.equal(counts.float()[:, None, None].expand(3, 4, 8))


@pytest.mark.parametrize("name", ["unreadable", "triton"])
@pytest.mark.parametrize("ends", [[-5, 2, 9], [40, 2, 3], [2**40, -(2**40), 1], [9, 0, 0], [0, 0, 2**31]])
def test_unchecked_ends_stay_in_bounds(name, ends):
    with route(name, H100), unreadable(), tracing():
        try:
            assert ops.grouped_linear(torch.ones(20, 8), torch.ones(3, 4, 8), torch.tensor(ends)).shape == (20, 4)
        except AccessError as error:
            assert "another program" in str(error)  # groups that overlap may race, within the output


@pytest.mark.parametrize(
    ("weight", "ends", "message"),
    [
        (torch.ones(2, 4, 7), [1, 2], r"weight must have shape \[2, 4, 8\]"),
        (torch.ones(4, 8), [1], r"weight must have shape \[G,N,K\]"),
        (torch.ones(0, 4, 8), [1], "weight must have no empty axis"),
        (torch.ones(2, 4, 8).half(), [1, 2], "weight must have dtype torch.float32"),
        (torch.ones(2, 4, 8), [0, 1, 2], r"ends must have shape \[2\]"),
        (torch.ones(2, 4, 8), [1.0, 2.0], "ends must have dtype"),
        (torch.ones(2, 4, 8), [2, 1], "ends must rise.* got 1 at entry 1, after 2"),
        (torch.ones(2, 4, 8), [-1, 1], "ends must rise"),
        (torch.ones(2, 4, 8), [2, 4], "at most x's 3 rows"),
    ],
)
@pytest.mark.parametrize("name", ["torch", "triton"])
def test_bad_arguments(name, weight, ends, message):
    with route(name) as launched, pytest.raises((ValueError, TypeError), match=message):
        ops.grouped_linear(torch.ones(3, 8), weight, torch.tensor(ends))
    assert not launched


@pytest.mark.parametrize(
    ("capability", "dtype", "shape", "serves"),
    [
        (9, torch.bfloat16, (4, 16, 8), True),
        (10, torch.bfloat16, (4, 16, 8), True),
        (9, torch.bfloat16, (4, 16, 12), False),
        (9, torch.bfloat16, (1024, 16, 8), False),
        (9, torch.float16, (4, 16, 8), False),
        (9, torch.float32, (4, 16, 8), False),
        (8, torch.bfloat16, (4, 16, 8), False),
        (12, torch.bfloat16, (4, 16, 8), False),
    ],
)
def test_torchs_product_serves_only_where_it_has_a_kernel(monkeypatch, capability, dtype, shape, serves):
    monkeypatch.setattr(_grouped, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    assert _grouped._grouped_mm_serves(SimpleNamespace(is_cuda=True, device=None, dtype=dtype, shape=shape)) is serves


def test_torchs_product_takes_one_end_with_any_stride():
    x, weight, ends = torch.randn(15, 32), torch.randn(1, 32, 32), torch.tensor([15, 0], dtype=torch.int32)[::2]
    with kinetrope.backend("grouped-mm"):
        torch.testing.assert_close(ops.grouped_linear(x, weight, ends), x @ weight[0].T)
