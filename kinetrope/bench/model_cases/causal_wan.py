"""One layer of CausalWan, beside the way upstream runs it: a concatenating cache, and RoPE in float64."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinetrope.bench.peers import COMPILE, OURS_COMPILED
from kinetrope.bench.peers.attention import sdpa
from kinetrope.bench.peers.rows import rotate_in_float64
from kinetrope.bench.problem import Benchmark
from kinetrope.models.building import randomise
from kinetrope.models.causal_wan import CausalWanConfig
from kinetrope.models.causal_wan.block import Block, Call, Sources
from kinetrope.models.causal_wan.state import CausalWanState
from kinetrope.models.residual import Residual
from kinetrope.ops import gated_residual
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

        state = CausalWanState(config, 1, 0, self.heads, fill.device, fill.dtype)
        cache = fill.normal(2, 1, CLOCK * config.frame_seqlen, self.heads, config.head_dim)
        (ring,) = state.rings
        ring.append(*cache)
        # Both sides are given what a whole model works out once for all its layers, or for all an episode's passes.
        sources = block.cross_attn.sources(*(fill.normal(1, n, config.dim) for n in (self.words, self.image_tokens)))
        cos, sin = state._rope_table(1, (config.num_frame_per_block, self.height, self.width), True, None)
        turns = torch.complex(cos.double(), sin.double())[0, :, None]
        time = fill.normal(2, 6, config.dim, std=0.5)  # the video's timestep, and the actions'
        index = (torch.arange(self.tokens, device=fill.device) >= self.tokens - self.registers).long()[None]
        call, time_of_tokens = Call(time, index, cos, sin, self.registers), time[index]

        def ours(x: Tensor) -> Tensor:
            h, branch, gate = block(Residual(x), ring, sources, call)
            return gated_residual(h, branch, gate, index=index)  # a model fuses this into its next layer

        plain = partial(concatenating_block, block, config, time_of_tokens, turns, cache, sources)
        x = fill.normal(1, self.tokens, config.dim)
        cross = block.cross_attn
        used = nn.ModuleList([block.self_attn, cross.q, cross.o, block.ffn])
        products = sum(weight.numel() for weight in used.parameters() if weight.dim() == 2)
        return Benchmark(
            (x,),
            ours,
            plain,
            least_bytes=bytes_of(x, x, cache, *used.parameters(), *(side for pair in sources for side in pair)),
            flops=2 * self.tokens * (products + 2 * config.dim * (self.keys + self.words + self.image_tokens)),
            peers={
                COMPILE: lambda: torch.compile(lambda x: plain(x), dynamic=False),
                OURS_COMPILED: lambda: torch.compile(ours, dynamic=False, fullgraph=True),
            },
        )


def concatenating_block(
    block: Block, config: CausalWanConfig, time: Tensor, turns: Tensor, cache: Tensor, sources: Sources, x: Tensor
) -> tuple[Tensor, Tensor]:
    """The layer in plain PyTorch, on the block's weights. Like upstream's, it returns a new cache from every pass.

    Args:
        time: `[B,S,6,D]`, a row for each token.
        turns: complex128 `[S,1,head_dim/2]`.
        cache: `[2,B,T,H,head_dim]`.
    """
    own, cross, width = block.self_attn, block.cross_attn, (config.dim,)
    video = config.num_frame_per_block * config.frame_seqlen

    def heads(x: Tensor, weight: Tensor | None = None) -> Tensor:
        return (x if weight is None else rms(x, config.eps) * weight).unflatten(2, (config.num_heads, -1))

    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (block.modulation + time).unbind(2)
    h = F.layer_norm(x, width, eps=config.eps) * (1 + scale) + shift
    q = rotate_in_float64(heads(own.q(h), own.norm_q.weight), turns)
    k, v = rotate_in_float64(heads(own.k(h), own.norm_k.weight), turns), heads(own.v(h))
    kept = [
        torch.cat([past, new[:, :video]], 1)[:, -config.window * config.frame_seqlen :]
        for past, new in zip(cache.unbind(), (k, v), strict=True)
    ]
    seen = [torch.cat([frames, new[:, video:]], 1) for frames, new in zip(kept, (k, v), strict=True)]
    x = x + gate * own.o(sdpa(q, *seen).flatten(2))
    new_cache = torch.stack(kept)
    del q, k, v, kept, seen  # as on leaving upstream's attention, so that its peak memory is not overstated

    assert block.norm3 is not None
    q = heads(cross.q(block.norm3(x)), cross.norm_q.weight)
    x = x + cross.o((sdpa(q, *sources[0]) + sdpa(q, *sources[1])).flatten(2))
    h = F.layer_norm(x, width, eps=config.eps) * (1 + ffn_scale) + ffn_shift
    return x + ffn_gate * block.ffn[2](F.gelu(block.ffn[0](h), approximate="tanh")), new_cache


def cases() -> Iterator[Case]:
    medium = {"height": 8, "width": 14, "heads": 4, "words": 64, "image_tokens": 33}
    small = {"height": 1, "width": 3, "heads": 2, "words": 3, "image_tokens": 2}
    yield make_case("block", "dreamzero", CausalWanBlock(22, 40), medium, small)
