"""A known block at any size, with random inputs for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kinetrope.integrations.patching._known import known_as, recipe_of

Sample = tuple[nn.Module, dict[str, Any]]  # a block and its arguments


def _normal(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.randn(shape, dtype=dtype or torch.float64)


@dataclass(frozen=True)
class SampleSizes:
    """The defaults are a miniature's."""

    heads: int = 2
    head_dim: int = 8
    tokens: int = 6
    words: int = 3
    normal: Callable[..., Tensor] = _normal
    block: Any = None  # one that the inputs must suit, where a sample's own settings would not

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    def streams(self) -> dict[str, Any]:
        image, text = (self.normal(1, length, self.width) for length in (self.tokens, self.words))
        return {"hidden_states": image, "encoder_hidden_states": text}

    def vectors(self, *shape: int, count: int = 1) -> Tensor:
        """Conditioning, with `count` vectors side by side."""
        return 0.3 * self.normal(*shape, count * self.width)

    def tables(self, *shape: int, twice: bool = True) -> tuple[Tensor, Tensor]:
        """cos and sin `[*shape, head_dim]` with each angle `twice` in a row, or else half as wide."""
        angles = self.normal(*shape, self.head_dim // 2, dtype=torch.float32).repeat_interleave(1 + twice, -1)
        return angles.cos(), angles.sin()


def sample_of(cls: type) -> Any:
    """The function that gives such a block and its arguments for some `SampleSizes`, or None if there is none."""
    known = known_as(cls)
    return known and recipe_of(*known).sample
