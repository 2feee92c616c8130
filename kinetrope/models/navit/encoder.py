"""NaViT's encoder: images and clips of any sizes, packed into one sequence of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from kinetrope._checks import FLOATS, check_shape, check_tensor, check_type
from kinetrope._tensors import is_capturing, widened
from kinetrope.models.building import Device, randomise
from kinetrope.models.checkpoint import Checkpoint, Source
from kinetrope.models.configs import read_config
from kinetrope.models.navit.config import FULL, NaViTConfig, check_all_used, fetch
from kinetrope.models.network import Network
from kinetrope.models.parallel import INPUTS, OUTPUTS, Split, Splits, load_share, rank_placement
from kinetrope.models.residual import Residual
from kinetrope.ops import PackedGrids, adaln, pixel_shuffle_downsample, rope, rope_table_2d, varlen_attention

Grids = tuple[tuple[int, int, int], ...]  # each input's segments, and their height and width in patches
_QKV = Split(0, blocks=3)


class Spans(NamedTuple):
    cu_seqlens: Tensor
    max_seqlen: int


@dataclass(frozen=True, eq=False)
class Packing:
    """How N patches are packed, by the sizes alone. In window order every layer attends within consecutive spans."""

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


class MLP(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.fc1 = nn.Linear(inputs, hidden, bias=bias)
        self.fc2 = nn.Linear(hidden, outputs, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        # In place: this is the largest tensor, and on a CPU fresh memory costs more than the activation.
        return self.fc2(torch.ops.aten.gelu_(self.fc1(x)))


class Attention(nn.Module):
    def __init__(self, config: NaViTConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.qkv_proj = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.proj = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, spans: Spans) -> Tensor:
        q, k, v = self.qkv_proj(x).unflatten(1, (3, -1, self.head_dim)).unbind(1)
        q, k = rope(q, k, cos, sin)
        return self.proj(varlen_attention(q, k, v, spans.cu_seqlens, spans.max_seqlen).flatten(1))


class Layer(nn.Module):
    def __init__(self, config: NaViTConfig, layer: int) -> None:
        super().__init__()
        width, usually_full = config.hidden_size, layer % 4 == 3 or layer == config.num_hidden_layers - 1
        self.full = usually_full if config.layer_types is None else config.layer_types[layer] == FULL
        self.norm1 = nn.LayerNorm(width, config.layer_norm_eps)
        self.attn = Attention(config)
        self.norm2 = nn.LayerNorm(width, config.layer_norm_eps)
        self.mlp = MLP(width, config.intermediate_size, width, bias=True)

    def forward(self, residual: Residual, plan: Packing) -> Residual:
        h, x = residual.through(self.norm1)
        attended = self.attn(x, plan.cos, plan.sin, plan.segments if self.full else plan.windows)
        h, x = Residual(h, attended).through(self.norm2)
        return Residual(h, self.mlp(x))


class NaViT(Network):
    """The vision tower and adapter of Muse Spark and Muse Glimmer, with random weights unless `from_pretrained`.

    `dtype` defaults to bfloat16 on a GPU and to torch's default elsewhere.
    """

    _splits: ClassVar[Splits] = {"weights": {_QKV: (".qkv_proj",), OUTPUTS: (".fc1",), INPUTS: (".proj", ".fc2")}}

    def __init__(
        self, config: NaViTConfig | None = None, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.config = config = self._config_or_default(config, NaViTConfig)
        self._kv_heads = config.num_attention_heads
        width, outputs = config.hidden_size, config.projector_hidden_size
        with torch.device("meta"):
            self.patch_embedding = nn.Linear(config.patch_temporal * 3 * config.patch_size**2, width, bias=False)
            self.position_table = nn.Parameter(torch.empty(config.pos_emb_height * config.pos_emb_width, width))
            self.ln_pre = nn.LayerNorm(width, config.layer_norm_eps)
            self.layers: Any = nn.ModuleList(Layer(config, i) for i in range(config.num_hidden_layers))
            self.ln_post = nn.LayerNorm(width, config.layer_norm_eps)
            self.adapter = MLP(width * config.merge_size**2, outputs, outputs, bias=False)
            self.projection = nn.Linear(outputs, config.text_hidden_size, bias=False) if config.projection else None
        randomise(self, device, dtype)

    @classmethod
    def from_pretrained(
        cls,
        hub_name_or_folder: Source,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        revision: str | None = None,
        position_order: str = "reference",
        projection: bool = False,
        mesh: DeviceMesh | None = None,
    ) -> Self:
        """Load the tower from a hub repository or a folder. Shards that hold none of it are left alone.

        With `mesh`, only this rank's share is loaded.
        """
        device, dtype = rank_placement(device, dtype, mesh)
        checkpoint = Checkpoint(hub_name_or_folder, revision)
        config = read_config(checkpoint, NaViTConfig.from_dict)
        model = cls(replace(config, position_order=position_order, projection=projection), device="meta", dtype=dtype)
        tensors = checkpoint.tensors()
        check_all_used(tensors, list(model.state_dict()))
        load_share(model, partial(fetch, tensors), mesh, device)
        return model

    def plan(self, visions: Sequence[Tensor]) -> Packing:
        """How inputs of these sizes are packed. The plans of the last few sets of sizes are kept."""
        if is_capturing(self.device):
            raise ValueError("a CUDA graph needs its plan to stay alive: make it first, keep it, and pass plan=")
        return make_packing(self.config, self._grids(visions), self.device)

    def forward(self, visions: Sequence[Tensor], *, plan: Packing | None = None) -> Tensor:
        """The tokens `[T, projector_hidden_size]` of all the inputs, in their order, each in raster order.

        Args:
            visions: normalised images `[3,h,w]` and clips `[T,3,h,w]`. They are taken to the model's device and dtype.
            plan: `self.plan(visions)`, made earlier. A CUDA graph and `torch.compile(fullgraph=True)` need it.
        """
        if plan is None:
            plan = self.plan(visions)
        elif (plan.grids, plan.order.device) != (self._grids(visions), self.device) or plan.config != self.config:
            raise ValueError("plan must come from this model's plan(), on its device, for inputs of the same sizes")
        if not visions:
            return self.position_table.new_empty(0, self.config.projector_hidden_size)

        residual = Residual(self._embed(visions, plan))
        for layer in self.layers:
            residual = layer(residual, plan)
        _, encoded = residual.through(self.ln_post)
        merged = pixel_shuffle_downsample(encoded, plan.packed, self.config.merge_size, rows=plan.rows)
        return F.gelu(self.adapter(merged))

    def _positions(self, plan: Packing) -> Tensor:
        """Each patch's bilinear sample of the position table, in window order."""
        # A bag sums its four taps as it reads them, where indexing would first copy all four.
        table = widened(self.position_table)
        weights = plan.tap_weights.to(table.dtype)
        return F.embedding_bag(plan.taps, table, per_sample_weights=weights, mode="sum").to(self.dtype)

    def project(self, tokens: Tensor) -> Tensor:
        """What the language model receives for these tokens, `[T, text_hidden_size]`."""
        if self.projection is None:
            raise ValueError("this model has no projection: load or configure it with projection=True")
        check_tensor("tokens", tokens, FLOATS, "T,C", beside=("the model", self.position_table))
        check_shape("tokens", tokens, (len(tokens), self.config.projector_hidden_size), why="as the model gives them")
        return adaln(self.projection(tokens.to(self.dtype)), norm="rms", eps=self.config.rms_norm_eps)

    def _embed(self, visions: Sequence[Tensor], plan: Packing) -> Tensor:
        patches = torch.cat([cut_patches(self.config, vision.to(self.device, self.dtype)) for vision in visions])
        embedded = Residual(self._positions(plan), self.patch_embedding(patches).index_select(0, plan.order))
        return embedded.through(self.ln_pre)[1]

    def _grids(self, visions: Sequence[Tensor]) -> Grids:
        # A tensor could be a clip or a batch of images.
        check_type("visions", visions, (list, tuple), "be a list of images and clips")
        grids = []
        for i, vision in enumerate(visions):
            check_tensor(f"visions[{i}]", vision, FLOATS)
            try:
                grids.append(self.config.grid(vision.shape))
            except ValueError as error:
                raise ValueError(f"visions[{i}]: {error}") from None
        return tuple(grids)
