"""Adding a user's own block to those that `patch` knows."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kinetrope._checks import check_type
from kinetrope.integrations._stock_code import StockCode
from kinetrope.integrations.patching._agreement import difference, leaves
from kinetrope.integrations.patching._known import REGISTERED
from kinetrope.integrations.patching._patch import find_sites, install, unpatch
from kinetrope.integrations.patching._step import Call, Decline, Family, PatchError, Step

Watch = Callable[[nn.Module, "partial[Any]"], dict[str, Any]]  # runs a block, and gives what to compare


def register(
    block: nn.Module,
    forward: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    method: str = "forward",
) -> Callable[[], None]:
    """Make `patch` give every module of `block`'s class this `forward`. Returns a function that takes that back.

    First, copies of `block` run on copies of `args` and `kwargs`, stock and patched, in evaluation mode and then in
    training mode. Their results must agree, and so must whatever they leave in their arguments, buffers and public
    attributes, such as a cache. Gradients must reach the same weights.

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
    code = StockCode(cls, method, checked=True)
    family = Family((Step(cls.__name__, cls, _UsersForward(forward), method, checked_against=code),), None)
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
            return Decline(str(error) or "not implemented")


def _check(block: nn.Module, family: Family, method: str, inputs: tuple[Any, Any]) -> None:
    refusal, example = f"cannot register {type(block).__name__}", copy.deepcopy(block)
    unpatch(example)
    _roughen(example)
    given = [x for _, x in leaves(inputs, "") if isinstance(x, Tensor)]

    def observe(patched: bool, training: bool, watch: Watch) -> dict[str, Any]:
        module = copy.deepcopy(example).train(training)
        calls = [install(*site) for site in find_sites(module, family).values()] if patched else []
        args, kwargs = copy.deepcopy(inputs, {id(x): x.detach().clone() for x in given})
        with torch.random.fork_rng():
            torch.manual_seed(0)
            seen = watch(module, partial(getattr(module, method), *args, **kwargs))
        if not training and any(call is None or call.fallbacks for call in calls):
            raise PatchError(f"{refusal}: on this example the new forward does not run, so it cannot be checked")
        return seen

    for training, watch in ((False, _results), (True, _results), (True, _gradients)):
        try:
            expected, found = observe(False, training, watch), observe(True, training, watch)
        except Exception:
            if not training:
                raise
            continue  # what cannot be trained says so, and gives no wrong result
        tensors = [x for x in [*example.parameters(), *expected.values()] if isinstance(x, Tensor)]
        eps = max((torch.finfo(x.dtype).eps for x in tensors if x.is_floating_point()), default=0.0)
        for path in expected | found:
            if how := difference(found.get(path), expected.get(path), given, eps):
                advice = " in training mode. To leave that to the original, raise NotImplementedError if block.training"
                raise PatchError(f"{refusal}: with the new forward, {path} differs {how}{advice * training}")


@torch.no_grad()
def _roughen(block: nn.Module) -> None:
    """A weight whose entries are all equal would hide a mistake."""
    generator = torch.Generator().manual_seed(0)
    for weight in block.parameters():
        if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():
            deviation = 0.3 if weight.dim() < 2 else weight[0].numel() ** -0.5
            weight.add_(torch.randn(weight.shape, generator=generator, device="cpu").to(weight), alpha=deviation)


@torch.no_grad()
def _results(block: nn.Module, run: "partial[Any]") -> dict[str, Any]:
    seen = {"result": run(), "args": run.args, "kwargs": run.keywords, "block": block}
    return {path: x for name, tree in seen.items() for path, x in leaves(tree, name)}


@torch.enable_grad()
def _gradients(block: nn.Module, run: "partial[Any]") -> dict[str, Any]:
    """Which weights get one. How large it is follows from the result."""
    outputs = [x.real.sum() for _, x in leaves(run(), "") if isinstance(x, Tensor) and x.requires_grad]
    block.zero_grad()
    torch.autograd.backward(outputs)
    return {f"whether {name} gets a gradient": x.grad is not None for name, x in block.named_parameters()}
