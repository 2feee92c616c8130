"""Adding a user's own block to those that `patch` knows."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from kinetrope._checks import check_type
from kinetrope.integrations._methods import is_hooked
from kinetrope.integrations._stock_code import StockCode
from kinetrope.integrations.patching._agreement import Rounding, difference, leaves
from kinetrope.integrations.patching._known import REGISTERED
from kinetrope.integrations.patching._patch import find_sites, unpatch
from kinetrope.integrations.patching._step import Decline, PatchError, Recipe, Step, install

Trial = Callable[[nn.Module, "partial[Any]"], dict[str, Any]]  # runs a block, and gives what to compare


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
    attributes, such as a cache. So must the first input's gradient, and which weights get one.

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
    step = Step(cls.__name__, cls, _UsersForward(forward), method, checked_against=StockCode(cls, method, checked=True))
    folded = _check(block, step, (tuple(args), dict(kwargs or {})))
    REGISTERED[cls] = recipe = Recipe((replace(step, obstacle=partial(_changed_layer, folded)),))

    def forget() -> None:
        if REGISTERED.get(cls) is recipe:
            del REGISTERED[cls]

    return forget


class _UsersForward:
    def __init__(self, forward: Callable[..., Any]) -> None:
        self.__wrapped__ = forward  # whose signature `inspect` then gives

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.__wrapped__(module, *args, **kwargs)
        except NotImplementedError as error:
            return Decline(str(error) or "not implemented")


def _check(block: nn.Module, step: Step, inputs: tuple[Any, Any]) -> dict[str, type]:
    """Returns the class of each layer that the original calls and the new forward does not, by its path."""
    refusal, example = f"cannot register {type(block).__name__}", copy.deepcopy(block)
    unpatch(example)
    _roughen(example)
    given = [x for _, x in leaves(inputs, "") if isinstance(x, Tensor)]
    called: tuple[dict[str, type], dict[str, type]] = {}, {}

    def observe(patched: bool, training: bool, widen: bool, trial: Trial) -> tuple[dict[str, Any], float]:
        module = copy.deepcopy(example).train(training)
        methods = [install(*site) for site in find_sites(module, Recipe((step,))).values()] if patched else []
        copies = {id(x): x.detach().clone() for x in given}
        for x in (*module.parameters(), *module.buffers(), *copies.values()) if widen else ():
            x.data = x.data.float() if x.dtype in (torch.float16, torch.bfloat16) else x.data
        for path, layer in () if training else module.named_modules():
            layer.register_forward_pre_hook(lambda layer, _, path=path: called[patched].update({path: type(layer)}))
        args, kwargs = copy.deepcopy(inputs, copies)
        with torch.random.fork_rng(), Rounding() as rounding:
            torch.manual_seed(0)
            seen = trial(module, partial(getattr(module, step.method), *args, **kwargs))
            seen["the next random number"] = torch.rand((), device=given[0].device if given else None).item()
        if not (training or widen) and any(method is None or method.fallbacks for method in methods):
            raise PatchError(f"{refusal}: on this example the new forward does not run, so it cannot be checked")
        return seen, rounding.eps

    # In 16 bits a small branch drowns in the rounding of the stream that it joins, so it is judged in float32 too.
    trials = (False, False, _results), (False, True, _results), (True, False, _results), (True, True, _gradients)
    for training, widen, trial in trials:
        try:
            (expected, eps), (found, new_eps) = (observe(each, training, widen, trial) for each in (False, True))
        except Exception:
            if not (training or widen):
                raise
            continue  # an error is no wrong result
        for path in expected | found:
            if how := difference(found.get(path), expected.get(path), given, max(eps, new_eps * widen)):
                advice = " in training mode. To leave that to the original, raise NotImplementedError if block.training"
                raise PatchError(f"{refusal}: with the new forward, {path} differs {how}{advice * training}")
    return {path: kind for path, kind in called[False].items() if path not in called[True]}


def _changed_layer(folded: Mapping[str, type], block: Any) -> str | None:
    """The new forward reads such a layer's weights, and would skip an adapter or a hook."""
    for path, kind in folded.items():
        layer: Any = reduce(lambda parent, name: getattr(parent, name, None), path.split("."), block)
        if layer is not None and (is_hooked(layer) or type(layer) is not kind):
            return f"{path} was replaced, or has a hook"
    return None


@torch.no_grad()
def _roughen(block: nn.Module) -> None:
    """A weight whose entries are all equal would hide a mistake."""
    generator = torch.Generator().manual_seed(0)
    for weight in block.parameters():
        if weight.is_floating_point() and weight.itemsize > 1 and weight.numel() and weight.min() == weight.max():
            deviation = 0.3 if weight.dim() < 2 else weight[0].numel() ** -0.5
            weight.add_(torch.randn(weight.shape, generator=generator, device="cpu").to(weight), alpha=deviation)


@torch.no_grad()
def _results(block: nn.Module, run: "partial[Any]") -> dict[str, Any]:
    seen = {"result": run(), "args": run.args, "kwargs": run.keywords, "block": block}
    return {path: x for name, tree in seen.items() for path, x in leaves(tree, name)}


@torch.enable_grad()
def _gradients(block: nn.Module, run: "partial[Any]") -> dict[str, Any]:
    """The first input's gradient, and which weights get one. Some of theirs are nothing but rounding errors."""
    first = next(x for _, x in leaves((run.args, run.keywords), "") if isinstance(x, Tensor) and x.is_floating_point())
    first.requires_grad_()
    outputs = [x for _, x in leaves(run(), "") if isinstance(x, Tensor) and x.requires_grad]
    block.zero_grad()
    torch.autograd.backward(outputs, [torch.randn(x.shape).to(x) for x in outputs])
    weights = {f"whether {name} gets a gradient": x.grad is not None for name, x in block.named_parameters()}
    return weights | {"the first input's gradient": first.grad}
