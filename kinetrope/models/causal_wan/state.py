"""What the transformer remembers of each stream: a ring for every layer, and with them a clock."""

from functools import partial

import torch
from torch import Tensor

from kinetrope._checks import check_int, check_type
from kinetrope.models.causal_wan.config import CausalWanConfig
from kinetrope.models.causal_wan.embeddings import frequencies
from kinetrope.models.configs import MAX_SIZE
from kinetrope.models.streams import RingState
from kinetrope.ops import RingKV, rope_table


class CausalWanState(RingState):
    """The past of `streams` independent rollouts, for this rank's `heads`. `CausalWan.new_state` makes one."""

    move_sinks = False

    def __init__(
        self,
        config: CausalWanConfig,
        streams: int,
        sink: int,
        heads: int,
        device: torch.device,
        dtype: torch.dtype,
        move_sinks: bool = False,
        storage: torch.dtype | None = None,
        window: int | None = None,
    ) -> None:
        check_int("streams", streams, least=1)
        room = config._video.chunk_frames if window is None else 1
        window = config.window if window is None else window
        check_int("window", window, least=1, most=MAX_SIZE)
        check_int("sink", sink, least=0, most=window - room)
        check_type("move_sinks", move_sinks, bool)
        if move_sinks and not sink:
            raise ValueError("move_sinks needs a sink of at least 1 frame, got 0")
        self.config, self.move_sinks, head_dim = config, move_sinks, config.head_dim
        sizes = (window, config.frame_seqlen, heads, head_dim)
        ring = partial(RingKV, *sizes, streams=streams, sink=sink, storage=storage, dtype=dtype)
        layers = range(config.num_layers)
        self._allocate(f"the cache of {streams} streams", lambda where: [ring(device=where) for _ in layers], device)
        # These are not buffers of the model, where `model.to(dtype)` would round them.
        side = 2 * (head_dim // 6)
        self._video_freqs = [frequencies(width, device) for width in (head_dim - 2 * side, side, side)]
        self._register_freqs = [frequencies(head_dim, device)]

    def _to_sinks(
        self, batch: int, frames: int, tokens: int, stream_ids: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        """cos and sin that turn a query back in time, as far as the sinks would have to move to touch the window."""
        if not self.move_sinks:
            return None
        back = (self.rings[0].window - frames - self._clocks(batch, stream_ids)).clamp(max=0)
        cos, sin = rope_table(back[:, None, None], self._video_freqs[:1])
        return cos.expand(-1, tokens, -1), sin.expand(-1, tokens, -1)

    def _rope_table(
        self, batch: int, grid: tuple[int, int, int], acting: bool, stream_ids: Tensor | None, earlier: int = 0
    ) -> tuple[Tensor, Tensor]:
        """cos and sin, `[B, tokens, head_dim / 2]`, of each row's next frames, then of its actions and state.

        The frames start `earlier` than the clock.
        """
        config, start = self.config, self._clocks(batch, stream_ids)[:, None]
        start = start - earlier if earlier else start
        frame, row, column = torch.cartesian_prod(*(torch.arange(n, device=start.device) for n in grid)).unbind(1)
        video = rope_table(torch.stack(torch.broadcast_tensors(start + frame, row, column), -1), self._video_freqs)
        if not acting:
            return video
        block = (start - 1).clamp(min=0) // config.num_frame_per_block
        counts = (config.num_action_per_block, config.num_state_per_block)
        positions = torch.cat([block * count + torch.arange(count, device=start.device) for count in counts], 1)
        registers = rope_table(positions[..., None], self._register_freqs)
        return torch.cat([video[0], registers[0]], 1), torch.cat([video[1], registers[1]], 1)
