"""One layer of CausalWan, beside the way upstream runs it: a concatenating cache, and RoPE in float64."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinetrope.bench.peers import COMPILE, OURS_COMPILED
from kinetrope.bench.peers.attention import sdpa
from kinetrope.bench.peers.rows import rotate_in_float64
from kinetrope.bench.problem import Benchmark
from kinetrope.models import CausalWanConfig
from kinetrope.models.building import randomise
from kinetrope.models.causal_wan.block import Block, PassInputs, PromptKV
from kinetrope.models.causal_wan.state import CausalWanState
from kinetrope.models.residual import Residual
from kinetrope.ops import RingKV, gated_residual
from kinetrope.ops.adaln.formula import rms
from kinetrope.verify.problem import Case, Filler, Workload, bytes_of, make_case

CLOCK = 7  # frames in the cache at an episode's last step, where they and the block fill the window


class CausalWanBlock(Workload):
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
        cos, sin = CausalWanState(config, [ring]).rope_table(1, grid, True, None)
        turns = torch.complex(cos.double(), sin.double())[0, :, None]
        time = fill.normal(2, 6, config.dim, std=0.5)  # the video's timestep, and the actions'
        index = (torch.arange(self.tokens, device=fill.device) >= self.tokens - self.registers).long()[None]
        common, time_of_tokens = PassInputs(time, index, cos, sin, self.registers), time[index]

        def ours(x: Tensor) -> Tensor:
            h, branch, gate = block(Residual(x), ring, sources, common)
            return gated_residual(h, branch, gate, index=index)  # a model fuses this into its next layer

        plain = partial(plain_block, block, time_of_tokens, turns, partial(_concatenating, config, cache), sources)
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


def plain_block(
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


def cases() -> Iterator[Case]:
    medium = {"height": 8, "width": 14, "heads": 4, "words": 64, "image_tokens": 33}
    small = {"height": 1, "width": 3, "heads": 2, "words": 3, "image_tokens": 2}
    yield make_case("block", "dreamzero", CausalWanBlock(22, 40), medium, small)
