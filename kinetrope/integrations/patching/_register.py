"""Adding a user's own block to those that `patch` knows."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from kinetrope._checks import check_type
from kinetrope.integrations.patching._known import REGISTERED
from kinetrope.integrations.patching._patch import MOST_DISAGREEMENT, find_sites, install, unpatch
from kinetrope.integrations.patching._step import Call, Family, PatchError, Step
from kinetrope.ops import RingKV


def register(
    block: nn.Module,
    forward: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    method: str = "forward",
) -> Callable[[], None]:
    """Make `patch` give every module of `block`'s class this `forward`. Returns a function that takes that back.

    First, copies of `block` run on copies of `args` and `kwargs`, stock and patched. Their results must agree, and so
    must whatever they leave in their arguments, buffers and public attributes, such as a cache.

    Args:
        block: an example, which may be small. It is not changed.
        forward: takes the module, and then the method's own parameters, by their own names. If it raises
            `NotImplementedError` before it has changed anything, that call goes to the original code.
        method: the one to replace.

    Raises:
        PatchError: the two differ. Nothing was registered.
    """
    check_type("block", block, nn.Module, "be an example of the module, not its class")
    check_type("forward", forward, Callable, "be a function")
    check_type("args", args, (tuple, list), "be a tuple of the block's arguments")
    cls = type(block)
    family = Family((Step(cls.__name__, (cls,), _UsersForward(forward), method, is_users=True),), None)
    _check(block, family, method, (tuple(args), dict(kwargs or {})))
    REGISTERED[cls] = family

    def forget() -> None:
        if REGISTERED.get(cls) is family:
            del REGISTERED[cls]

    return forget


class _UsersForward:
    def __init__(self, forward: Callable[..., Any]) -> None:
        self.__wrapped__ = forward  # whose signature `inspect` then gives

    def __call__(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.__wrapped__(call.module, *args, **kwargs)
        except NotImplementedError as error:
            reason = str(error) or "not implemented"
        return call.fall_back(reason, *args, **kwargs)


@torch.no_grad()
def _check(block: nn.Module, family: Family, method: str, inputs: tuple[Any, Any]) -> None:
    refusal, stock = f"cannot register {type(block).__name__}", copy.deepcopy(block).eval()
    unpatch(stock)
    generator = torch.Generator().manual_seed(0)
    for weight in stock.parameters():
        if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():  # it would hide a mistake
            deviation = 0.3 if weight.dim() < 2 else weight[0].numel() ** -0.5
            weight.add_(torch.randn(weight.shape, generator=generator, device="cpu").to(weight), alpha=deviation)
    patched = copy.deepcopy(stock)
    calls = [install(*site) for site in find_sites(patched, family).values()]

    def observe(module: nn.Module) -> dict[str, Any]:
        tensors = [x for _, x in _leaves(inputs, "") if isinstance(x, Tensor)]
        args, kwargs = copy.deepcopy(inputs, {id(x): x.detach().clone() for x in tensors})
        seen = {"result": getattr(module, method)(*args, **kwargs), "args": args, "kwargs": kwargs, "block": module}
        return {path: x for name, tree in seen.items() for path, x in _leaves(tree, name)}

    expected, found = observe(stock), observe(patched)
    if any(call is None or call.fallbacks for call in calls):
        raise PatchError(f"{refusal}: on this example the new forward does not run, so it cannot be checked")
    coarsest = max(
        (
            torch.finfo(x.dtype).eps
            for x in [*stock.parameters(), *expected.values()]
            if isinstance(x, Tensor) and x.is_floating_point()
        ),
        default=0.0,
    )
    for path in expected | found:
        error = _difference(found.get(path), expected.get(path))
        if not error <= max(MOST_DISAGREEMENT, 4 * coarsest):
            how = "in its type, shape or dtype" if error == math.inf else f"by {error:.2g} of its largest value"
            raise PatchError(f"{refusal}: with the new forward, {path} differs {how}")


def _leaves(tree: Any, path: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    if id(tree) in above:
        return
    if (branches := _branches(tree)) is None:
        yield path, tree
        return
    for key, branch in branches.items():
        yield from _leaves(branch, f"{path}[{key!r}]", (*above, id(tree)))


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


def _difference(found: Any, expected: Any) -> float:
    """What is neither a tensor nor a plain value, such as a function, is compared only by its type."""
    if not isinstance(found, Tensor) or not isinstance(expected, Tensor):
        plain = isinstance(expected, int | float | str)
        return 0.0 if type(found) is type(expected) and (not plain or found == expected) else math.inf
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if found.equal(expected):
        return 0.0
    if not found.is_floating_point():
        return 1.0
    return float((found.double() - expected.double()).abs().max() / expected.abs().max().clamp(min=1e-30))
