"""Waypoint's step in plain PyTorch, with SDPA and a concatenating cache: the baseline for `bench --models`.

It borrows our models' weights and none of their code. With them come the savings that need no kernel: modulation
tables, one QKV product, controller terms once a frame, and channels-last convolutions.
"""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope.models import TAEHV, Waypoint
from kinetrope.models.waypoint.config import time_stride

KeysAndValues = tuple[Tensor, Tensor]


class Past(NamedTuple):
    """What worlds at one clock remember."""

    clock: int
    cache: Sequence[KeysAndValues]  # each layer's visible keys and values, [B, heads, tokens, head_dim], oldest first
    histories: Sequence[Tensor]  # the decoder's nine, [B, C, H, W]


class _Frame(NamedTuple):
    """What all the passes of one step share."""

    control: Tensor
    cos: Tensor
    sin: Tensor
    cache: Sequence[KeysAndValues]


class PlainWaypoint:
    def __init__(self, model: Waypoint, taehv: TAEHV, frame_size: tuple[int, int]) -> None:
        self.config, self.frame_size = model.config, frame_size
        self.weights = {**model.state_dict(), **taehv.state_dict()}
        config = self.config

        def served(values: Tensor) -> Tensor:
            return values if config.exact_constants else values.bfloat16().float()

        self.sigmas = served(torch.tensor(config.scheduler_sigmas)).tolist()
        pairs = config.head_dim // 8
        top = config.rope_nyquist_frac * min(config.height, config.width) / 2
        space = served(math.pi * torch.linspace(1, top, math.ceil(pairs / 2)))[torch.arange(pairs) // 2]
        time = served(config.rope_theta ** (-torch.arange(pairs) / pairs)).repeat_interleave(2)
        token = torch.arange(config.tokens_per_frame)[:, None]
        x = (2 * (token % config.width) + 1) / config.width - 1
        y = (2 * (token // config.width) + 1) / config.height - 1
        self.space_angles = torch.cat([x * space, y * space], 1).to(model.device)
        self.time_freqs = time.expand(len(token), -1).to(model.device)

    def compiled(self) -> "PlainWaypoint":
        """Each kind of pass is one graph. Unrolling all five would compile the same layers five times."""
        twin = copy.copy(self)
        for name in ("velocity", "commit", "decode"):
            setattr(twin, name, torch.compile(getattr(self, name), dynamic=False, fullgraph=True))
        return twin

    def step(self, past: Past, controls: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Past]:
        """The next latents, their frames as uint8 `[B, 4, H, W, 3]`, and the past of the step after."""
        tables, heads = self.weights["modulation"], self.weights["head_modulation"]
        angles = torch.cat([self.space_angles, past.clock * time_stride(self.config) * self.time_freqs], 1)
        control = self._linear("ctrl_proj", _rms(self._mlp("ctrl_emb", controls.to(tables.dtype))))[:, None]
        frame = _Frame(control, angles.cos(), angles.sin(), past.cache)
        x = noise.to(tables.dtype)
        for level, (sigma, next_sigma) in enumerate(zip(self.sigmas, self.sigmas[1:], strict=False)):
            velocity = self.velocity(x, tables[level], heads[level], frame)
            x = (x.float() + (next_sigma - sigma) * velocity.float()).to(x.dtype)
        joined = self.commit(x, tables[-1], frame)
        cache = [self._evict(layer, past.clock, *pair) for layer, pair in enumerate(joined)]
        frames, histories = self.decode(x, past.histories)
        return x, frames, Past(past.clock + 1, cache, histories)

    def velocity(self, z: Tensor, table: Tensor, head: Tensor, frame: _Frame) -> Tensor:
        h, _ = self._layers(z, table, frame, keep=False)
        patches = F.linear(F.silu(_modulate(h, *head)), *self._weight_and_bias("unpatchify"))
        patches = patches.view(len(z), self.config.height, self.config.width, -1, *self.config.patch)
        return patches.permute(0, 3, 1, 4, 2, 5).reshape(z.shape)

    def commit(self, z: Tensor, table: Tensor, frame: _Frame) -> list[KeysAndValues]:
        """The cache with this frame at its end."""
        return self._layers(z, table, frame, keep=True)[1]

    def decode(self, latents: Tensor, histories: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        batch = len(latents)
        kept: list[Tensor] = []
        x = (3 * torch.tanh(latents / 3)).contiguous(memory_format=torch.channels_last)
        x = self._conv("1", x).relu()
        for first, steps in ((3, 1), (9, 2), (15, 2)):
            for n in range(first, first + 3):
                clips = x.permute(0, 2, 3, 1).unflatten(0, (batch, -1))
                before = torch.cat([histories[len(kept)].permute(0, 2, 3, 1)[:, None], clips[:, :-1]], 1)
                kept.append(clips[:, -1].permute(0, 3, 1, 2))
                y = self._conv(f"{n}.conv.0", torch.cat([x, before.flatten(0, 1).permute(0, 3, 1, 2)], 1)).relu()
                x = (x + self._conv(f"{n}.conv.4", self._conv(f"{n}.conv.2", y).relu())).relu()
            grown = self._conv(f"{first + 4}.conv", F.interpolate(x, scale_factor=2.0))
            x = grown.unflatten(1, (steps, -1)).permute(0, 1, 3, 4, 2).flatten(0, 1).permute(0, 3, 1, 2)
            x = self._conv(f"{first + 5}", x)
        rgb = F.pixel_shuffle(self._conv("22", x.relu()), 2).clamp(0, 1)
        rgb = F.interpolate(rgb, self.frame_size, mode="bilinear").clamp(0, 1)
        return (rgb * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous().unflatten(0, (batch, 4)), kept

    def _layers(self, z: Tensor, table: Tensor, frame: _Frame, keep: bool) -> tuple[Tensor, list[KeysAndValues]]:
        config, joined = self.config, []
        patches = z.view(len(z), -1, config.height, config.patch[0], config.width, config.patch[1])
        h = self._linear("patchify", patches.permute(0, 2, 4, 1, 3, 5).reshape(len(z), config.tokens_per_frame, -1))
        controls = iter(frame.control.split(config.d_model, -1))
        for i, (past_k, past_v) in enumerate(frame.cache):
            attn_scale, attn_shift, attn_gate, mlp_scale, mlp_shift, mlp_gate = table[i]
            qkv = self._linear(f"blocks.{i}.attn.qkv_proj", _modulate(h, attn_scale, attn_shift))
            heads = qkv.unflatten(-1, (-1, config.head_dim)).transpose(1, 2)
            q, k, v = heads.split([config.n_heads, config.n_kv_heads, config.n_kv_heads], 1)
            if i == 0:
                first_v = v
            v = torch.lerp(v, first_v, self.weights[f"blocks.{i}.attn.v_lamb"])
            q, k = _rotate(_rms(q), frame.cos, frame.sin), _rotate(_rms(k), frame.cos, frame.sin)
            k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
            if keep:
                joined.append((k, v))
            attended = F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)
            h = h + attn_gate * self._linear(f"blocks.{i}.attn.out_proj", attended)
            if i % config.ctrl_conditioning_period == 0:
                hidden = self._linear(f"blocks.{i}.fusion.fc1", _rms(h)) + next(controls)
                h = h + self._linear(f"blocks.{i}.fusion.fc2", F.silu(hidden))
            h = h + mlp_gate * self._mlp(f"blocks.{i}.mlp", _modulate(h, mlp_scale, mlp_shift))
        return h, joined

    def _evict(self, layer: int, clock: int, k: Tensor, v: Tensor) -> KeysAndValues:
        """What the frame after `clock` sees of a cache that ends with frame `clock`. Views, so that it is free."""
        window, dilation = self.config.window(layer)
        tokens = self.config.tokens_per_frame
        end = k.shape[2] - (tokens if clock % dilation else 0)
        seen = sum(frame % dilation == 0 for frame in range(max(clock + 2 - window, 0), clock + 1))
        return k[:, :, end - seen * tokens : end], v[:, :, end - seen * tokens : end]

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"])

    def _mlp(self, name: str, x: Tensor) -> Tensor:
        return self._linear(f"{name}.fc2", F.silu(self._linear(f"{name}.fc1", x)))

    def _conv(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self._weight_and_bias(f"decoder.{name}")
        return F.conv2d(x, weight, bias, padding=weight.shape[-1] // 2)

    def _weight_and_bias(self, name: str) -> tuple[Tensor, Tensor | None]:
        return self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")


def _rms(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=2.0**-23)


def _modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return _rms(x) * (1 + scale) + shift


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Pairs are read interleaved and written in halves, as upstream does."""
    even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.cat([even * cos - odd * sin, even * sin + odd * cos], -1).to(x.dtype)
