"""The arguments of `rope` and its backward, which `kinetrope.ops` explains."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class RopeCall:
    q: Tensor
    k: Tensor | None
    cos: Tensor
    sin: Tensor
    q_weight: Tensor | None
    k_weight: Tensor | None
    q_mean_square: Tensor | None
    k_mean_square: Tensor | None
    interleaved: bool
    norm: str | None
    eps: float
    # With these it also returns `v + share · (first_v − v)`.
    v: Tensor | None = None
    first_v: Tensor | None = None
    share: Tensor | None = None

    @property
    def sides(self) -> dict[str, tuple[Tensor | None, ...]]:
        return {"q": (self.q, self.q_weight, self.q_mean_square), "k": (self.k, self.k_weight, self.k_mean_square)}


@dataclass
class RopeBackwardCall:
    """For one of q and k."""

    grad: Tensor
    x: Tensor | None  # a bare rotation is undone without its input
    cos: Tensor
    sin: Tensor
    weight: Tensor | None
    mean_square: Tensor | None
    interleaved: bool
    norm: str | None
    eps: float
