"""What the transformer remembers of each stream: a ring for every layer, and with them a clock and positions."""

from typing import Any

import torch
from torch import Tensor

from kinetrope.models.causal_wan.config import CausalWanConfig, VideoSettings
from kinetrope.models.causal_wan.embeddings import frequencies
from kinetrope.models.streams import RingState
from kinetrope.ops import RingKV, rope_table

Grid = tuple[int, int, int]  # the frames, rows and columns of a video's tokens
Placement = dict[str, Any]  # those of a pass's `PassInputs` that say where its frames are


class Positions:
    """RoPE's tables. Its frequencies are not buffers of the model, where `model.to(dtype)` would round them."""

    def __init__(self, config: CausalWanConfig, device: torch.device) -> None:
        self._config, self._device, side = config, device, 2 * (config.head_dim // 6)
        self._video_freqs = [frequencies(width, device) for width in (config.head_dim - 2 * side, side, side)]
        self._register_freqs = [frequencies(config.head_dim, device)]

    def table(self, start: Tensor, grid: Grid, acting: bool = False) -> tuple[Tensor, Tensor]:
        """cos and sin, `[B, tokens, head_dim / 2]`, of the frames from `start` `[B]` on, then of actions and state."""
        config, start = self._config, start[:, None]
        frame, row, column = torch.cartesian_prod(*(torch.arange(n, device=start.device) for n in grid)).unbind(1)
        video = rope_table(torch.stack(torch.broadcast_tensors(start + frame, row, column), -1), self._video_freqs)
        if not acting:
            return video
        block = (start - 1).clamp(min=0) // config.num_frame_per_block
        counts = (config.num_action_per_block, config.num_state_per_block)
        positions = torch.cat([block * count + torch.arange(count, device=start.device) for count in counts], 1)
        registers = rope_table(positions[..., None], self._register_freqs)
        return torch.cat([video[0], registers[0]], 1), torch.cat([video[1], registers[1]], 1)

    def to_sinks(self, ends: Tensor, window: int) -> tuple[Tensor, Tensor]:
        """cos and sin that turn a query back in time, as far as the sinks would have to move to touch the window.

        `ends` has, for each query, the frame before which its chunk ends.
        """
        return rope_table((window - ends).clamp(max=0)[..., None], self._video_freqs[:1])

    def of_clip(self, batch: int, grid: Grid, clip: VideoSettings) -> Placement:
        frames, chunk = grid[0], clip.chunk_frames
        if frames % chunk:
            raise ValueError(f"a whole clip must have whole chunks of {chunk} frames, got {frames} frames")
        (cos, sin), turn = self.table(torch.zeros(batch, dtype=torch.int64, device=self._device), grid), None
        if clip.move_sinks and clip.sink and frames > clip.window:
            chunks = torch.arange(cos.shape[1], device=self._device) // (chunk * self._config.frame_seqlen)
            turn = self.to_sinks((chunks + 1) * chunk, clip.window)
        return {"cos": cos, "sin": sin, "to_sinks": turn, "clip": clip}


class CausalWanState(RingState):
    """The past of independent rollouts, for this rank's heads. `CausalWan.new_state` makes one."""

    def __init__(self, config: CausalWanConfig, rings: list[RingKV], move_sinks: bool = False) -> None:
        self.config, self.rings, self.move_sinks = config, rings, move_sinks
        self.positions = Positions(config, rings[0].device)

    def place(
        self, batch: int, grid: Grid, stream_ids: Tensor | None, acting: bool = False, earlier: int = 0
    ) -> Placement:
        """Frames that start at each stream's clock, or so many `earlier`."""
        start = self._clocks(batch, stream_ids) - earlier  # a copy, which a backward can rely on
        (cos, sin), turn = self.positions.table(start, grid, acting), None
        if self.move_sinks:
            tables = self.positions.to_sinks(start[:, None] + grid[0], self.rings[0].window)
            turn = tuple(table.expand(-1, cos.shape[1], -1) for table in tables)
        return {"cos": cos, "sin": sin, "to_sinks": turn, "stream_ids": stream_ids, "at": start}
