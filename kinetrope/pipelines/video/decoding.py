"""Latents to pixels, a chunk at a time. Each decoder carries its history, so the chunks join as one clip would."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kinetrope import _torch
from kinetrope.models.building import Device, placement
from kinetrope.models.checkpoint import Source
from kinetrope.models.waypoint.taehv import TAEHV, TIME
from kinetrope.pipelines.video.text import WAN, network_of, require

Decode = Callable[[Tensor], Tensor]  # `[1,C,n,h,w]` to RGB in [0, 1], `[1,frames,3,H,W]`


def load_wan_vae(source: Source = WAN, *, device: Device = None, dtype: torch.dtype | None = None) -> nn.Module:
    require("diffusers")
    from diffusers import AutoencoderKLWan

    return network_of(source, "vae", AutoencoderKLWan, *placement(device, dtype))


def check_decoder(decoder: Any, channels: int) -> None:
    if isinstance(decoder, TAEHV):
        found = decoder.latent_channels, decoder.patch_size
    elif any(cls.__name__ == "AutoencoderKLWan" for cls in type(_torch.uncompiled(decoder)).__mro__):
        found = decoder.config.z_dim, decoder.config.patch_size or 1
    else:
        raise TypeError(f"decoder must be a TAEHV or diffusers' AutoencoderKLWan, got {type(decoder).__name__}")
    if found != (channels, 1):
        raise ValueError(
            f"decoder must be for Wan 2.1's latents, as taew2_1 is, with {channels} channels and 8× in space, "
            f"got {found[0]} channels and {8 * found[1]}×"
        )


def start_decoding(decoder: Any, latent_size: tuple[int, int]) -> Decode:
    """For one video. Its first latent gives 1 frame, and each later one 4."""
    return _TinyDecoding(decoder, latent_size) if isinstance(decoder, TAEHV) else _WanDecoding(decoder)


class _TinyDecoding:
    def __init__(self, taehv: TAEHV, latent_size: tuple[int, int]) -> None:
        self._taehv, self._state, self._dropped = taehv, taehv.new_state(latent_size), TIME - 1

    def __call__(self, latents: Tensor) -> Tensor:
        dropped, self._dropped = self._dropped, 0
        return self._taehv.decode(latents.transpose(1, 2).to(self._taehv.device), state=self._state)[:, dropped:]


class _WanDecoding:
    """The VAE's own `decode` forgets its history at every call."""

    def __init__(self, vae: Any) -> None:
        self._vae, self._is_first = vae, True
        self._history = [None for layer in vae.decoder.modules() if isinstance(layer, nn.Conv3d)]
        statistics = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=vae.device)
        self._mean, self._deviation = statistics[..., None, None, None]

    def __call__(self, latents: Tensor) -> Tensor:
        vae, frames = self._vae, []
        latents = (latents.to(vae.device) * self._deviation + self._mean).to(vae.dtype)
        for latent in vae.post_quant_conv(latents).split(1, 2):
            frames.append(vae.decoder(latent, feat_cache=self._history, feat_idx=[0], first_chunk=self._is_first))
            self._is_first = False
        return (torch.cat(frames, 2).transpose(1, 2).float().clamp(-1, 1) + 1) / 2
