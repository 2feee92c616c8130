"""Where each of our tensors is in a published checkpoint. The names are its own, but for two kinds of layer."""

import warnings
from collections.abc import Iterable

from torch import Tensor

from kinetrope.models.checkpoint import Share, Tensors

PREFIX = "action_head.model."

# Stored `[embodiments, inputs, outputs]`, of which the first is always used.
_PER_EMBODIMENT = ("action_encoder.", "state_encoder.", "action_decoder.")


def fetch(tensors: Tensors, name: str, share: Share | None = None) -> Tensor:
    """A tensor of an unexpected rank goes through as it is, for the loader to refuse by its shape."""
    stored = tensors.read(_stored_name(name), share)
    if name.startswith(_PER_EMBODIMENT):
        return stored[0].t() if stored.dim() in (2, 3) and len(stored) else stored
    # A convolution whose stride is its kernel is a linear layer on patches.
    return stored.flatten(1) if name == "patch_embedding.weight" and stored.dim() == 5 else stored


def warn_of_unused(tensors: Tensors, names: Iterable[str]) -> None:
    """A config that leaves out layers, norms or the image branch loads well, and then gives wrong actions."""
    if unused := {name for name in tensors if name.startswith(PREFIX)} - set(map(_stored_name, names)):
        warnings.warn(
            f"the config has no use for {len(unused)} of the checkpoint's tensors, such as {min(unused)}: "
            "is config.json of the same model?",
            stacklevel=3,
        )


def _stored_name(name: str) -> str:
    if not name.startswith(_PER_EMBODIMENT):
        return PREFIX + name
    layer, _, kind = name.rpartition(".")
    return f"{PREFIX}{layer}.{'W' if kind == 'weight' else 'b'}"
