from functools import partial
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st

from kinetrope import ops
from kinetrope.runtime.context import targeting
from tests import formulas
from tests.ops.support import Maker, assert_accurate, assert_same, dtypes, examples, route, targets

factors = st.sampled_from([2, 1, 3, 4])


def check(op, formula, x):
    for backward in (False, True):
        assert_accurate(op, formula, [x], backward=backward, exact=True)


@examples(40)
@given(
    data=st.data(),
    dtype=dtypes,
    cells=st.lists(st.tuples(*[st.sampled_from([2, 1, 3, 0])] * 2), min_size=1, max_size=6),
    channels=st.sampled_from([8, 1, 3, 72, 192]),
    factor=factors,
    order=st.sampled_from(["channel", "cell"]),
    rows_dtype=st.sampled_from([None, torch.int64, torch.int32]),
    prepared=st.booleans(),
    target=targets,
)
def test_downsample_of_any_grids(data, dtype, cells, channels, factor, order, rows_dtype, prepared, target, backend):
    make, grids = Maker.drawing(data, dtype), [(h * factor, w * factor) for h, w in cells]
    tokens = sum(h * w for h, w in grids)
    options = {"factor": factor, "order": order, "rows": rows_dtype and make.permutation(tokens, rows_dtype)}
    op = partial(ops.pixel_shuffle_downsample, grids=ops.PackedGrids(grids) if prepared else grids, **options)
    with targeting(target):
        check(op, partial(formulas.pixel_shuffle_downsample, grids=grids, **options), make(tokens, channels))


@examples(35)
@given(
    data=st.data(),
    dtype=dtypes,
    leading=st.sampled_from([(2,), (1,), (), (2, 1)]),
    channels=st.sampled_from([3, 1, 2, 8]),
    height=st.sampled_from([2, 1, 5]),
    width=st.sampled_from([3, 1, 8, 66]),
    factor=factors,
    down=st.booleans(),
    channels_last=st.booleans(),
    target=targets,
)
def test_images_of_any_shape(
    data, dtype, leading, channels, height, width, factor, down, channels_last, target, backend
):
    make = Maker.drawing(data, dtype)
    c, h, w = (channels, height * factor, width * factor) if down else (channels * factor**2, height, width)
    x = make(*leading, h, w, c).movedim(-1, -3) if channels_last else make(*leading, c, h, w)
    op, formula = (ops.pixel_unshuffle, F.pixel_unshuffle) if down else (ops.pixel_shuffle, F.pixel_shuffle)
    with targeting(target):
        check(lambda x: op(x, factor), lambda x: formula(x, factor), x)


@pytest.mark.parametrize(("order", "expected"), [("channel", [0, 2, 4, 6, 1, 3, 5, 7]), ("cell", list(range(8)))])
def test_the_two_orders_by_hand(order, expected, backend):
    assert ops.pixel_shuffle_downsample(torch.arange(8.0).view(4, 2), [(2, 2)], order=order).tolist() == [expected]


def test_rows_undo_a_window_order(backend):
    x, grids, window_index = torch.randn(24, 8), [(4, 4), (4, 2)], torch.randperm(24)
    undone = ops.pixel_shuffle_downsample(x[window_index], grids, rows=window_index.argsort())
    assert_same(undone, ops.pixel_shuffle_downsample(x, grids))


def test_other_grids_of_the_same_area_are_not_mistaken_for_the_last(backend):
    x = torch.randn(24, 8)
    for grids in ([(4, 6)], [(6, 4)], [(2, 4), (8, 2)], [(4, 4), (4, 2)], [(4, 2), (4, 4)]):
        assert_same(ops.pixel_shuffle_downsample(x, grids), formulas.pixel_shuffle_downsample(x, grids))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("shape", [(2, 3, 4, 6), (1, 1, 4, 6), (2, 8, 2, 2), (1, 3, 2, 6)], ids=str)
def test_the_memory_format_is_torchs(shape, memory_format, backend):
    x = torch.empty(shape, memory_format=memory_format).normal_()
    coarse = F.pixel_unshuffle(x, 2)
    for found, expected in (
        (ops.pixel_unshuffle(x, 2), coarse),
        (ops.pixel_shuffle(coarse, 2), F.pixel_shuffle(coarse, 2)),
    ):
        assert_same(found, expected)
        assert found.is_contiguous(memory_format=memory_format) == expected.is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.uint8, torch.int64], ids=str)
def test_every_bit_pattern_is_moved_as_it_is(dtype, backend):
    """NaN payloads, infinities and subnormals included."""
    x = torch.randint(256, (4, 3, 16, 32 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    for image in (x, x.contiguous(memory_format=torch.channels_last)):
        assert_same(ops.pixel_unshuffle(image, 2).view(bits), F.pixel_unshuffle(image.view(bits), 2))
    tokens, grids = x.flatten(0, 2), [(12, 16)]
    expected = formulas.pixel_shuffle_downsample(tokens.view(bits), grids)
    assert_same(ops.pixel_shuffle_downsample(tokens, grids).view(bits), expected)


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_any_axis_may_be_empty(name):
    with route(name):
        for n, c, h, w in [(0, 1, 1, 1), (1, 0, 1, 1), (1, 1, 0, 1), (1, 1, 1, 0)]:
            for memory_format in (torch.contiguous_format, torch.channels_last):
                fine = torch.empty(n, c, 2 * h, 2 * w, memory_format=memory_format)
                coarse = torch.empty(n, 4 * c, h, w, memory_format=memory_format)
                assert_same([ops.pixel_unshuffle(fine, 2), ops.pixel_shuffle(coarse, 2)], [coarse, fine])
        assert ops.pixel_shuffle_downsample(torch.empty(0, 3), []).shape == (0, 12)
        assert ops.pixel_shuffle_downsample(torch.empty(4, 0), [(2, 2)]).shape == (1, 0)


@pytest.mark.parametrize("order", list(permutations(range(5)))[::7], ids=str)
def test_five_axes_in_any_order(order, backend):
    x = torch.randn([(2, 3, 4, 4, 6)[axis] for axis in order]).permute(*map(order.index, range(5)))
    for name in ("pixel_shuffle", "pixel_unshuffle"):
        assert getattr(ops, name)(x, 2).equal(getattr(torch, name)(x.contiguous(), 2))
