"""One of CausalWan's layers: self-attention over a ring, cross-attention to the prompt, and an MLP."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from kinetrope import ops
from kinetrope._torch import has_hooks
from kinetrope.models.causal_wan.config import CausalWanConfig, VideoSettings
from kinetrope.models.parallel import mean_squares
from kinetrope.models.quantized import takes
from kinetrope.models.residual import Residual
from kinetrope.models.tokens import TokenShare

PromptKV = tuple[tuple[Tensor, Tensor], ...]  # the keys and values of the text and, for i2v, of the image


class Prompt(NamedTuple):
    """Embedded, for a block that is to make its `PromptKV` itself."""

    text: Tensor
    image: Tensor | None


class PassInputs(NamedTuple):
    """What all the layers of one pass share."""

    time: Tensor  # [rows, 6, D], a row for each timestep given
    row: Tensor  # [B, tokens], each token's row of `time`
    cos: Tensor
    sin: Tensor
    registers: int  # the action and state tokens, which follow the video and are never cached
    stream_ids: Tensor | None = None
    commit: bool = False
    to_sinks: tuple[Tensor, Tensor] | None = None  # the rotation from q to `sink_q`
    new_sinks: int | None = None  # in a re-cache, which sees no past: the leading tokens that replace the sinks
    at: Tensor | None = None  # a copy of the clocks, for a backward that runs when they have moved on
    clip: VideoSettings | None = None  # in a pass over a whole clip, which has no ring
    share: TokenShare = TokenShare()


class TanhGELU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.aten.gelu_(x, approximate="tanh")  # in place, since this is a layer's largest tensor


class FeedForward(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        if len(self) == 3 and _is_stock(self[0], nn.Linear) and _is_stock(self[1], TanhGELU):
            up, _, down = self
            return down(ops.linear_gelu(input, cast(Tensor, up.weight), cast(Tensor, up.bias)))
        return super().forward(input)


def refuse_rounded(what: str, x: Tensor) -> None:
    if x.is_floating_point() and x.itemsize < 4:
        raise ValueError(f"{what} came as {x.dtype}: give FSDP's MixedPrecisionPolicy cast_forward_inputs=False")


def _is_stock(layer: nn.Module, kind: type) -> bool:
    """Whether skipping its call skips nothing else, such as an adapter, a hook or sharding's collectives."""
    return type(layer) is kind and not has_hooks(layer) and "forward" not in vars(layer)


class QKNorm(nn.Module):
    """The RMS norm of `[B,S,H,D]`. It spans all of a token's heads, and so all ranks of a sharded model.

    Without `qk_norm` it has no weight and normalises nothing.
    """

    def __init__(self, config: CausalWanConfig) -> None:
        super().__init__()
        self.eps = config.eps
        self.weight = nn.Parameter(torch.empty(config.dim)) if config.qk_norm else None
        self.mesh: DeviceMesh | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.weight is None:
            return x
        if self.mesh is None:
            return ops.adaln(x.flatten(2), norm="rms", weight=self.weight, eps=self.eps).view(x.shape)
        # `rope` is the op that takes a mean square from outside. With no angles it only normalises.
        none, (mean,) = x.new_empty(x.shape[1], 0), mean_squares(self.mesh, x)
        return ops.rope(x, None, none, none, norm="token", q_weight=self.weight, eps=self.eps, q_mean_square=mean)[0]


class Attention(nn.Module):
    def __init__(self, config: CausalWanConfig) -> None:
        super().__init__()
        self.head_dim, self.frame_tokens = config.head_dim, config.frame_seqlen
        self.q, self.k, self.v, self.o = (nn.Linear(config.dim, config.dim) for _ in range(4))
        self.norm_q, self.norm_k = QKNorm(config), QKNorm(config)

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, self.head_dim))


