"""The prefix cache: each layer's keys and values of the blocks that are finished."""

from functools import partial

import torch
from torch import Tensor

from kinetrope._checks import check_int
from kinetrope._tensors import is_readable
from kinetrope.models.llada2.config import LLaDA2Config
from kinetrope.models.streams import RingState
from kinetrope.ops import RingKV


class LLaDA2State(RingState):
    """The past of `streams` independent sequences, for one block length. `LLaDA2.new_state` makes one."""

    def __init__(
        self,
        config: LLaDA2Config,
        streams: int,
        block_length: int,
        length: int,
        device: torch.device,
        dtype: torch.dtype,
        storage: torch.dtype | None = None,
    ) -> None:
        check_int("streams", streams, least=1)
        check_int("block_length", block_length, 1, config.max_position_embeddings)
        check_int("length", length, 1, config.max_position_embeddings)
        blocks, heads = -(-length // block_length), (config.num_key_value_heads, config.head_dim)
        self.config, self.block_length, self.length = config, block_length, blocks * block_length
        ring = partial(RingKV, blocks, block_length, *heads, streams=streams, storage=storage, dtype=dtype)
        layers = range(config.num_hidden_layers)
        self._allocate("the prefix cache", lambda where: [ring(device=where) for _ in layers], device)

    def _positions(self, batch: int, tokens: int, stream_ids: Tensor | None) -> Tensor:
        """float64 `[batch, tokens]`: where each row's next tokens stand."""
        blocks = self._clocks(batch, stream_ids)
        positions = blocks[:, None] * self.block_length + torch.arange(tokens, device=blocks.device).double()
        beyond = positions >= self.length
        if tokens > self.length or (is_readable(beyond) and beyond.any()):
            raise ValueError(f"the state holds {self.length} tokens a stream, and {tokens} more would pass that")
        # Evicting a block would silently change the model. Where the clock cannot be read, the logits become NaN.
        return positions.masked_fill(beyond, torch.nan)
