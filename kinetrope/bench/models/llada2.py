"""LLaDA2 with its prefix cache, beside the same model rerunning the whole window, as the upstream loops do."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kinetrope.bench.peers import COMPILE, SetUps, absent
from kinetrope.bench.problem import Benchmark
from kinetrope.models.llada2.config import LLaDA2Config, expert_size, sparse_layers
from kinetrope.pipelines import BlockDenoiseConfig, BlockDenoiseLoop, LLaDA2
from kinetrope.pipelines.llada2.model import check_length
from kinetrope.verify.problem import Case, Filler, Workload, bytes_of, make_case

_NOT_COMPILED: SetUps = {COMPILE: absent("LLaDA2 is compared only with rerunning the window")}


class LLaDA2Run(Workload):
    """The defaults are mini's. Heads and MLPs keep their proportion to the width, and the first layer is dense."""

    whole: bool  # a generation, prompt included, run once; or else the pass at its middle, run many times
    prompt: int = 512
    new_tokens: int = 128
    block_length: int = 32  # and as many passes for each block
    layers: int = 20
    width: int = 2048
    experts: int = 256
    vocabulary: int = 157184

    @property
    def config(self) -> LLaDA2Config:
        return LLaDA2Config(
            hidden_size=self.width,
            num_hidden_layers=self.layers,
            num_attention_heads=max(self.width // 128, 1),
            num_key_value_heads=max(self.width // 512, 1),
            intermediate_size=self.width * 5 // 2,
            moe_intermediate_size=self.width // 4,
            num_experts=self.experts,
            vocab_size=self.vocabulary,
            # It costs the same. At the real 2.5, one rounding that swaps random experts swamps the comparison.
            routed_scaling_factor=0.05,
        )

    @property
    def shape(self) -> str:
        part = "one run of" if self.whole else "middle pass of"
        return f"{part} {self.prompt}+{self.new_tokens}, {self.layers}×{self.width}, {self.experts} experts"

    def build(self, fill: Filler) -> Benchmark:
        check_length(self.config, self.prompt, self.new_tokens)
        model = LLaDA2(self.config, device=fill.device, dtype=fill.dtype)
        for layer in model.layers[1:]:
            layer.mlp.gate.expert_bias.zero_()  # a trained one spreads the load, where a random one would narrow it
        return self._generation(model, fill) if self.whole else self._middle_pass(model, fill)

    def _generation(self, model: LLaDA2, fill: Filler) -> Benchmark:
        size = self.block_length
        # No confidence passes a threshold of 1, so each pass commits one token, however the weights fall.
        settings = BlockDenoiseConfig(
            block_length=size,
            steps=size,
            gen_length=self.new_tokens,
            threshold=1.0,
            mask_id=self.vocabulary - 1,
            eos_id=None,
        )
        prompt = torch.randint(self.vocabulary - 1, (self.prompt,), generator=torch.Generator().manual_seed(0))
        cached, uncached = settings, replace(settings, prefix_cache=False)
        if fill.device.type == "cuda":  # the one timed run must not be the one that compiles the kernels
            for config in (cached, uncached):
                generate(model, replace(config, steps=2), prompt)
        passes = self.new_tokens
        return Benchmark(
            (prompt,),
            partial(generate, model, cached),
            partial(generate, model, uncached),
            least_bytes=bytes_of(*model.parameters()),
            flops=passes * self._pass_flops(model) + (self.prompt + self.new_tokens - size) * _token_flops(model),
            peers=_NOT_COMPILED,
            once=True,
        )

    def _middle_pass(self, model: LLaDA2, fill: Filler) -> Benchmark:
        size = self.block_length
        window = fill.integers(self.vocabulary - 1, 1, self._past + size)
        window[:, -size::2] = self.vocabulary - 1  # half of the block is still masked
        state = model.new_state(block_length=size, length=self._past + size)
        if self._past:
            model(window[:, :-size], state=state, commit=True)

        def cached(window: Tensor) -> Tensor:
            return model(window[:, -size:], state=state)

        return Benchmark(
            (window,),
            cached,
            partial(model, block_length=size, draft=1),
            least_bytes=active_bytes(model, partial(cached, window)),
            flops=self._pass_flops(model),
            peers=_NOT_COMPILED,
        )

    @property
    def _past(self) -> int:
        """The tokens before the middle block."""
        return (self.prompt + self.new_tokens // 2) // self.block_length * self.block_length

    def _pass_flops(self, model: LLaDA2) -> int:
        config, size = model.config, self.block_length
        attending = 4 * self.layers * config.num_attention_heads * config.head_dim * (self._past + size)
        return size * (_token_flops(model) + attending + 2 * model.lm_head.weight.numel())


def generate(model: LLaDA2, config: BlockDenoiseConfig, prompt: Tensor) -> Tensor:
    """Returns the first pass's logits. Random weights leave ties so close that rounding may part the later passes."""
    run = model.start_generation(config, prompt.tolist())
    first: list[Tensor] = []
    if model.device.type == "meta":  # sizes are being tried, and there are no candidates to read
        return run(prompt.new_zeros(config.block_length), False)

    def keeping_the_first(window: Tensor, refresh: bool) -> Tensor:
        logits = run(window, refresh)
        if not first:
            first.append(logits)
        return logits

    BlockDenoiseLoop(config, keeping_the_first).generate(prompt)
    return first[0]


def active_bytes(model: LLaDA2, call: Callable[[], object]) -> int:
    """The weights that a call uses, in the model's dtype: not the embeddings, nor the experts that no token chose."""
    config, chosen = model.config, []
    gates = [layer.mlp.gate for layer in model.layers[config.first_k_dense_replace :]]
    hooks = [gate.register_forward_hook(lambda gate, given, routed: chosen.append(routed[0])) for gate in gates]
    call()
    for hook in hooks:
        hook.remove()
    idle = sum(0 if ids.is_meta else config.num_experts - len(ids.unique()) for ids in chosen)
    size = sum(weight.numel() for weight in model.parameters()) - model.word_embeddings.weight.numel()
    return (size - idle * expert_size(config)) * model.dtype.itemsize


def _token_flops(model: LLaDA2) -> int:
    config = model.config
    idle = len(sparse_layers(config)) * (config.num_experts - config.num_experts_per_tok) * expert_size(config)
    return 2 * (sum(weight.numel() for weight in model.layers.parameters() if weight.dim() > 1) - idle)


def cases() -> Iterator[Case]:
    narrow: dict[str, Any] = {"layers": 4, "width": 512, "experts": 16, "vocabulary": 4096}
    small = {"prompt": 8, "new_tokens": 8, "block_length": 4, "layers": 2, "width": 64, "experts": 16, "vocabulary": 64}
    mini = LLaDA2Run(whole=True)
    yield make_case("generate", "llada2/narrow", replace(mini, **narrow), {}, small)
    # Whole, these two take a CPU many minutes, so there they time one pass unless given `--set whole=true`.
    # Two layers, the second with experts, take 5.6 GiB in float32.
    yield make_case("generate", "llada2/real-width", mini, {"layers": 2, "whole": False}, small)
    yield make_case("generate", "llada2/long-prompt", replace(mini, prompt=2048), {**narrow, "whole": False}, small)
    yield make_case("pass", "llada2/mini", LLaDA2Run(whole=False), {**narrow, "experts": 256}, small)
