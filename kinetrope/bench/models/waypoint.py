"""One whole step of Waypoint with full rings: four denoising passes, the commit pass and decoding to uint8."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from kinetrope import _torch
from kinetrope.bench.models.plain_waypoint import KeysAndValues, Past, PlainWaypoint
from kinetrope.bench.peers import COMPILE, UNQUANTISED, SetUps
from kinetrope.bench.problem import Benchmark
from kinetrope.kernels.quantize.call import bits_of
from kinetrope.models import TAEHV, Waypoint, WaypointConfig
from kinetrope.models.checkpoint import load_into
from kinetrope.models.waypoint.taehv import TIME, Grow
from kinetrope.ops import RingKV
from kinetrope.ops.ring.formula import visible_frames
from kinetrope.pipelines.waypoint.pipeline import Pipeline
from kinetrope.verify.builder import EightBits, dtype_of_bits
from kinetrope.verify.problem import Case, Filler, Workload, bytes_of, make_case

# Every ring is full, and a global layer sees 16 earlier frames, as it does in 7 steps out of 8.
CLOCK = 129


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
            load_into(model, weights.__getitem__, device=fill.device, dtype=None)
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
        peers: SetUps = {COMPILE: lambda: partial(baseline, plain.compiled())}
        if storage is not None:
            each_pass -= sum(side.nbytes - side.numel() for pair in cache for side in pair)
            peers[UNQUANTISED] = lambda: self.build(replace(fill, rounds=False)).op
        return Benchmark(
            (controls, noise),
            step,
            partial(baseline, plain),
            least_bytes=passes * each_pass + self.worlds * frame_bytes,
            flops=self.worlds * (passes * _pass_flops(model, cache) + _decoder_flops(taehv, config)),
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


def _pass_flops(model: Waypoint, cache: list[KeysAndValues]) -> int:
    tokens, width = model.config.tokens_per_frame, model.config.d_model
    linear = sum(weight.numel() for weight in model.blocks.parameters())
    return 2 * tokens * (linear + 2 * width * sum(k.shape[2] + tokens for k, _ in cache))


def _decoder_flops(taehv: TAEHV, config: WaypointConfig) -> int:
    flops, positions = 0, config.latent_shape[1] * config.latent_shape[2]
    for layer in taehv.decoder:
        flops += 2 * positions * sum(weight.numel() for weight in layer.parameters() if weight.dim() == 4)
        positions *= 4 * layer.steps if isinstance(layer, Grow) else 1
    return flops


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