class SelfAttention(Attention):
    def forward(self, x: Tensor, ring: ops.RingKV | None, common: PassInputs) -> Tensor:
        q, k = self._normalise_and_rotate(self.heads(self.q(x)), self.heads(self.k(x)), common.cos, common.sin)
        q, k, v = common.share.to_heads(q, k, self.heads(self.v(x)))
        return self.o(common.share.to_tokens(self._attend(q, k, v, ring, common)).flatten(2))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, ring: ops.RingKV | None, common: PassInputs) -> Tensor:
        if ring is not None and common.new_sinks is not None:
            self._recache(k, v, ring, common.new_sinks, common)
            return ops.attention(q, k, v)
        sink_q = None if common.to_sinks is None else ops.rope(q, None, *common.to_sinks, interleaved=True)[0]
        if ring is None:
            return self._attend_in_clip(q, k, v, sink_q, cast(VideoSettings, common.clip))
        ids = common.stream_ids
        attended = ops.ring_attention(
            q, k, v, ring, extra=common.registers, stream_ids=ids, at=common.at, sink_q=sink_q
        )
        if common.commit:
            video = v.shape[1] - common.registers
            ring.append(k[:, :video], v[:, :video], stream_ids=ids)
        return attended

    def _attend_in_clip(self, q: Tensor, k: Tensor, v: Tensor, sink_q: Tensor | None, clip: VideoSettings) -> Tensor:
        chunk, window, sink = (frames * self.frame_tokens for frames in (clip.chunk_frames, clip.window, clip.sink))
        if sink_q is None:
            return ops.attention(q, k, v, causal_block=chunk, window=window, sink=sink)
        # The chunks that end inside the first window see the sinks where they are. Later ones take them with `sink_q`.
        early = window // chunk * chunk
        first = ops.attention(q[:, :early], k[:, :early], v[:, :early], causal_block=chunk)
        sinks = ops.attention(sink_q[:, early:], k[:, :sink], v[:, :sink], return_lse=True)
        recent = ops.attention(q[:, early:], k, v, causal_block=chunk, window=window - sink, return_lse=True)
        return torch.cat([first, ops.merge_attention([sinks[0], recent[0]], [sinks[1], recent[1]])[0]], 1)

    def _normalise_and_rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        of_q, of_k = self.norm_q, self.norm_k
        if of_q.weight is None:
            return ops.rope(q, k, cos, sin, interleaved=True)
        q_mean, k_mean = (None, None) if of_q.mesh is None else mean_squares(of_q.mesh, q, k)
        norm: dict[str, Any] = {"norm": "token", "q_weight": of_q.weight, "k_weight": of_k.weight, "eps": of_q.eps}
        return ops.rope(q, k, cos, sin, interleaved=True, q_mean_square=q_mean, k_mean_square=k_mean, **norm)

    @staticmethod
    def _recache(k: Tensor, v: Tensor, ring: ops.RingKV, sinks: int, common: PassInputs) -> None:
        if sinks:
            first = k[:, :sinks]
            if common.to_sinks is not None:  # sinks that move are held at the video's first positions
                first = ops.rope(first, None, *(table[:, :sinks] for table in common.to_sinks), interleaved=True)[0]
            ring.write_sinks(first, v[:, :sinks], stream_ids=common.stream_ids)
        ring.append(k[:, sinks:], v[:, sinks:], stream_ids=common.stream_ids)


class CrossAttention(Attention):
    def __init__(self, config: CausalWanConfig) -> None:
        super().__init__(config)
        if config.model_type == "i2v":
            self.k_img, self.v_img = nn.Linear(config.dim, config.dim), nn.Linear(config.dim, config.dim)
            self.norm_k_img = QKNorm(config)

    def sources(self, text: Tensor, image: Tensor | None) -> PromptKV:
        of_text = self.norm_k(self.heads(self.k(text))), self.heads(self.v(text))
        if image is None:
            return (of_text,)
        return of_text, (self.norm_k_img(self.heads(self.k_img(image))), self.heads(self.v_img(image)))

    def forward(self, x: Tensor, sources: PromptKV | Prompt) -> Tensor:
        sources = self.sources(*sources) if isinstance(sources, Prompt) else sources
        q = self.norm_q(self.heads(self.q(x)))
        first, *others = (ops.attention(q, k, v) for k, v in sources)  # each has a softmax of its own
        return self.o(sum(others, first).flatten(2))


class Block(nn.Module):
    def __init__(self, config: CausalWanConfig) -> None:
        super().__init__()
        self.eps = config.eps
        self.modulation = nn.Parameter(torch.empty(1, 6, config.dim))
        self.self_attn = SelfAttention(config)
        self.norm3 = nn.LayerNorm(config.dim, config.eps) if config.cross_attn_norm else None
        self.cross_attn = CrossAttention(config)
        self.ffn = FeedForward(nn.Linear(config.dim, config.ffn_dim), TanhGELU(), nn.Linear(config.ffn_dim, config.dim))

    def forward(
        self, residual: Residual, ring: ops.RingKV | None, sources: PromptKV | Prompt, common: PassInputs
    ) -> Residual:
        refuse_rounded("RoPE's tables", common.cos)
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.modulation + common.time).unbind(1)
        eight_bits = takes(self.self_attn.q)
        norm: dict[str, Any] = {"index": common.row, "eps": self.eps, "quantize": eight_bits}
        h, x = residual.normed(scale, shift, **norm)
        x = self.self_attn(x, ring, common)
        if self.norm3 is None:
            h = x = ops.gated_residual(h, x, gate, index=common.row)
        else:
            h, x = ops.residual_adaln(h, x, gate, weight=self.norm3.weight, bias=self.norm3.bias, **norm)
        h, x = ops.residual_adaln(h, self.cross_attn(x, sources), None, ffn_scale, ffn_shift, **norm)
        if eight_bits is None:
            return Residual(h, self.ffn(x), ffn_gate)
        up, _, down = self.ffn
        return Residual(h, down(ops.activation(up(x), "gelu_tanh", quantize=eight_bits)), ffn_gate)
