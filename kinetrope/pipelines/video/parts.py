"""The networks around Wan's transformer: UMT5, from prompts to context, and the decoders, from latents to pixels."""

import html
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, Self

import torch
from torch import Tensor, nn

from kinetrope import _torch
from kinetrope.models.building import Device, placement
from kinetrope.models.checkpoint import Checkpoint, Source, check_names, hub_errors
from kinetrope.models.waypoint.taehv import TAEHV, TIME

WAN = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
MOST_CHARACTERS = 100_000

Decode = Callable[[Tensor], Tensor]  # `[1,C,n,h,w]` to RGB in [0, 1], `[1,frames,3,H,W]`


def require(*libraries: str) -> None:
    if missing := [name for name in libraries if find_spec(name) is None]:
        raise ImportError(f"text-to-video needs {' and '.join(missing)}: pip install {' '.join(missing)}")


def part_of(source: Source, part: str, loader: Any, config: str = "config.json", **options: Any) -> Any:
    """One subfolder of a diffusers pipeline. Its config is fetched first, for our own errors if it is missing."""
    checkpoint = Checkpoint(source)
    found = checkpoint.path(f"{part}/{config}")
    with hub_errors(checkpoint.name, part):
        folder = found.parent.parent if checkpoint.is_folder else source
        return loader.from_pretrained(folder, subfolder=part, **options)


def network_of(source: Source, part: str, loader: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Those libraries only warn of a weight that they leave random, and of a scale that they leave out."""
    network, report = part_of(source, part, loader, dtype=dtype, output_loading_info=True)
    beside = [name for name in report["unexpected_keys"] if hasattr(network, name.partition(".")[0])]
    check_names(loader.__name__, report["missing_keys"], beside)
    return network.to(device)


class TextEncoder:
    """A tokenizer and a `UMT5EncoderModel`."""

    def __init__(self, tokenizer: Any, model: Any) -> None:
        require("ftfy")
        self.tokenizer, self.model = tokenizer, model

    @classmethod
    def from_pretrained(cls, source: Source = WAN, *, device: Device = None, dtype: torch.dtype | None = None) -> Self:
        """From the `tokenizer` and `text_encoder` of a diffusers pipeline."""
        require("transformers", "ftfy")
        from transformers import AutoTokenizer, UMT5EncoderModel

        device, dtype = placement(device, dtype)
        tokenizer = part_of(source, "tokenizer", AutoTokenizer, "tokenizer_config.json")
        dtype = torch.bfloat16 if dtype is torch.float16 else dtype  # T5 overflows float16
        return cls(tokenizer, network_of(source, "text_encoder", UMT5EncoderModel, device, dtype))

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str], length: int) -> Tensor:
        """`[B, length, width]`, with zeros past each prompt's end. A longer prompt is refused, never cut."""
        tokens = self.tokenizer([_clean(prompt) for prompt in prompts], padding=True, padding_side="right")
        ids, mask = (torch.tensor(tokens[name], device=self.model.device) for name in ("input_ids", "attention_mask"))
        if ids.shape[1] > length:
            raise ValueError(f"a prompt has {ids.shape[1]} tokens, and the model's limit is {length}: shorten it")
        context = self.model(input_ids=ids, attention_mask=mask).last_hidden_state.masked_fill(mask[..., None] == 0, 0)
        return torch.nn.functional.pad(context, (0, 0, 0, length - ids.shape[1]))


def _clean(prompt: str) -> str:
    """As the prompts that Wan was trained on were."""
    import ftfy

    if len(prompt) > MOST_CHARACTERS:
        raise ValueError(f"a prompt has {len(prompt):,} characters, far more than the model can read: shorten it")
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise ValueError("the prompt is not valid UTF-8")
    return " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())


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
    """For one video, whose chunks join as one clip would. Its first latent gives 1 frame, and each later one 4."""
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
