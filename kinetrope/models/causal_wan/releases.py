"""The text-to-video models that were distilled from Wan2.1-T2V-1.3B. Their files hold no config, so it is here.

A model that somebody has trained further is one of them in another file: a trainer's, or that of `save`.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import torch

from kinetrope._checks import check_choice, check_number
from kinetrope._files import to_json, write_atomically, write_tensors
from kinetrope.models.causal_wan.config import FOUR_STEPS, SELF_FORCING, CausalWanConfig, VideoSettings
from kinetrope.models.causal_wan.weights import Weights, policy_weights
from kinetrope.models.checkpoint import Checkpoint, Source
from kinetrope.models.configs import from_file, read_config, refuse_unknown, section

WAN_1_3B = CausalWanConfig(
    model_type="t2v",
    dim=1536,
    num_heads=12,
    ffn_dim=8960,
    num_layers=30,
    in_dim=16,
    frame_seqlen=1560,
    max_chunk_size=-1,
    num_frame_per_block=3,
    num_action_per_block=0,
)


@dataclass(frozen=True)
class Release:
    hub_name: str
    file: str
    key: str
    settings: VideoSettings
    lora: str | None = None


_FRAMEWISE = replace(SELF_FORCING, chunk_frames=1)
_CAUSAL_FORCING = "zhuhz22/Causal-Forcing"
RELEASES = {
    "self-forcing": Release("gdhe17/Self-Forcing", "checkpoints/self_forcing_dmd.pt", "generator_ema", SELF_FORCING),
    "longlive": Release(
        "Efficient-Large-Model/LongLive-1.3B",
        "models/longlive_base.pt",
        "generator",
        replace(SELF_FORCING, window=12, sink=3),
        lora="models/lora.pt",
    ),
    "chunkwise": Release(_CAUSAL_FORCING, "chunkwise/causal_forcing.pt", "generator", SELF_FORCING),
    "longvideo": Release(_CAUSAL_FORCING, "chunkwise/longvideo.pt", "generator_ema", replace(SELF_FORCING, sink=3)),
    "framewise": Release(_CAUSAL_FORCING, "framewise/causal_forcing.pt", "generator_ema", _FRAMEWISE),
    **{
        name: Release(
            _CAUSAL_FORCING,
            f"causal-forcing++/{name}.pt",
            "generator_ema",
            replace(_FRAMEWISE, steps=steps, first_steps=FOUR_STEPS),
        )
        for name, steps in (("framewise-2step", (1000, 500)), ("framewise-1step", (1000,)))
    },
}
FORMAT, VERSION = "kinetrope-causal-wan", 1
_SAVED, _TRAINED = "model.safetensors", "model.pt"
_KEYS = ("generator_ema", "generator", "model")
# A config.json beside the weights may give other sizes. These keys of it describe how a video is made.
_SAMPLER_KEYS = {
    "num_frame_per_block": "chunk_frames",
    "denoising_step_list": "steps",
    "timestep_shift": "shift",
    "local_attn_size": "window",
    "sink_size": "sink",
    "use_infinite_attention": "move_sinks",
    "global_sink": "keep_sinks",
}
_FIXED = {"warp_denoising_step": True, "context_noise": 0, "model_type": "t2v", "max_chunk_size": -1, "video": None}
_OTHER_KEYS = (*_SAMPLER_KEYS, *_FIXED, "latent_height", "latent_width", "adapter")


def find_release(checkpoint: Checkpoint, variant: str | None) -> Release | None:
    """By the variant, by the hub name, or by the published file that a folder holds."""
    check_choice("variant", variant, (None, *RELEASES))
    named = [key for key, each in RELEASES.items() if each.hub_name.lower() == checkpoint.name.lower()]
    if variant is not None and named:
        check_choice(f"for {checkpoint.name}, variant", variant, named)
    if variant is not None or named:
        return RELEASES[variant or named[0]]
    if found := [release for release in RELEASES.values() if checkpoint.holds(release.file)]:
        return found[0]
    return RELEASES["self-forcing"] if _is_saved(checkpoint) or checkpoint.holds(_TRAINED) else None


def _is_saved(checkpoint: Checkpoint) -> bool:
    return checkpoint.holds("config.json") and checkpoint.config("config.json").get("format") == FORMAT


def read_release(checkpoint: Checkpoint, release: Release, **changes: Any) -> tuple[CausalWanConfig, float | None]:
    """The config, with these `changes` to its video's settings, and the LoRA's alpha if it is not its rank."""

    def parse(values: Mapping[str, Any]) -> tuple[CausalWanConfig, VideoSettings, float | None]:
        if values.get("format") == FORMAT:
            check_choice("version", values.get("version"), (VERSION,))
            saved = section(values, "config")
            video = from_file("CausalWan", VideoSettings, section(saved, "video"))
            return from_file("CausalWan", CausalWanConfig, {**saved, "video": None}), video, None
        refuse_unknown("LoRA", section(values, "adapter"), None, ("alpha", "rank", "type", "verbose"))
        for key, covered in _FIXED.items():
            check_choice(key, values.get(key, covered), (covered,))
        stated = {name: values[key] for key, name in _SAMPLER_KEYS.items() if key in values}
        if stated.get("window") == -1:
            stated["window"] = WAN_1_3B.window
        if values.keys() & {"latent_height", "latent_width"}:
            stated["latent_size"] = values.get("latent_height"), values.get("latent_width")
        if (alpha := section(values, "adapter").get("alpha")) is not None:
            check_number("adapter.alpha", alpha)
        config = from_file("CausalWan", CausalWanConfig, {**vars(WAN_1_3B), **values}, _OTHER_KEYS)
        return config, replace(release.settings, **stated), alpha

    config, video, alpha = parse({})
    if checkpoint.name.lower() != release.hub_name.lower() or checkpoint.is_folder:
        with suppress(FileNotFoundError):
            config, video, alpha = read_config(checkpoint, parse)
    if (video := replace(video, **changes)) == VideoSettings():
        return config, alpha
    tokens = config.frame_seqlen if video.latent_size is None else prod(video.latent_size) // prod(config.patch_size)
    return replace(config, frame_seqlen=tokens, video=video), alpha


def open_model(
    checkpoint: Checkpoint, variant: str | None, base: Source | None, latent_size: tuple[int, int] | None
) -> tuple[CausalWanConfig, Weights]:
    """A release, or else a DreamZero policy."""
    if release := find_release(checkpoint, variant):
        if base is not None:
            raise ValueError(f"{checkpoint.name} holds a whole model, so it takes no base")
        config, alpha = read_release(checkpoint, release, **{"latent_size": latent_size} if latent_size else {})
        return config, _release_weights(checkpoint, release, alpha)
    if latent_size is not None:
        raise ValueError(f"latent_size is for a text-to-video model, and {checkpoint.name} is none that is known")
    config = read_config(checkpoint, CausalWanConfig.from_dict)
    return config, policy_weights(checkpoint, None if base is None else Checkpoint(base), config.model_type == "i2v")


def _release_weights(checkpoint: Checkpoint, release: Release, alpha: float | None) -> Weights:
    if _is_saved(checkpoint):
        return Weights(checkpoint.tensors(_SAVED))
    try:
        checkpoint.path(release.file)
    except FileNotFoundError:
        return Weights(checkpoint.tensors(release.file, _SAVED, _TRAINED, keys=_KEYS), alpha=alpha)
    base = Weights(checkpoint.tensors(release.file, keys=(release.key, *_KEYS)))
    if release.lora is None:
        return base
    return Weights(checkpoint.tensors(release.lora, keys=["generator_lora"]), base, alpha)


def save(folder: Path, config: CausalWanConfig, tensors: Mapping[str, Any]) -> None:
    """Tensors that FSDP has spread are gathered one at a time, and then written by the first rank."""
    others = ["config.json", _SAVED, _TRAINED, *(release.file for release in RELEASES.values())]
    if (found := [name for name in others if (folder / name).exists()]) and not _is_saved(Checkpoint(folder)):
        raise ValueError(f"{folder} holds another model's {found[0]}: save to a new folder")
    is_spread = any(hasattr(x, "full_tensor") for x in tensors.values())
    writes, whole = not is_spread or torch.distributed.get_rank() == 0, {}
    for name, x in tensors.items():
        x = x.full_tensor() if hasattr(x, "full_tensor") else x
        whole[name] = x.cpu().contiguous() if writes else None
    if writes:
        folder.mkdir(parents=True, exist_ok=True)
        # The config comes first, since it marks the folder as ours, for other ranks and for a save after a crash.
        marked = {"format": FORMAT, "version": VERSION, "config": asdict(config)}
        write_atomically(folder / "config.json", to_json(marked).encode())
        write_tensors(folder / _SAVED, whole)
    if is_spread:
        torch.distributed.barrier()
