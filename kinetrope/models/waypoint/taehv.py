"""TAEHV, the small video autoencoder: 16× in space and 4× in time, made of 2-D layers that remember one step.

Inside, a clip is `[B·steps, C, H, W]`, channels-last.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinetrope._checks import FLOATS, check_choice, check_int, check_tensor, check_type
from kinetrope.models.building import Device, placement, randomise
from kinetrope.models.checkpoint import Checkpoint, Source, check_names, load_into
from kinetrope.models.network import Network
from kinetrope.models.streams import check_streams
from kinetrope.ops import activation, pixel_shuffle, pixel_unshuffle

SPACE, TIME = 16, 4  # the first with patches of 2
VARIANTS = ("taehv1_5", "taew2_1")


class Histories:
    """One tensor `[streams + 1, H, W, C]` for each layer. The last row takes the writes of padding, whose id is −1."""

    def __init__(self, shapes: Sequence[tuple[int, int, int]], streams: int, weight: Tensor) -> None:
        # Side by side, so that a call takes one launch to read them all, and two to write them.
        self._shapes, self._sizes = list(shapes), [prod(shape) for shape in shapes]
        self._joined = weight.new_zeros(streams + 1, sum(self._sizes))

    @property
    def layers(self) -> list[Tensor]:
        return self.of_rows(slice(None))

    def of_rows(self, rows: Tensor | slice) -> list[Tensor]:
        """`[B, H, W, C]` for each layer. A tensor of rows gives a copy."""
        parts = self._joined[rows].split(self._sizes, 1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def keep(self, rows: Tensor, steps: Sequence[Tensor]) -> None:
        """The opposite, in place."""
        self._joined[rows] = torch.cat([step.detach().flatten(1) for step in steps], 1).to(self._joined.dtype)


@dataclass(frozen=True)
class TAEHVState:
    """The histories of `streams` independent videos. `TAEHV.new_state` makes one."""

    encoder: Histories
    decoder: Histories

    @property
    def streams(self) -> int:
        return len(self.decoder.layers[0]) - 1

    def reset(self, stream: int) -> None:
        for history in self._views(stream).values():
            history.zero_()

    def locate(self, latent_size: tuple[int, int], batch: int, stream_ids: Tensor | None, weight: Tensor) -> Tensor:
        """The row of the histories for each row of a batch, for a model that has this weight."""
        first = self.decoder.layers[0]
        if first.shape[1:3] != latent_size:
            raise ValueError(f"state is for latents of {list(first.shape[1:3])}, got a clip for {list(latent_size)}")
        if (first.shape[3], first.dtype, first.device) != (4 * len(weight), weight.dtype, weight.device):
            raise ValueError("state must come from this model's new_state, got one of another width, dtype or device")
        check_streams(stream_ids, batch, self.streams, first)
        if stream_ids is None:
            return torch.arange(batch, device=first.device)
        return stream_ids.clamp(-1, self.streams).long()  # both ends are the last row

    def layout(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each tensor that `read` gives."""
        return {name: (tuple(history.shape), history.dtype) for name, history in self._views(0).items()}

    def read(self, stream: int) -> dict[str, Tensor]:
        """A copy of a stream's histories, each `[H, W, C]`."""
        return {name: history.clone() for name, history in self._views(stream).items()}

    def write(self, stream: int, tensors: Mapping[str, Tensor]) -> None:
        """Put back, in place, what `read` gave."""
        for name, history in self._views(stream).items():
            history.copy_(tensors[name])

    def _views(self, stream: int) -> dict[str, Tensor]:
        check_int("stream", stream, least=0, most=self.streams - 1)
        halves = (("encoder", self.encoder), ("decoder", self.decoder))
        return {f"{name}.{i}": history[stream] for name, half in halves for i, history in enumerate(half.layers)}


def conv(inputs: int, outputs: int, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=bias)


