"""Whether two runs of a block agree, in all that they return and leave behind."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kinetrope.ops import RingKV

# Libraries take some steps in float32 even for a float64 model; a changed formula errs far more.
MOST_DISAGREEMENT = 1e-4
_ROUNDINGS = 4
_OUTLIER = 1024  # times 1 and the next smaller value: a mask's filling, and no measure of the others


class Rounding(TorchFunctionMode):
    """Notes the `eps` of the coarsest dtype that code computes in. 8 bits only hold values."""

    eps = 0.0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.is_floating_point() and result.itemsize > 1:
            self.eps = max(self.eps, torch.finfo(result.dtype).eps)
        return result


def leaves(tree: Any, path: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    if id(tree) in above:
        return
    if (branches := _branches(tree)) is None:
        yield path, tree
        return
    for key, branch in branches.items():
        yield from leaves(branch, f"{path}[{key!r}]", (*above, id(tree)))


def _branches(tree: Any) -> Mapping[Any, Any] | None:
    if isinstance(tree, Mapping):
        return tree
    if isinstance(tree, list | tuple | deque):
        return dict(enumerate(tree))
    if isinstance(tree, RingKV):  # whose unused slots hold anything
        return tree.state()
    if isinstance(tree, nn.Module):  # a private attribute may be a table that only one forward needs
        public = {name: x for name, x in vars(tree).items() if not name.startswith("_") and not callable(x)}
        return public | dict(tree.named_buffers(recurse=False)) | dict(tree.named_children())
    if isinstance(tree, Tensor | ModuleType) or callable(tree):
        return None
    if is_dataclass(tree):
        return {field.name: getattr(tree, field.name, None) for field in fields(tree)}
    return getattr(tree, "__dict__", None)


def difference(found: Any, expected: Any, inputs: Iterable[Tensor], eps: float) -> str | None:
    """How they differ by more than the rounding of a block whose coarsest dtype has this `eps`. None if they do not.

    What is neither a tensor nor a plain value, such as a function, is compared only by its type.
    """
    if not isinstance(found, Tensor) or not isinstance(expected, Tensor):
        if type(found) is not type(expected):
            return "in its type"
        return f"({found!r} for {expected!r})" if isinstance(found, int | float | str) and found != expected else None
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return "in its shape or dtype"
    if found.is_complex():
        return difference(found.real, expected.real, (), eps) or difference(found.imag, expected.imag, (), eps)
    if not found.is_floating_point():
        return None if found.equal(expected) else "in its values"
    own_rounding = max(_ROUNDINGS * eps, torch.finfo(found.dtype).eps)
    found, expected = found.detach().double(), expected.detach().double()
    # A residual block returns mostly its input. What it adds is small, and must be right for its own size.
    starts = [x.detach().to(expected) for x in inputs if x.shape == expected.shape and x.is_floating_point()]
    size = min(_size(expected - start) for start in [0, *starts])
    allowed = max(MOST_DISAGREEMENT, _ROUNDINGS * eps) * size
    wrong = ~found.isclose(expected, rtol=own_rounding, atol=allowed, equal_nan=True)
    if not wrong.any():
        return None
    return f"by {(found - expected)[wrong].abs().max():.2g}, where rounding explains about {allowed:.2g}"


def _size(x: Tensor) -> float:
    """The largest of its ordinary values."""
    sizes = x[x.isfinite() & (x != 0)].abs().unique()
    below_gaps = sizes[:-1][sizes[1:] > _OUTLIER * sizes[:-1].clamp(min=1)]
    return float(torch.cat([below_gaps, sizes[-1:], x.new_zeros(1)])[0])
