"""The prefix cache: each layer's keys and values of the blocks that are finished."""

import torch
from torch import Tensor

from kinetrope._tensors import is_readable
from kinetrope.models.llada2.config import LLaDA2Config
from kinetrope.models.streams import RingState
from kinetrope.ops import RingKV


class LLaDA2State(RingState):
    """The past of independent sequences, for one block length. `LLaDA2.new_state` makes one."""

    def __init__(self, config: LLaDA2Config, rings: list[RingKV]) -> None:
        self.config, self.rings = config, rings
        self.block_length, self.length = rings[0].frame_tokens, rings[0].window * rings[0].frame_tokens

    def _positions(self, batch: int, tokens: int, stream_ids: Tensor | None) -> Tensor:
        """float64 `[batch, tokens]`: where each row's next tokens stand."""
        blocks = self._clocks(batch, stream_ids)
        positions = blocks[:, None] * self.block_length + torch.arange(tokens, device=blocks.device).double()
        beyond = positions >= self.length
        if tokens > self.length or (is_readable(beyond) and beyond.any()):
            raise ValueError(f"the state holds {self.length} tokens a stream, and {tokens} more would pass that")
        # Evicting a block would silently change the model. Where the clock cannot be read, the logits become NaN.
        return positions.masked_fill(beyond, torch.nan)