def conv_relu(layer: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """`relu(layer(x) + residual)`. cuDNN adds no bias, so torch would take a pass over memory for each of the three."""
    pixels = F.conv2d(x, layer.weight, None, layer.stride, layer.padding).permute(0, 2, 3, 1)
    rows = None if residual is None else residual.permute(0, 2, 3, 1).flatten(0, 2).to(pixels.dtype)
    rectified = activation(pixels.flatten(0, 2), "relu", bias=layer.bias, residual=rows)
    return rectified.view(pixels.shape).permute(0, 3, 1, 2)


class Mem(nn.Module):
    """A residual block that also sees its input of one step ago."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Sequential(
            conv(2 * width, width), nn.ReLU(True), conv(width, width), nn.ReLU(True), conv(width, width)
        )

    def forward(self, x: Tensor, previous: Tensor) -> Tensor:
        first, _, second, _, third = self.conv
        return conv_relu(third, conv_relu(second, conv_relu(first, torch.cat([x, previous], 1))), x)


class Merge(nn.Module):
    """Merges `steps` consecutive steps into one."""

    def __init__(self, width: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.conv = nn.Conv2d(steps * width, width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        joined = x.unflatten(0, (-1, self.steps)).permute(0, 3, 4, 1, 2).flatten(3)
        return self.conv(joined.permute(0, 3, 1, 2))


class Grow(nn.Module):
    """Splits a step into `steps`, and then doubles the sides: the two commute, and this order costs a quarter."""

    def __init__(self, width: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.conv = nn.Conv2d(width, steps * width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        split = self.conv(x).unflatten(1, (self.steps, -1)).permute(0, 1, 3, 4, 2)
        # One copy both parts the steps and repeats the pixels.
        doubled = split[:, :, :, None, :, None].expand(-1, -1, -1, 2, -1, 2, -1)
        return doubled.reshape(-1, 2 * x.shape[2], 2 * x.shape[3], x.shape[1]).permute(0, 3, 1, 2)


class SoftClamp(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 3 * torch.tanh(x / 3)


class TAEHV(Network):
    """`taehv1_5`, with random weights unless it comes `from_pretrained`.

    `latent_channels=16, patch_size=1` is `taew2_1`, for Wan 2.1's latents, which is 8× in space where this is 16×.
    `dtype` defaults to bfloat16 on a GPU and to torch's default elsewhere.
    """

    def __init__(
        self,
        *,
        latent_channels: int = 32,
        width: int = 64,
        device: Device = None,
        dtype: torch.dtype | None = None,
        patch_size: int = 2,
    ) -> None:
        super().__init__()
        check_int("latent_channels", latent_channels, least=1)
        check_int("width", width, least=1)
        check_int("patch_size", patch_size, least=1, most=2)
        self.latent_channels, self.width, self.patch_size = latent_channels, width, patch_size
        with torch.device("meta"):
            self.encoder = nn.Sequential(conv(3 * patch_size**2, width), nn.ReLU(True))
            for steps in (2, 2, 1):
                self.encoder.extend([Merge(width, steps), conv(width, width, stride=2, bias=False)])
                self.encoder.extend(Mem(width) for _ in range(3))
            self.encoder.append(conv(width, latent_channels))

            self.decoder = nn.Sequential(SoftClamp(), conv(latent_channels, 4 * width), nn.ReLU(True))
            for wide, narrow, steps in ((4 * width, 2 * width, 1), (2 * width, width, 2), (width, width, 2)):
                self.decoder.extend(Mem(wide) for _ in range(3))
                # The identity stands where the file's numbering has the upsampling.
                self.decoder.extend([nn.Identity(), Grow(wide, steps), conv(wide, narrow, bias=False)])
            self.decoder.extend([nn.ReLU(True), conv(width, 3 * patch_size**2)])
        randomise(self, device, dtype)
        for weight in self.parameters():
            if weight.dim() == 4:
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        # So that random pixels lie around mid-grey, where the clamp hides nothing.
        self.get_parameter("decoder.22.weight").mul_(0.125)
        self.get_parameter("decoder.22.bias").add_(0.5)

    @classmethod
    def from_pretrained(
        cls,
        hub_name_or_folder: Source,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        revision: str | None = None,
        variant: str | None = None,
    ) -> Self:
        """Load a `.pth` or `.safetensors` file: one that is named, or a `variant`'s in a hub repository or a folder.

        The variants are "taehv1_5" and "taew2_1". By default it is the first that is there.
        """
        check_choice("variant", variant, (None, *VARIANTS))
        device, dtype = placement(device, dtype)
        folder, file = os.path.split(os.path.expanduser(hub_name_or_folder))
        if file.endswith((".pth", ".safetensors")) and os.path.isfile(os.path.join(folder, file)):
            tensors = Checkpoint(folder or ".").tensors(file)
        else:
            forms = ("{}.pth", "{}.safetensors", "safetensors/{}.safetensors")
            files = [form.format(name) for name in ([variant] if variant else VARIANTS) for form in forms]
            tensors = Checkpoint(hub_name_or_folder, revision).tensors(*files)
        names = cls(device="meta").state_dict().keys()
        check_names("TAEHV", names - set(tensors), set(tensors) - names)
        latent_channels, width = tensors.shape("encoder.17.weight")[:2]
        patch_size = 1 if tensors.shape("decoder.22.bias") == (3,) else 2
        model = cls(latent_channels=latent_channels, width=width, device="meta", dtype=dtype, patch_size=patch_size)
        # A file made for more steps than a Grow takes has extra rows in front.
        rows = {f"{n}.conv.weight": m.conv.out_channels for n, m in model.named_modules() if isinstance(m, Grow)}
        load_into(model, lambda entry: tensors[entry][-rows.get(entry, 0) :], device=device)
        return model

    def new_state(self, latent_size: tuple[int, int], streams: int = 1) -> TAEHVState:
        """Zero histories for `streams` videos whose latents have this height and width."""
        height, width = latent_size
        for name, size in (("latent_size", height), ("latent_size", width), ("streams", streams)):
            check_int(name, size, least=1)
        encoder = [(zoom * height, zoom * width, self.width) for zoom in (4, 2, 1) for _ in range(3)]
        decoder = [(zoom * height, zoom * width, 4 * self.width // zoom) for zoom in (1, 2, 4) for _ in range(3)]
        return TAEHVState(*(Histories(shapes, streams, self._first_weight) for shapes in (encoder, decoder)))

    def encode(self, frames: Tensor, *, state: TAEHVState | None = None, stream_ids: Tensor | None = None) -> Tensor:
        """RGB in [0, 1], `[B, 4n, 3, 16h, 16w]`, to latents `[B, n, latent_channels, h, w]`.

        With a `state` the frames continue its streams, whose histories advance. Without one they are a whole clip,
        whose last frame is repeated up to a multiple of 4.
        """
        self._check_clip("frames", frames, 3, state, stream_ids)
        space = SPACE * self.patch_size // 2
        if frames.shape[3] % space or frames.shape[4] % space:
            raise ValueError(f"frames must have sides that are multiples of {space}, got {list(frames.shape[3:])}")
        size = (frames.shape[3] // space, frames.shape[4] // space)
        if lacking := -frames.shape[1] % TIME:
            if state is not None:
                raise ValueError(f"frames must continue a stream {TIME} at a time, got {frames.shape[1]}")
            frames = torch.cat([frames, *[frames[:, -1:]] * lacking], 1)
        state = self.new_state(size, len(frames)) if state is None else state
        rows = state.locate(size, len(frames), stream_ids, self._first_weight)
        x = _run(self.encoder, pixel_unshuffle(self._fold(frames), self.patch_size), state.encoder, rows)
        return x.unflatten(0, (len(frames), -1))

    def decode(self, latents: Tensor, *, state: TAEHVState | None = None, stream_ids: Tensor | None = None) -> Tensor:
        """Latents `[B, n, latent_channels, h, w]` to RGB in [0, 1], `[B, 4n, 3, 16h, 16w]`.

        With a `state` the latents continue its streams, whose histories advance. Without one they are a whole clip,
        and its first 3 frames, which the decoder makes with no past, are dropped.
        """
        self._check_clip("latents", latents, self.latent_channels, state, stream_ids)
        size = (latents.shape[3], latents.shape[4])
        if state is None:
            return self.decode(latents, state=self.new_state(size, len(latents)))[:, TIME - 1 :]
        rows = state.locate(size, len(latents), stream_ids, self._first_weight)
        x = _run(self.decoder, self._fold(latents), state.decoder, rows)
        return pixel_shuffle(x, self.patch_size).clamp(0, 1).unflatten(0, (len(latents), -1))

    def _fold(self, clip: Tensor) -> Tensor:
        return clip.flatten(0, 1).to(self.dtype).contiguous(memory_format=torch.channels_last)

    def _check_clip(
        self, name: str, clip: Tensor, channels: int, state: TAEHVState | None, stream_ids: Tensor | None
    ) -> None:
        check_tensor(name, clip, FLOATS, "B,steps,C,H,W", beside=("the model", self._first_weight))
        if clip.shape[2] != channels or clip.numel() == 0:
            raise ValueError(f"{name} must have {channels} channels and no empty axis, got shape {list(clip.shape)}")
        if state is not None or stream_ids is not None:
            check_type("state", state, TAEHVState, "come from TAEHV.new_state")


def _run(layers: nn.Sequential, x: Tensor, histories: Histories, rows: Tensor) -> Tensor:
    before = histories.of_rows(rows)
    last_steps: list[Tensor] = []
    for layer in layers:
        if isinstance(layer, Mem):
            clips, late = x.permute(0, 2, 3, 1).unflatten(0, (len(rows), -1)), before[len(last_steps)]
            if clips.shape[1] > 1:
                late = torch.cat([late[:, None], clips[:, :-1]], 1).flatten(0, 1)
            # A view would keep the whole of a long clip in memory.
            last_steps.append(clips[:, -1].clone() if clips.shape[1] > TIME else clips[:, -1])
            x = layer(x, late.permute(0, 3, 1, 2))
        else:
            x = layer(x)
    histories.keep(rows, last_steps)
    return x
