"""Inputs as one sequence of patches. The patches' order, spans and positions depend on the sizes alone."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope.models.navit.config import NaViTConfig
from kinetrope.ops import PackedGrids, rope_table_2d

Grids = tuple[tuple[int, int, int], ...]  # each input's segments, and their height and width in patches


class Spans(NamedTuple):
    cu_seqlens: Tensor
    max_seqlen: int


@dataclass(frozen=True, eq=False)
class Packing:
    """How N patches are packed. In window order both kinds of layer attend within consecutive spans."""

    config: NaViTConfig
    grids: Grids
    packed: PackedGrids
    order: Tensor  # [N], the raster row that each row of the window order holds
    rows: Tensor  # [N], its inverse
    segments: Spans
    windows: Spans
    # The rest is in window order.
    cos: Tensor
    sin: Tensor
    taps: Tensor  # [N,4], rows of the position table
    tap_weights: Tensor  # [N,4]


@lru_cache(maxsize=16)
@torch.inference_mode(False)  # or one first made for inference could not serve training
def make_packing(config: NaViTConfig, grids: Grids, device: torch.device) -> Packing:
    """Every length is worked out on the host, so nothing waits for the device."""
    sizes = [(height, width) for count, height, width in grids for _ in range(count)]
    packed = PackedGrids(sizes, device)
    high, wide = config.pos_emb_height, config.pos_emb_width
    window_count = sum(-(-height // high) * -(-width // wide) for height, width in sizes)

    heights, widths = torch.tensor(sizes, dtype=torch.int64, device="cpu").view(-1, 2).to(device, non_blocking=True).T
    across, down = (widths + wide - 1) // wide, (heights + high - 1) // high
    starts, first_windows = F.pad(torch.stack([heights * widths, down * across]).cumsum(1), (1, 0))
    segment = torch.repeat_interleave(heights * widths, output_size=packed.tokens)
    height, width = heights[segment], widths[segment]
    n = torch.arange(packed.tokens, device=device) - starts[segment]

    # A stable sort leaves each window's patches in raster order.
    window = first_windows[segment] + n // width // high * across[segment] + n % width // wide
    window, order = window.sort(stable=True)
    window_starts = torch.searchsorted(window, torch.arange(window_count + 1, device=device), out_int32=True)
    segments = Spans(starts.int(), max((h * w for h, w in sizes), default=0))
    windows = Spans(window_starts, max((min(h, high) * min(w, wide) for h, w in sizes), default=0))

    cos, sin = rope_table_2d(packed, config.head_dim, theta=config.rope_theta, start=1, axes="xy")

    # Exchanging the sides is no transpose, since the lines get the wrong length. But training saw it so.
    lines, line = (width, height) if config.position_order == "reference" else (height, width)
    y, y_weights = _neighbours(n // line, lines, high)
    x, x_weights = _neighbours(n % line, line, wide)
    taps = (y[:, :, None] * wide + x[:, None]).flatten(1)
    tap_weights = (y_weights[:, :, None] * x_weights[:, None]).flatten(1)

    tables = (table[order] for table in (cos, sin, taps, tap_weights))
    return Packing(config, grids, packed, order, order.argsort(), segments, windows, *tables)


def cut_patches(config: NaViTConfig, vision: Tensor) -> Tensor:
    """A row for each patch, by frame, channel, row and column. An image fills all of a segment's frames."""
    frames, side = config.patch_temporal, config.patch_size
    segments = vision.expand(1, frames, -1, -1, -1) if vision.dim() == 3 else vision.unflatten(0, (-1, frames))
    cells = segments.unflatten(4, (-1, side)).unflatten(3, (-1, side))
    return cells.permute(0, 3, 5, 1, 2, 4, 6).reshape(-1, frames * 3 * side * side)


def _neighbours(index: Tensor, count: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """The two cells, of `cells`, around the centre of point `index` of `count`, and their linear weights.

    A cell beyond the edge counts as zero, so the border fades.
    """
    centre = ((index.float() + 0.5) * cells / count - 0.5)[:, None]
    cell = centre.floor().long() + torch.arange(2, device=index.device)
    inside = cell.clamp(0, cells - 1)
    return inside, (1 - (centre - cell).abs()) * (cell == inside)
