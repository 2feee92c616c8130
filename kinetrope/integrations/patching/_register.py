"""Adding a user's own block to those that `patch` knows, once its new forward is seen to agree with the original."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial, reduce
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kinetrope._checks import check_type
from kinetrope.integrations._methods import StockCode, is_hooked
from kinetrope.integrations.patching._patch import MOST_DISAGREEMENT, find_sites, unpatch
from kinetrope.integrations.patching._step import Decline, PatchError, Recipe, Step, install
from kinetrope.integrations.patching.known import REGISTERED
from kinetrope.ops import RingKV

Trial = Callable[[nn.Module, "partial[Any]"], dict[str, Any]]  # runs a block, and gives what to compare

_ROUNDINGS = 4
_OUTLIER = 1024  # times 1 and the next smaller value: a mask's filling, and no measure of the others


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
    given = [x for _, x in _leaves(inputs, "") if isinstance(x, Tensor)]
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
        with torch.random.fork_rng(), _Rounding() as rounding:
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
            if how := _difference(found.get(path), expected.get(path), given, max(eps, new_eps * widen)):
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
    return {path: x for name, tree in seen.items() for path, x in _leaves(tree, name)}


@torch.enable_grad()
def _gradients(block: nn.Module, run: "partial[Any]") -> dict[str, Any]:
    """The first input's gradient, and which weights get one. Some of theirs are nothing but rounding errors."""
    first = next(x for _, x in _leaves((run.args, run.keywords), "") if isinstance(x, Tensor) and x.is_floating_point())
    first.requires_grad_()
    outputs = [x for _, x in _leaves(run(), "") if isinstance(x, Tensor) and x.requires_grad]
    block.zero_grad()
    torch.autograd.backward(outputs, [torch.randn(x.shape).to(x) for x in outputs])
    weights = {f"whether {name} gets a gradient": x.grad is not None for name, x in block.named_parameters()}
    return weights | {"the first input's gradient": first.grad}


class _Rounding(TorchFunctionMode):
    """Notes the `eps` of the coarsest dtype that code computes in. 8 bits only hold values."""

    eps = 0.0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.is_floating_point() and result.itemsize > 1:
            self.eps = max(self.eps, torch.finfo(result.dtype).eps)
        return result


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


def _difference(found: Any, expected: Any, inputs: Iterable[Tensor], eps: float) -> str | None:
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
        return _difference(found.real, expected.real, (), eps) or _difference(found.imag, expected.imag, (), eps)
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
