"""LLaDA2 ready to generate: the network, with its experts placed and a pass for the loop."""

from collections.abc import Callable
from functools import partial
from typing import Self

import torch
from torch import Tensor

from kinetrope._checks import check_int, check_number
from kinetrope._torch import ChecksConversions
from kinetrope.models.building import Device, check_fits, draw_matrix, placement, randomise
from kinetrope.models.checkpoint import Checkpoint, Source, fetch_like, load_into
from kinetrope.models.configs import read_config
from kinetrope.models.llada2 import config as layout
from kinetrope.models.llada2.config import LLaDA2Config, check_block_length, expert_size, sparse_layers
from kinetrope.models.llada2.transformer import LLaDA2Transformer
from kinetrope.models.quantized import eight_bits_of, fill, named_weights
from kinetrope.pipelines.graphs import Graphs
from kinetrope.pipelines.llada2.loop import BlockDenoiseConfig, Pass
from kinetrope.pipelines.llada2.offload import TideOffload, budget_offload, empty_experts

# A prompt is read this many tokens at a time, which bounds the activations and still fills a GPU.
PREFILL_TOKENS = 2048


class LLaDA2(LLaDA2Transformer, ChecksConversions):
    """LLaDA2.0, 2.1 and 2.2, with random weights unless `from_pretrained`. `BlockDenoiseLoop` generates with it.

    Args:
        dtype: by default bfloat16 on a GPU and torch's default elsewhere. The routers are kept in float32.
        gpu_experts: turns on offload. At most this many of each layer's experts stay on `device`, and fewer if its
            free memory holds fewer. The others live and run on the CPU. `model.offload` says what came of it.
        reserve_vram_gb: the GiB that offload leaves free for the cache and activations, if more than a tenth.
        quant: "int8" or "fp8" holds the experts and the layers' other matrices in 8 bits. It excludes offload.
    """

    offload: TideOffload

    def __init__(
        self,
        config: LLaDA2Config | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        gpu_experts: int | None = None,
        reserve_vram_gb: float = 1.5,
        quant: str | None = None,
    ) -> None:
        device, dtype = placement(device, dtype)
        super().__init__(config, quant, device, dtype)
        self.offload = budget_offload(self.config, device, dtype, None, 0)
        self._check_placement(device, dtype, gpu_experts, reserve_vram_gb)
        randomise(self, device, dtype)
        self._place_experts(gpu_experts, reserve_vram_gb)
        for layer, expert in () if device.type == "meta" else layout.every_expert(self.config):
            for matrix in self.layers[layer].mlp.experts.weights_of(expert):
                draw_matrix(matrix)

    @classmethod
    def from_pretrained(
        cls,
        hub_name_or_folder: Source,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        revision: str | None = None,
        gpu_experts: int | None = None,
        reserve_vram_gb: float = 1.5,
        quant: str | None = None,
    ) -> Self:
        """Load a hub repository or a folder, running none of its code. Each expert goes straight to its place."""
        device, dtype = placement(device, dtype, quant)
        checkpoint = Checkpoint(hub_name_or_folder, revision)
        model = cls(read_config(checkpoint, LLaDA2Config.from_dict), device="meta", dtype=dtype, quant=quant)
        for layer in sparse_layers(model.config):
            model.layers[layer].mlp.experts = None
        model._check_placement(device, model.dtype, gpu_experts, reserve_vram_gb)
        tensors = checkpoint.tensors()
        layout.check_complete(tensors, model.config, named_weights(model))
        fetch = partial(layout.fetch, tensors)
        load_into(model, fetch, device=device)
        model._place_experts(gpu_experts, reserve_vram_gb)
        for layer, expert in layout.every_expert(model.config):
            matrices = model.layers[layer].mlp.experts.weights_of(expert)
            for matrix, matrix_name in zip(matrices, layout.expert_names(layer, expert), strict=True):
                fill(matrix, fetch_like(matrix, matrix_name, fetch))
        return model

    def start_generation(self, config: BlockDenoiseConfig, prompt: list[int]) -> Pass:
        """What makes this a `BlockForward`. Each generation gets a cache of its own."""
        check_generation(self.config, config, prompt)

        def whole_window(window: Tensor, refresh: bool) -> Tensor:
            return self(window[None].to(self.device), block_length=config.block_length, draft=1, refresh=refresh)[0]

        if not config.prefix_cache:
            return whole_window
        return CachedPasses(self, config, len(prompt) + config.gen_length, config.cuda_graphs and self._can_capture())

    @property
    def barred_ids(self) -> list[int]:
        """The tokens that the loop must never write, besides the mask."""
        return [token for token in (self.config.delete_token_id, self.config.split_token_id) if token is not None]

    def _can_capture(self) -> bool:
        return self.device.type == "cuda" and not self.offload.enabled

    def _check_placement(
        self, device: torch.device, dtype: torch.dtype, gpu_experts: int | None, reserve_vram_gb: float
    ) -> None:
        """Before anything is allocated or downloaded, and while the model has no experts."""
        check_number("reserve_vram_gb", reserve_vram_gb, least=0)
        if gpu_experts is not None:
            check_int("gpu_experts", gpu_experts, least=0)
            if self.quant is not None:
                raise ValueError(f"offload does not work with quant={self.quant!r}: leave out gpu_experts, or quant")
        size = sum(weight.numel() * min(weight.itemsize, dtype.itemsize) for weight in self.parameters())
        if gpu_experts is None or device.type != "cuda":
            experts = len(sparse_layers(self.config)) * self.config.num_experts
            size += experts * expert_size(self.config) * (1 if self.quant else dtype.itemsize)
        could_offload = gpu_experts is None and device.type == "cuda"
        how = "without offload (gpu_experts)" if could_offload else f"in {self.quant or dtype}"
        check_fits(f"the weights {how}", size, device)

    def _place_experts(self, gpu_experts: int | None, reserve_vram_gb: float) -> None:
        self.offload = budget_offload(self.config, self.device, self.dtype, gpu_experts, reserve_vram_gb)
        eight_bits = eight_bits_of(self.quant, self.device, self.dtype)
        for layer in sparse_layers(self.config):
            mixture = self.layers[layer].mlp
            mixture.experts = empty_experts(self.config, self.offload, self.device, self.dtype, eight_bits)

    def _check_conversion(self, convert: Callable[[Tensor], Tensor]) -> None:
        if self.offload.enabled:
            moved = convert(self.norm.weight.detach()[:0])
            if (moved.device, moved.dtype) != (self.device, self.dtype):
                raise ValueError("a model with offloaded experts cannot be moved or cast: load it as you need it")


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

    def __init__(self, model: LLaDA2, config: BlockDenoiseConfig, length: int, graphs: bool) -> None:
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
