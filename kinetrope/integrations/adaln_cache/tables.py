"""Precomputed modulation, on the device that uses it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope.integrations.adaln_cache.digests import tensor_digest
from kinetrope.integrations.adaln_cache.layout import Architecture
from kinetrope.integrations.adaln_cache.numerics import differences, full_environment
from kinetrope.integrations.adaln_cache.schedule import Plan


class Tables:
    """Each projection's result for each plan, valid in the numerical environment in which this was made.

    It takes `blocks` `[P,W,L,18H]` over, and reorders it in place to `[P,L,W,18H]`. Only so are a layer's rows
    adjacent, and its six tables views with one stride.
    """

    def __init__(
        self,
        architecture: Architecture,
        plans: Sequence[Plan],
        embeddings: Sequence[Tensor],
        blocks: Tensor,
        final: Tensor,
    ) -> None:
        count, width, layers, _ = blocks.shape
        self._blocks, self._final = blocks.view(count, layers, width, -1), final
        for stored, reordered in zip(blocks, self._blocks, strict=True):
            reordered.copy_(stored.clone().transpose(0, 1))
        self.plans = list(plans)
        self.dtype, self.device = final.dtype, final.device
        self._layers = {name: layer for layer, name in enumerate(architecture.projections())}
        self._by_digest = {
            tensor_digest(embedding): place for place, embedding in reversed(list(enumerate(embeddings)))
        }
        self._inputs = [F.silu(embedding).to(self.dtype).cpu() for embedding in embeddings]
        self._math = full_environment(self.device, self.dtype)

    def find(self, embedding_digest: str) -> int | None:
        return self._by_digest.get(embedding_digest)

    def find_input(self, activated: Tensor) -> int | None:
        """The plan for which the projections receive exactly this. It waits for the device."""
        activated = activated.cpu()
        return next((place for place, known in enumerate(self._inputs) if known.equal(activated)), None)

    def rows(self, place: int, name: str) -> Tensor:
        """A view of what the projection of that name returns."""
        layer, length = self._layers[name], len(self.plans[place])
        return self._blocks[place, layer, :length] if layer < self._blocks.shape[1] else self._final[place, :length]

    def environment_change(self, device: torch.device) -> str:
        """Empty if `device` still computes as when the tables were made."""
        return differences(self._math, full_environment(device, self.dtype), "now")
