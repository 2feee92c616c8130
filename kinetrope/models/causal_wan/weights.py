"""Where each of our tensors is in a published checkpoint, and merging a LoRA into it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kinetrope.models.checkpoint import Checkpoint, Share, Source, Tensors, check_names
from kinetrope.models.configs import Finite, checked, read_config, section

PREFIX = "action_head.model."

# What trainers and PEFT put around Wan's own names.
_WRAPPING = re.compile(r"^(action_head\.|base_model\.|model\.)+|\.base_layer(?=\.)|\.default(?=\.)")
_WRAPPERS = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")
# Stored `[embodiments, inputs, outputs]`, of which the first is always used.
_PER_EMBODIMENT = ("action_encoder.", "state_encoder.", "action_decoder.")


class Weights:
    """One file's tensors, over a `base`. A LoRA in it adds `alpha / rank · B·A`; by default alpha is the rank."""

    def __init__(self, tensors: Tensors, base: "Weights | None" = None, alpha: float | None = None) -> None:
        self._tensors, self._base, self._alpha = tensors, base, alpha
        # A whole policy holds its encoders too.
        self._prefix = PREFIX if any(name.startswith("action_head.") for name in tensors) else ""
        ours = [name for name in tensors if name.startswith(self._prefix)]
        self._stored = {_WRAPPING.sub("", _WRAPPERS.sub("", name)): name for name in ours}
        self._unused = set(ours)

    def __contains__(self, name: str) -> bool:
        return self._own_name(name) in self._stored or (self._base is not None and name in self._base)

    @property
    def is_only_a_lora(self) -> bool:
        return "patch_embedding.weight" not in self and any(".lora_A." in name for name in self._stored)

    def fetch(self, name: str, share: Share | None = None) -> Tensor:
        """A tensor of an unexpected rank goes through as it is, for the loader to refuse by its shape."""
        halves = [name.replace(".weight", f".lora_{half}.weight") for half in "AB" if name.endswith(".weight")]
        if not any(half in self._stored for half in halves):
            return self._unmerged(name, share)
        weight, (down, up) = self._unmerged(name, None), map(self._read, halves)
        if down.dim() != 2 or not len(down) or (*up.shape, down.shape[1]) != (len(weight), len(down), weight.shape[-1]):
            shapes = f"{list(down.shape)} and {list(up.shape)}"
            raise ValueError(f"the LoRA of {name} has the shapes {shapes}, which do not fit {list(weight.shape)}")
        scale = 1 if self._alpha is None else self._alpha / len(down)
        with torch.autocast("cpu", enabled=False):
            merged = torch.addmm(weight.float(), up.float(), down.float(), alpha=scale)  # so that it is rounded once
        return merged if share is None else share.of(merged)

    def check_all_used(self) -> None:
        """A config that leaves out layers, norms or the image branch would load well, and give wrong results."""
        check_names("CausalWan with this config", (), self._unused)
        if self._base is not None:
            self._base._unused -= {stored for name, stored in self._base._stored.items() if name in self._stored}
            self._base.check_all_used()

    def _unmerged(self, name: str, share: Share | None) -> Tensor:
        own = self._own_name(name)
        if self._base is not None and own not in self._stored:
            return self._base.fetch(name, share)
        stored = self._read(own, share)
        if own != name:
            return stored[0].t() if stored.dim() in (2, 3) and len(stored) else stored
        # A convolution whose stride is its kernel is a linear layer on patches.
        return stored.flatten(1) if name == "patch_embedding.weight" and stored.dim() == 5 else stored

    def _own_name(self, name: str) -> str:
        if name in self._stored or not name.startswith(_PER_EMBODIMENT):
            return name
        layer, _, kind = name.rpartition(".")
        return f"{layer}.{'W' if kind == 'weight' else 'b'}"

    def _read(self, name: str, share: Share | None = None) -> Tensor:
        if name not in self._stored:
            raise KeyError(self._prefix + name)
        self._unused.discard(self._stored[name])
        return self._tensors.read(self._stored[name], share)


def policy_weights(checkpoint: Checkpoint, base: Checkpoint | None, has_images: bool) -> Weights:
    """DreamZero's. The base of a LoRA is another policy, or plain Wan."""
    tensors, alpha = checkpoint.tensors(), read_config(checkpoint, _lora_alpha)
    own = Weights(tensors, alpha=alpha)
    if not own.is_only_a_lora:
        if base is not None:
            raise ValueError(f"{checkpoint.name} holds a whole model, so it takes no base")
        return own
    if base is None:
        raise ValueError(
            f"{checkpoint.name} holds only a LoRA. Pass the model that it was trained on as base=, such as "
            "'Wan-AI/Wan2.1-I2V-14B-480P', or the pretrained_model_path of its experiment_cfg/conf.yaml"
        )
    below = base.tensors("model.safetensors", "diffusion_pytorch_model.safetensors")
    has_lora = any(".lora_A." in name for name in below)
    weights = Weights(tensors, Weights(below, alpha=read_config(base, _lora_alpha) if has_lora else None), alpha)
    if has_images and "img_emb.proj.1.weight" not in weights:
        raise ValueError(
            f"{base.name} has no image layers, and the LoRA {checkpoint.name} did not save the random ones that it was "
            "trained against, so it cannot be rebuilt: use a checkpoint that was saved whole"
        )
    return weights


def with_lora(base: Weights, source: Source) -> Weights:
    """From a file, or a folder that PEFT or a trainer wrote. Alpha is that of PEFT's config beside it, or the rank."""
    path = Path(source).expanduser()
    folder = Checkpoint(path.parent if path.is_file() else source)
    names = [path.name] if path.is_file() else ["adapter_model.safetensors", "lora.pt", "model.pt"]
    try:
        tensors, alpha = folder.tensors(*names), None
    except ValueError:  # LongLive's trainer nests it. That one trains on the base, without the published LoRA.
        tensors, alpha, base = folder.tensors(*names, keys=["generator_lora"]), None, base._base or base
    if not any(".lora_A." in name for name in tensors):
        raise ValueError(f"{source} holds no LoRA: no tensor's name has lora_A in it")
    with suppress(FileNotFoundError):
        alpha = read_config(folder, _adapter_alpha, "adapter_config.json")
    return Weights(tensors, base, alpha)


def _adapter_alpha(values: Mapping[str, Any]) -> float:
    for key in ("use_rslora", "use_dora", "alpha_pattern", "alora_invocation_tokens"):
        if values.get(key):
            raise ValueError(f"{key} is not supported: merge the adapter with PEFT, and save the model")
    if (start := values.get("init_lora_weights", True)) not in (True, False, "gaussian", "eva", "orthogonal"):
        raise ValueError(f"init_lora_weights={start!r} changes the base too: merge with PEFT, and save the model")
    return checked("lora_alpha", values.get("lora_alpha"), Finite)


def _lora_alpha(values: Mapping[str, Any]) -> float:
    alpha = section(section(values, "action_head_cfg"), "config").get("lora_alpha", 4)
    return checked("lora_alpha", alpha, Finite)
