"""One chunk of LongLive with a full window, beside upstream's form: a cache that shifts, and RoPE in float64."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import _torch
from kinetrope.bench.models.causal_wan import plain_block
from kinetrope.bench.peers import COMPILE, absent
from kinetrope.bench.peers.attention import sdpa
from kinetrope.bench.problem import Benchmark
from kinetrope.models import CausalWan
from kinetrope.models.causal_wan.block import PromptKV
from kinetrope.models.causal_wan.embeddings import patchify, sinusoid, unpatchify
from kinetrope.models.causal_wan.releases import RELEASES, WAN_1_3B
from kinetrope.pipelines.video.schedule import Schedule
from kinetrope.verify.problem import Case, Filler, Workload, bytes_of, make_case

CLOCK = 18


class VideoChunk(Workload):
    height: int  # in tokens, as is the width
    width: int
    layers: int = 30
    heads: int = 12  # of 128 channels; the MLP keeps its proportion
    words: int = 512

    length_fields = ("height",)

    @property
    def shape(self) -> str:
        return f"{3 * self.height * self.width}×{128 * self.heads}, {self.layers} layers, 5 passes"

    def build(self, fill: Filler) -> Benchmark:
        tokens = self.height * self.width
        sizes: dict[str, Any] = {"dim": 128 * self.heads, "ffn_dim": 8960 * self.heads // 96 * 8}
        config = replace(
            WAN_1_3B, num_heads=self.heads, num_layers=self.layers, text_len=self.words, frame_seqlen=tokens, **sizes
        )
        settings = replace(RELEASES["longlive"].settings, latent_size=(2 * self.height, 2 * self.width))
        model = CausalWan(config, device=fill.device, dtype=fill.dtype)
        conditioning = model.condition(fill.normal(1, self.words, config.text_dim))
        # Upstream leaves its sinks where they are, unless it is asked to move them.
        state = model.new_state(sink=settings.sink, window=settings.window)
        schedule, ids = Schedule(settings.steps, settings.shift, fill.device), torch.arange(1, device=fill.device)
        frames, sinks = settings.chunk_frames, settings.sink * tokens
        caches = []
        for ring in state.rings:
            past = fill.normal(2, 1, CLOCK * tokens, self.heads, config.head_dim)
            ring.append(*past)
            caches.append(torch.cat([past[:, :, :sinks], past[:, :, sinks - settings.window * tokens :]], 2))
        clocks, grid = [ring.clock for ring in state.rings], (frames, self.height, self.width)
        turns = torch.complex(*(table.double() for table in state.rope_table(1, grid, False, None)))[0, :, None]
        # The frames that stay. Shifting from these, and not within the cache, makes every call the same.
        staying = [cache[:, :, sinks + frames * tokens :].clone() for cache in caches]

        def ours(noise: Tensor) -> Tensor:
            latents = schedule.denoise(model, noise, conditioning, state, ids)
            _torch.subtract_from_each(clocks, frames)  # the commit overwrote only frames that it no longer saw
            return latents

        def shifting(noise: Tensor) -> Tensor:
            for cache, kept in zip(caches, staying, strict=True):
                cache[:, :, sinks : sinks + kept.shape[2]] = kept.clone()
            run = partial(_plain_pass, model, conditioning.layers, caches, turns, grid)
            clean = noise[0]
            for level, timestep, fresh in zip(schedule.levels, schedule.timesteps, noise, strict=False):
                noisy = ((1 - level) * clean + level * fresh).to(fill.dtype)
                clean = (noisy.double() - level * run(noisy, timestep).double()).to(fill.dtype)
            run(clean, schedule.timesteps[-1])
            return clean

        noise = fill.normal(len(settings.steps), 1, config.out_dim, frames, *settings.latent_size, dtype=torch.float32)
        products = self.layers * config.dim * (6 * config.dim + 2 * config.ffn_dim)
        keys = self.layers * (settings.window * tokens + self.words)
        return Benchmark(
            (noise,),
            ours,
            shifting,
            least_bytes=5 * (products * fill.dtype.itemsize + bytes_of(*caches)),
            flops=5 * 2 * frames * tokens * (products + 2 * config.dim * keys),
            peers={COMPILE: absent("is not how upstream runs")},
        )


def _plain_pass(
    model: CausalWan,
    prompt: tuple[PromptKV, ...],
    caches: list[Tensor],
    turns: Tensor,
    grid: tuple[int, int, int],
    latents: Tensor,
    timestep: Tensor,
) -> Tensor:
    config = model.config
    x = model.patch_embedding(patchify(latents, config.patch_size))
    time = model.time_embedding(torch.cat(sinusoid(timestep[0], config.freq_dim), -1).to(x.dtype))
    table = model.time_projection(time).unflatten(1, (6, -1))
    for block, sources, cache in zip(model.blocks, prompt, caches, strict=True):
        x, _ = plain_block(block, table, turns, partial(_overwriting, cache), sources, x)
    shift, scale = (model.head.modulation + time).unbind(1)
    x = F.layer_norm(x, x.shape[-1:], eps=config.eps) * (1 + scale) + shift
    return unpatchify(model.head.head(x), grid, config.patch_size)


def _overwriting(cache: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Every pass writes its keys and values over the end of the cache."""
    cache[0, :, -k.shape[1] :], cache[1, :, -k.shape[1] :] = k, v
    return sdpa(q, *cache), cache


def cases() -> Iterator[Case]:
    medium = {"height": 8, "width": 13, "layers": 2, "heads": 3, "words": 64}
    small = {"height": 1, "width": 2, "layers": 1, "heads": 1, "words": 3}
    yield make_case("chunk", "longlive", VideoChunk(30, 52), medium, small)
