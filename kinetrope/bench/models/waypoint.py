"""One whole step of Waypoint with full rings: four denoising passes, the commit pass and decoding to uint8."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import _torch
from kinetrope.bench.peers import COMPILE, UNQUANTISED, SetUps
from kinetrope.bench.problem import Benchmark
from kinetrope.kernels.quantize.call import bits_of
from kinetrope.models import TAEHV, Waypoint, WaypointConfig
from kinetrope.models.checkpoint import load_into
from kinetrope.models.waypoint.config import rotary_freqs, time_stride
from kinetrope.models.waypoint.taehv import TIME, Grow
from kinetrope.ops import RingKV
from kinetrope.ops.ring.formula import visible_frames
from kinetrope.pipelines.waypoint.pipeline import Pipeline
from kinetrope.verify.builder import EightBits, dtype_of_bits
from kinetrope.verify.problem import Case, Filler, Workload, bytes_of, make_case

# Every ring is full, and a global layer sees 16 earlier frames, as it does in 7 steps out of 8.
CLOCK = 129

KeysAndValues = tuple[Tensor, Tensor]


class WaypointStep(Workload):
    height: int  # in tokens, as is the width
    width: int
    worlds: int = 1
    layers: int = 24
    kv_heads: int = 16  # each serves two query heads of 64 channels
    decoder_width: int = 64

    length_fields = ("height",)

    @property
    def config(self) -> WaypointConfig:
        return WaypointConfig(
            height=self.height,
            width=self.width,
            n_layers=self.layers,
            d_model=128 * self.kv_heads,
            n_heads=2 * self.kv_heads,
            n_kv_heads=self.kv_heads,
        )

    @property
    def frame_size(self) -> tuple[int, int]:
        return 45 * self.height, 40 * self.width

    @property
    def shape(self) -> str:
        height, width = self.frame_size
        return f"{self.worlds}×{self.height * self.width}×{self.config.d_model}, {self.layers} layers, {width}×{height}"

    def build(self, fill: Filler) -> Benchmark:
        config, storage = self.config, dtype_of_bits(self) if fill.rounds else None
        weights, taehv = _weights(replace(config, height=1, width=1), self.decoder_width, fill.device, fill.dtype)
        model = Waypoint(config, device="meta", dtype=fill.dtype)
        model.load_state_dict(weights, assign=True)
        plain = PlainWaypoint(model, taehv, self.frame_size)
        if storage is not None:
            model = Waypoint(config, device="meta", dtype=fill.dtype, quant=bits_of(storage))
            load_into(model, weights.__getitem__, device=fill.device)
        ours = Pipeline(model, taehv, self.worlds, self.frame_size, storage)

        histories = [layer[: self.worlds] for layer in ours.histories.decoder.layers]
        start = [fill.normal(*history.shape).relu_() for history in histories]
        cache = [_fill(ring, fill) for ring in ours.state.rings]
        past = Past(CLOCK, cache, [history.permute(0, 3, 1, 2) for history in start])
        clocks, stream_ids = [ring.clock for ring in ours.state.rings], torch.arange(self.worlds, device=fill.device)

        def step(controls: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
            # Winding back makes every call the same: a commit overwrites only a frame that it no longer sees.
            _torch.copy_each(histories, start)
            outputs = ours.step(stream_ids, controls, noise)
            _torch.subtract_from_each(clocks, 1)
            return outputs

        def baseline(runner: PlainWaypoint, controls: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
            return runner.step(past, controls, noise)[:2]

        controls = fill.normal(self.worlds, config.n_buttons + 3, dtype=torch.float32).gt(2).float()
        noise = fill.normal(self.worlds, *config.latent_shape, dtype=torch.float32)
        passes, frame_bytes = len(config.scheduler_sigmas), TIME * 3 * self.frame_size[0] * self.frame_size[1]
        # No cache holds these from one pass to the next.
        each_pass = bytes_of(*model.blocks.parameters(), cache)
        tokens, linear = config.tokens_per_frame, sum(weight.numel() for weight in model.blocks.parameters())
        pass_flops = 2 * tokens * (linear + 2 * config.d_model * sum(k.shape[2] + tokens for k, _ in cache))
        peers: SetUps = {COMPILE: lambda: partial(baseline, plain.compiled())}
        if storage is not None:
            each_pass -= sum(side.nbytes - side.numel() for pair in cache for side in pair)
            peers[UNQUANTISED] = lambda: self.build(replace(fill, rounds=False)).op
        return Benchmark(
            (controls, noise),
            step,
            partial(baseline, plain),
            least_bytes=passes * each_pass + self.worlds * frame_bytes,
            flops=self.worlds * (passes * pass_flops + _decoder_flops(taehv, config)),
            peers=peers,
            until_frames=partial(ours.show, stream_ids),
        )


class QuantizedWaypointStep(EightBits, WaypointStep):
    """Its products and its rings are both in 8 bits."""


@lru_cache(maxsize=1)
def _weights(
    config: WaypointConfig, decoder_width: int, device: torch.device, dtype: torch.dtype
) -> tuple[dict[str, Tensor], TAEHV]:
    """One set serves every frame size and number of worlds."""
    taehv = TAEHV(width=decoder_width, device=device, dtype=dtype)
    return Waypoint(config, device=device, dtype=dtype).state_dict(), taehv


def _fill(ring: RingKV, fill: Filler) -> KeysAndValues:
    """Bring a ring to `CLOCK` with random frames, and return the visible ones as the baseline keeps them."""
    slots, sizes = ring.window // ring.dilation, (ring.frame_tokens, ring.kv_heads, ring.head_dim)
    keys, values = fill.normal(2, ring.streams, slots, *sizes)
    geometry = torch.tensor([ring.window, ring.frame_tokens, ring.sink, ring.dilation])
    ring.load_state({"keys": keys, "values": values, "clock": torch.full([ring.streams], CLOCK), "geometry": geometry})
    visible = len(visible_frames(CLOCK, 1, ring.window, ring.sink, ring.dilation))
    in_halves = torch.cat([keys[..., 0::2], keys[..., 1::2]], -1)
    k, v = (side[:, -visible:].flatten(1, 2).transpose(1, 2).contiguous() for side in (in_halves, values))
    return k, v


def _decoder_flops(taehv: TAEHV, config: WaypointConfig) -> int:
    flops, positions = 0, config.latent_shape[1] * config.latent_shape[2]
    for layer in taehv.decoder:
        flops += 2 * positions * sum(weight.numel() for weight in layer.parameters() if weight.dim() == 4)
        positions *= 4 * layer.steps if isinstance(layer, Grow) else 1
    return flops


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
    """The baseline: the step in plain PyTorch, with SDPA and a concatenating cache.

    It borrows our models' weights and constants, and none of their passes. With them come the savings that need no
    kernel: modulation tables, one QKV product, controller terms once a frame, and channels-last convolutions.
    """

    def __init__(self, model: Waypoint, taehv: TAEHV, frame_size: tuple[int, int]) -> None:
        self.config, self.frame_size = model.config, frame_size
        self.weights = {**model.state_dict(), **taehv.state_dict()}
        config, self.step_sizes = self.config, model.step_sizes
        across, down, time = (freqs.float() for freqs in rotary_freqs(config))
        token = torch.arange(config.tokens_per_frame)[:, None]
        x = (2 * (token % config.width) + 1) / config.width - 1
        y = (2 * (token // config.width) + 1) / config.height - 1
        self.space_angles = torch.cat([x * across, y * down], 1).to(model.device)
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
        for level, step_size in enumerate(self.step_sizes):
            velocity = self.velocity(x, tables[level], heads[level], frame)
            x = (x.float() + step_size * velocity.float()).to(x.dtype)
        joined = self.commit(x, tables[-1], frame)
        cache = [self._evict(layer, past.clock, *pair) for layer, pair in enumerate(joined)]
        frames, histories = self.decode(x, past.histories)
        return x, frames, Past(past.clock + 1, cache, histories)

    def velocity(self, z: Tensor, table: Tensor, head: Tensor, frame: _Frame) -> Tensor:
        h, _ = self._layers(z, table, frame, keep=False)
        patches = self._linear("unpatchify", F.silu(_modulate(h, *head)))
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
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _mlp(self, name: str, x: Tensor) -> Tensor:
        return self._linear(f"{name}.fc2", F.silu(self._linear(f"{name}.fc1", x)))

    def _conv(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.weights[f"decoder.{name}.weight"], self.weights.get(f"decoder.{name}.bias")
        return F.conv2d(x, weight, bias, padding=weight.shape[-1] // 2)


def _rms(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=2.0**-23)


def _modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return _rms(x) * (1 + scale) + shift


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Pairs are read interleaved and written in halves, as upstream does."""
    even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.cat([even * cos - odd * sin, even * sin + odd * cos], -1).to(x.dtype)


def cases() -> Iterator[Case]:
    # Four layers are the fewest that have every kind: local and global, with the controller and without.
    small = {"height": 1, "width": 2, "layers": 4, "kv_heads": 1, "decoder_width": 4}
    for name, height in (("720p", 16), ("360p", 8)):
        medium = {"height": height * 3 // 8, "width": height * 3 // 4, "layers": 4, "kv_heads": 2, "decoder_width": 16}
        for worlds in (1, 2, 4, 8):
            suffix = f"-{worlds}-worlds" if worlds > 1 else ""
            yield make_case("step", f"waypoint/{name}{suffix}", WaypointStep(height, 2 * height, worlds), medium, small)
        for bits in ("int8", "fp8") if name == "720p" else ():
            yield make_case("step", f"waypoint/{name}-{bits}", QuantizedWaypointStep(16, 32, bits=bits), medium, small)
