"""What the model refuses to generate, and how it serves the loop by running only what is new."""

import torch
from torch import Tensor

from kinetrope._checks import check_int
from kinetrope.models.llada2.config import LLaDA2Config, check_block_length
from kinetrope.models.llada2.transformer import LLaDA2Transformer
from kinetrope.pipelines.graphs import Graphs
from kinetrope.pipelines.llada2.settings import BlockDenoiseConfig

# A prompt is read this many tokens at a time, which bounds the activations and still fills a GPU.
PREFILL_TOKENS = 2048


def check_length(sizes: LLaDA2Config, prompt: int, new: int) -> None:
    if prompt + new > sizes.max_position_embeddings:
        raise ValueError(
            f"a prompt of {prompt} tokens and {new} new ones make {prompt + new}, "
            f"and the model's limit is {sizes.max_position_embeddings}"
        )


def check_generation(sizes: LLaDA2Config, config: BlockDenoiseConfig, prompt: list[int]) -> None:
    """All that can be refused without the weights."""
    check_length(sizes, len(prompt), config.gen_length)
    check_int("block_length", config.block_length, 1, sizes.max_position_embeddings)
    check_block_length(sizes, config.block_length)
    for name, token in (("mask_id", config.mask_id), ("eos_id", config.eos_id), ("prompt_ids", max(prompt, default=0))):
        if token is not None and token >= sizes.vocab_size:
            raise ValueError(f"{name} must be within the model's vocabulary of {sizes.vocab_size}, got {token}")


class CachedPasses:
    """Exact, because a block depends only on itself and the blocks before it, and routing is per token.

    A block's last pass saw it before its last commits, so its keys and values are stale. The finished block is
    therefore run once more, together with the next block's first step, which reads the same weights anyway.
    """

    def __init__(self, model: LLaDA2Transformer, config: BlockDenoiseConfig, length: int, graphs: bool) -> None:
        self._model, self._graphs = model, Graphs(model.device) if graphs else None
        self._state = model.new_state(block_length=config.block_length, length=length, storage=config.storage)
        self._stream_ids = torch.zeros(1, dtype=torch.int64, device=model.device)
        self._cached = 0  # the state's clock in tokens, known without asking the device

    @torch.inference_mode()
    def __call__(self, window: Tensor, refresh: bool) -> Tensor:
        model, size = self._model, self._state.block_length
        ids = window[None, self._cached :].to(model.device)
        if ids.shape[1] > 2 * size:
            for part in ids[:, :-size].split(max(PREFILL_TOKENS // size, 1) * size, 1):
                model(part, state=self._state, commit=True, refresh=refresh)
            ids = ids[:, -size:]
        self._cached = len(window) - size
        if self._graphs is None:
            return model(ids, state=self._state, commit=True, draft=1, refresh=refresh)[0]
        return self._graphs.get(self._step, self._stream_ids, ids)(self._stream_ids, ids)[0]

    def _step(self, stream_ids: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
        return (self._model(ids, state=self._state, stream_ids=stream_ids, commit=True, draft=1)[0],)
