"""The networks around Wan's transformer: UMT5, from prompts to context, and the decoders, from latents to pixels."""

import html
from collections.abc import Sequence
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


def decode_chunk(decoder: Any, latents: Tensor, history: Any) -> tuple[Tensor, Any]:
    """`[1,C,n,h,w]` to RGB in [0, 1], `[1,frames,3,H,W]`, and the history with which the next chunk joins on.

    Without a history a video begins. Its first latent gives 1 frame, and each later one 4.
    """
    if not isinstance(decoder, TAEHV):
        return _decode_with_vae(decoder, latents, history)
    state = history or decoder.new_state((latents.shape[3], latents.shape[4]))
    rgb = decoder.decode(latents.transpose(1, 2).to(decoder.device), state=state)
    return rgb if history else rgb[:, TIME - 1 :], state


def _decode_with_vae(vae: Any, latents: Tensor, history: list[Any] | None) -> tuple[Tensor, list[Any]]:
    """The VAE's own `decode` forgets its history at every call."""
    history, frames = history or [None for layer in vae.decoder.modules() if isinstance(layer, nn.Conv3d)], []
    statistics = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device="cpu")
    mean, deviation = statistics.to(vae.device, non_blocking=True)[..., None, None, None]
    for latent in vae.post_quant_conv((latents.to(vae.device) * deviation + mean).to(vae.dtype)).split(1, 2):
        frames.append(vae.decoder(latent, feat_cache=history, feat_idx=[0], first_chunk=history[0] is None))
    return (torch.cat(frames, 2).transpose(1, 2).float().clamp(-1, 1) + 1) / 2, history
