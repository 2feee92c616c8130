"""Where each of our tensors is in a published checkpoint. The names are its own, but for two kinds of layer."""

from torch import Tensor

from kinetrope.models.checkpoint import Share, Tensors

PREFIX = "action_head.model."

# Stored `[embodiments, inputs, outputs]`, of which the first is always used.
_PER_EMBODIMENT = ("action_encoder.", "state_encoder.", "action_decoder.")


def fetch(tensors: Tensors, name: str, share: Share | None = None) -> Tensor:
    """A tensor of an unexpected rank goes through as it is, for the loader to refuse by its shape."""
    if name.startswith(_PER_EMBODIMENT):
        layer, _, kind = name.rpartition(".")
        stored = tensors[f"{PREFIX}{layer}.{'W' if kind == 'weight' else 'b'}"]
        return stored[0].t() if stored.dim() in (2, 3) and len(stored) else stored
    stored = tensors.read(PREFIX + name, share)
    # A convolution whose stride is its kernel is a linear layer on patches.
    return stored.flatten(1) if name == "patch_embedding.weight" and stored.dim() == 5 else stored
