"""What the transformer remembers of each stream: a ring for every layer, and with them a clock."""

import torch
from torch import Tensor

from kinetrope.models.causal_wan.config import CausalWanConfig
from kinetrope.models.causal_wan.embeddings import frequencies
from kinetrope.models.streams import RingState
from kinetrope.ops import RingKV, rope_table


class CausalWanState(RingState):
    """The past of independent rollouts, for this rank's heads. `CausalWan.new_state` makes one."""

    def __init__(self, config: CausalWanConfig, rings: list[RingKV], move_sinks: bool = False) -> None:
        self.config, self.rings, self.move_sinks = config, rings, move_sinks
        head_dim, device = config.head_dim, rings[0].device
        # These are not buffers of the model, where `model.to(dtype)` would round them.
        side = 2 * (head_dim // 6)
        self._video_freqs = [frequencies(width, device) for width in (head_dim - 2 * side, side, side)]
        self._register_freqs = [frequencies(head_dim, device)]

    def to_sinks(self, batch: int, frames: int, tokens: int, stream_ids: Tensor | None) -> tuple[Tensor, Tensor] | None:
        """cos and sin that turn a query back in time, as far as the sinks would have to move to touch the window."""
        if not self.move_sinks:
            return None
        back = (self.rings[0].window - frames - self._clocks(batch, stream_ids)).clamp(max=0)
        cos, sin = rope_table(back[:, None, None], self._video_freqs[:1])
        return cos.expand(-1, tokens, -1), sin.expand(-1, tokens, -1)

    def rope_table(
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
