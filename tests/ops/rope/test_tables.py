import math

import pytest
import torch

from kinetrope import ops
from tests.ops.support import assert_same, judge

FREQS = [torch.tensor([1.0, 0.1], dtype=torch.float64), torch.tensor([0.3, 0.02, 0.001], dtype=torch.float64)]


def assert_table_of(table, angles):
    for found, function in zip(table, (math.cos, math.sin), strict=True):
        oracle = torch.tensor([[function(angle) for angle in row] for row in angles], dtype=torch.float64)
        assert judge(found, oracle.float(), oracle).passed


@pytest.mark.parametrize(
    "positions",
    [
        torch.tensor([[0, 1], [2, -3]]),
        torch.tensor([[1023, 1024], [1025, 2**24 + 1], [2**40 + 1, 7]]),
        torch.tensor([[255, 3]], dtype=torch.uint8),
        torch.tensor([[0.5, -1.25], [65536.5, 3]]),
        torch.tensor([[0.5, 200]], dtype=torch.bfloat16),
    ],
    ids=["small", "no last frame", "uint8", "real", "bfloat16"],
)
def test_angles_are_joined_in_axis_order(positions):
    angles = [[p * f for p, freq in zip(row, FREQS, strict=True) for f in freq.tolist()] for row in positions.tolist()]
    assert_table_of(ops.rope_table(positions, FREQS), angles)


def test_autocast_does_not_merge_neighbouring_positions():
    positions = torch.tensor([[65536], [65537]])
    with torch.autocast("cpu", torch.bfloat16):
        table = ops.rope_table(positions, FREQS[:1])
        grid_table = ops.rope_table_2d([(1, 2)], 4, start=65536)
    assert_table_of(table, [[p, p * 0.1] for p in (65536, 65537)])
    assert_table_of(grid_table, [[65536, 65536], [65536, 65537]])


@pytest.mark.parametrize("leading", [(), (0,), (2, 3), (2, 0)])
def test_leading_axes_are_kept(leading):
    cos, sin = ops.rope_table(torch.ones(*leading, 2), FREQS)
    assert cos.shape == sin.shape == (*leading, 5)


@pytest.mark.parametrize("options", [{}, {"start": 1, "axes": "xy"}, {"theta": 100, "start": -2}])
def test_images_are_in_raster_order(options):
    grids = [(2, 3), (2, 3), (0, 4), (3, 1), (2, 3)]
    start, theta = options.get("start", 0), options.get("theta", 10000.0)
    places = [(y, x) if "axes" not in options else (x, y) for h, w in grids for y in range(h) for x in range(w)]
    angles = [[(p + start) * theta ** (-4 * k / 12) for p in place for k in range(3)] for place in places]
    assert_table_of(ops.rope_table_2d(grids, 12, **options), angles)


@pytest.mark.parametrize("form", [torch.tensor, ops.PackedGrids, tuple, lambda grids: torch.tensor(grids).numpy()])
def test_grids_may_come_in_any_form(form):
    grids = [[2, 3], [1, 2]]
    assert_same(ops.rope_table_2d(form(grids), 8), ops.rope_table_2d(grids, 8))


def test_no_images_give_an_empty_table():
    assert ops.rope_table_2d([], 8)[0].shape == (0, 4)


def test_tables_land_on_the_right_device():
    assert ops.rope_table(torch.ones(3, 2, device="meta"), FREQS)[0].is_meta
    assert ops.rope_table_2d([(2, 2)], 8, device="meta")[0].is_meta
    assert ops.rope_table_2d(ops.PackedGrids([(2, 2)], "meta"), 8)[0].is_meta
