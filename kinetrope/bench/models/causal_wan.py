"""DreamZero's layer and a chunk of LongLive, beside the way upstream runs them, with RoPE in float64."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinetrope import _torch
from kinetrope.bench.peers import COMPILE, OURS_COMPILED, absent
from kinetrope.bench.peers.ops import rotate_in_float64, sdpa
from kinetrope.bench.problem import Benchmark
from kinetrope.models import CausalWan, CausalWanConfig
from kinetrope.models.building import randomise
from kinetrope.models.causal_wan.block import Block, PassInputs, PromptKV
from kinetrope.models.causal_wan.embeddings import patchify, sinusoid, unpatchify
from kinetrope.models.causal_wan.releases import RELEASES, WAN_1_3B
from kinetrope.models.causal_wan.state import Positions
from kinetrope.models.residual import Residual
from kinetrope.ops import RingKV, gated_residual
from kinetrope.ops.adaln.formula import rms
from kinetrope.pipelines.video.schedule import Schedule
from kinetrope.verify.problem import Case, Filler, Workload, bytes_of, make_case

CLOCK = 7  # frames in the cache at an episode's last step, where they and the block fill the window
VIDEO_CLOCK = 18


class CausalWanBlock(Workload):
    """Upstream's cache is concatenated."""

    height: int  # in tokens, as is the width
    width: int
    heads: int = 40  # of 128 channels; the MLP keeps its proportion
    words: int = 512
    image_tokens: int = 257

    length_fields = ("height",)

    @property
    def config(self) -> CausalWanConfig:
        return CausalWanConfig(
            dim=128 * self.heads,
            num_heads=self.heads,
            ffn_dim=13824 * self.heads // 320 * 8,
            num_layers=1,
            frame_seqlen=self.height * self.width,
        )

    @property
    def registers(self) -> int:
        return self.config.num_action_per_block + self.config.num_state_per_block

    @property
    def tokens(self) -> int:
        return self.config.num_frame_per_block * self.config.frame_seqlen + self.registers

    @property
    def keys(self) -> int:
        return CLOCK * self.config.frame_seqlen + self.tokens

    @property
    def shape(self) -> str:
        return f"{self.tokens}×{self.config.dim}, {self.keys} keys"

    def build(self, fill: Filler) -> Benchmark:
        config = self.config
        with torch.device("meta"):
            block = Block(config)
        randomise(block, fill.device, fill.dtype)

        sizes = (config.window, config.frame_seqlen, self.heads, config.head_dim)
        ring = RingKV(*sizes, dtype=fill.dtype, device=fill.device)
        cache = fill.normal(2, 1, CLOCK * config.frame_seqlen, self.heads, config.head_dim)
        ring.append(*cache)
        # Both sides are given what a whole model works out once for all its layers, or for all an episode's passes.
        sources = block.cross_attn.sources(*(fill.normal(1, n, config.dim) for n in (self.words, self.image_tokens)))
        grid = (config.num_frame_per_block, self.height, self.width)
        cos, sin = Positions(config, ring.device).table(ring.clock, grid, acting=True)
        turns = torch.complex(cos.double(), sin.double())[0, :, None]
        time = fill.normal(2, 6, config.dim, std=0.5)  # the video's timestep, and the actions'
        index = (torch.arange(self.tokens, device=fill.device) >= self.tokens - self.registers).long()[None]
        common, time_of_tokens = PassInputs(time, index, cos, sin, self.registers), time[index]

        def ours(x: Tensor) -> Tensor:
            h, branch, gate = block(Residual(x), ring, sources, common)
            return gated_residual(h, branch, gate, index=index)  # a model fuses this into its next layer

        plain = partial(_plain_block, block, time_of_tokens, turns, partial(_concatenating, config, cache), sources)
        x = fill.normal(1, self.tokens, config.dim)
        cross = block.cross_attn
        used = nn.ModuleList([block.self_attn, cross.q, cross.o, block.ffn])
        products = sum(weight.numel() for weight in used.parameters() if weight.dim() == 2)
        return Benchmark(
            (x,),
            ours,
            plain,
            least_bytes=bytes_of(x, x, cache, *used.parameters(), sources),
            flops=2 * self.tokens * (products + 2 * config.dim * (self.keys + self.words + self.image_tokens)),
            peers={
                COMPILE: lambda: torch.compile(lambda x: plain(x), dynamic=False),
                OURS_COMPILED: lambda: torch.compile(ours, dynamic=False, fullgraph=True),
            },
        )


def _plain_block(
    block: Any, time: Tensor, turns: Tensor, attend: Callable[..., tuple[Tensor, Tensor]], sources: PromptKV, x: Tensor
) -> tuple[Tensor, Tensor]:
    """The layer in plain PyTorch, on the block's weights. Like upstream's, it returns its cache from every pass.

    Args:
        time: `[B,S,6,D]`, a row for each token, or `[1,6,D]`.
        turns: complex128 `[S,1,head_dim/2]`.
        attend: from q, k and v to the heads and the cache.
    """
    own, cross, width = block.self_attn, block.cross_attn, x.shape[-1:]

    def normed(x: Tensor, norm: Any) -> Tensor:
        return own.heads(rms(x, block.eps) * norm.weight)

    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (block.modulation + time).unbind(-2)
    h = F.layer_norm(x, width, eps=block.eps) * (1 + scale) + shift
    q = rotate_in_float64(normed(own.q(h), own.norm_q), turns)
    attended, cache = attend(q, rotate_in_float64(normed(own.k(h), own.norm_k), turns), own.heads(own.v(h)))
    x = x + gate * own.o(attended.flatten(2))
    del q, attended  # as on leaving upstream's attention, so that its peak memory is not overstated

    q = normed(cross.q(block.norm3(x)), cross.norm_q)
    x = x + cross.o(reduce(torch.add, [sdpa(q, k, v) for k, v in sources]).flatten(2))
    h = F.layer_norm(x, width, eps=block.eps) * (1 + ffn_scale) + ffn_shift
    return x + ffn_gate * block.ffn[2](F.gelu(block.ffn[0](h), approximate="tanh")), cache


def _concatenating(config: CausalWanConfig, cache: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """`cache` is `[2,B,T,H,head_dim]`, and every pass makes a new one."""
    video = config.num_frame_per_block * config.frame_seqlen
    window, pairs = config.window * config.frame_seqlen, zip(cache.unbind(), (k, v), strict=True)
    kept = [torch.cat([past, new[:, :video]], 1)[:, -window:] for past, new in pairs]
    seen = [torch.cat([frames, new[:, video:]], 1) for frames, new in zip(kept, (k, v), strict=True)]
    return sdpa(q, *seen), torch.stack(kept)


class VideoChunk(Workload):
    """With a full window. Upstream's cache shifts."""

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
            past = fill.normal(2, 1, VIDEO_CLOCK * tokens, self.heads, config.head_dim)
            ring.append(*past)
            caches.append(torch.cat([past[:, :, :sinks], past[:, :, sinks - settings.window * tokens :]], 2))
        clocks, grid = [ring.clock for ring in state.rings], (frames, self.height, self.width)
        turns = torch.complex(*(table.double() for table in state.positions.table(state.clock, grid)))[0, :, None]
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
        x, _ = _plain_block(block, table, turns, partial(_overwriting, cache), sources, x)
    shift, scale = (model.head.modulation + time).unbind(1)
    x = F.layer_norm(x, x.shape[-1:], eps=config.eps) * (1 + scale) + shift
    return unpatchify(model.head.head(x), grid, config.patch_size)


def _overwriting(cache: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Every pass writes its keys and values over the end of the cache."""
    cache[0, :, -k.shape[1] :], cache[1, :, -k.shape[1] :] = k, v
    return sdpa(q, *cache), cache


def cases() -> Iterator[Case]:
    medium = {"height": 8, "width": 14, "heads": 4, "words": 64, "image_tokens": 33}
    small = {"height": 1, "width": 3, "heads": 2, "words": 3, "image_tokens": 2}
    yield make_case("block", "dreamzero", CausalWanBlock(22, 40), medium, small)
    medium = {"height": 8, "width": 13, "layers": 2, "heads": 3, "words": 64}
    small = {"height": 1, "width": 2, "layers": 1, "heads": 1, "words": 3}
    yield make_case("chunk", "longlive", VideoChunk(30, 52), medium, small)
