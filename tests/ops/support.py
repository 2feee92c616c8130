"""Random tensors in awkward layouts, the routes that an op can take, and judging its results."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from hypothesis import settings, strategies as st

import kinetrope
from kinetrope.runtime.context import CPU, context, replanning, targeting, watching
from kinetrope.runtime.dispatch import PublicOp, Routing
from kinetrope.runtime.launch import poisoning, recording
from kinetrope.runtime.offline.tracer import tracing
from kinetrope.runtime.targets import TARGETS
from kinetrope.verify.accuracy import _distances, _rule, compare, outputs_of

UNREADABLE_IN = ("kinetrope.ops.", "kinetrope._checks")
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
DENSE_ROWS = ("contiguous", "fused", "transposed", "offset", "padded", "expanded")
LAYOUTS = (*DENSE_ROWS, "gaps", "reversed")

H100 = TARGETS["sm_90"]
SPLITTING = replace(H100, processors=4096)
NEVER_SPLITTING = replace(H100, processors=1)

dtypes = st.sampled_from(DTYPES)
layouts = st.sampled_from(LAYOUTS)
# None leaves the interpreter its own huge tiles.
targets = st.sampled_from([None, NEVER_SPLITTING, *TARGETS.values()])


def examples(count, **others):
    """A property test's settings: all of `count` examples in `make test-thorough`, and otherwise three tenths."""
    return settings(max_examples=count * settings().max_examples // 100, **others)


def lay_out(x, layout):
    """x's values in another layout, with NaN or -1 all around them. `expanded` repeats the first entry."""

    def junk(*shape):
        return x.new_full(shape, torch.nan if x.is_floating_point() else x.dtype is torch.bool or -1)

    *leading, width = x.shape
    if layout == "expanded" and leading:
        return x[:1].expand(x.shape)
    if layout == "fused" and leading:
        view = junk(*leading[:-1], 3 * leading[-1], width)[..., leading[-1] : 2 * leading[-1], :]
    elif layout == "transposed" and x.dim() > 2:
        view = junk(*x.transpose(-2, -3).shape).transpose(-2, -3)
    elif layout == "offset":
        view = junk(x.numel() + 2)[1:-1].view(x.shape)
    elif layout == "padded":
        view = junk(*leading, width + 3)[..., :width]
    elif layout == "gaps":
        view = junk(*leading, 2 * width)[..., ::2]
    elif layout == "reversed":
        view = junk(*x.shape[::-1]).permute(*reversed(range(x.dim())))
    else:
        return x
    return view.copy_(x)


class Maker:
    """Seeded random tensors. `layout` is a name, or a function that is given each tensor to arrange."""

    def __init__(self, dtype=torch.float32, layout="contiguous", device="cpu", seed=0):
        self.dtype, self.device = dtype, device
        self._arrange = layout if callable(layout) else lambda x: lay_out(x, layout)
        self._generator = torch.Generator().manual_seed(seed)

    @classmethod
    def drawing(cls, data, dtype):
        """Each tensor gets a layout of its own from hypothesis."""
        return cls(dtype, lambda x: lay_out(x, data.draw(layouts, label=f"layout of {list(x.shape)}")))

    def __call__(self, *shape, dtype=None, std=1):
        return self.place((std * torch.randn(shape, generator=self._generator)).to(dtype or self.dtype))

    def place(self, x):
        return self._arrange(x.to(self.device))

    def table(self, *shape, dtype=torch.float32):
        angles = 7 * torch.rand(shape, generator=self._generator)
        return self.place(angles.cos().to(dtype)), self.place(angles.sin().to(dtype))

    def positive(self, *shape):
        return self.place(0.5 + torch.rand(shape, generator=self._generator))

    def index(self, rows, *shape, dtype=torch.int64):
        return self.place(torch.randint(rows, shape, generator=self._generator, dtype=dtype))

    def permutation(self, length, dtype=torch.int64):
        return self.place(torch.randperm(length, generator=self._generator, dtype=dtype))

    def integers(self, values, dtype=torch.int64):
        return self.place(torch.tensor(values, dtype=dtype))


@contextmanager
def unreadable():
    """Ops treat CPU tensors as they do a GPU's: no value is checked, and the twins cannot look at any."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith(UNREADABLE_IN)]
    with ExitStack() as stack:
        stack.enter_context(replanning())  # which forgets the routes chosen so far
        for module in modules:
            if hasattr(module, "is_readable"):
                stack.enter_context(mock.patch.object(module, "is_readable", lambda tensor: False))
        yield


@contextmanager
def route(name, target=None):
    """A backend, or `unreadable`: the twins as on a GPU. Yields the launches."""
    with ExitStack() as stack:
        stack.enter_context(kinetrope.backend("torch" if name == "unreadable" else name))
        if name == "unreadable":
            stack.enter_context(unreadable())
        stack.enter_context(targeting(target))
        stack.enter_context(poisoning())
        yield stack.enter_context(recording())


ROUTES = ("torch", "unreadable", "triton", "cpu")
# With gradients, "cpu" takes the twins.
with_a_backward = pytest.mark.parametrize("backend", ["torch", "triton"], indirect=True)


@contextmanager
def noting_routes():
    """Yields the route of each distinct call."""
    routes = []
    with watching(Routing, lambda routing, plan: routes.append(routing.chosen.route.name) or plan):
        yield routes


def judge(result, plain, oracle, *, exact=False):
    """By the one rule, with the whole tensor as one row."""
    assert plain.shape == oracle.shape
    return _rule(result, plain, _distances(result, plain, oracle, None), exact, backward=False)


def assert_accurate(op, formula, inputs, *, backward=False, exact=False, traced=False):
    """By the one rule, and from a kernel if and only if that is the backend. If `traced`, returns the traffic."""
    with noting_routes() as routes, recording() as launched, tracing() if traced else nullcontext() as traffic:
        accuracies = compare(op, formula, inputs, backward=backward, exact=exact)
    assert accuracies
    assert all(accuracy.passed for accuracy in accuracies), accuracies
    if context.backend == "torch":
        assert not launched
    elif context.backend in ("triton", "hopper", "cpu-decode") and inputs[0].numel():
        assert launched, "no kernel ran"
    elif context.backend == "cpu":
        assert not any(launch.is_triton for launch in launched)
        assert launched or not (inputs[0].numel() and CPU in routes), "no CPU kernel ran"
    return traffic


def assert_attention_gradients(op, formula, inputs):
    """Each by the one rule. But where no query has two keys, those of q and k are 0 only by cancellation, and the rule
    would allow no rounding at all. Then all are judged as one tensor."""

    def gradients(function, *tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        outputs = outputs_of(function(*leaves))
        directions = [Maker(inputs[0].dtype, device=y.device)(*y.shape).to(y.dtype) for y in outputs]
        return torch.autograd.grad(outputs, leaves, directions)

    def joined(function):
        return lambda *tensors: torch.cat([x.flatten() for x in gradients(function, *tensors)])

    if all(x.any() for x in gradients(formula, *inputs)):
        assert_accurate(op, formula, inputs, backward=True)
    else:
        assert_accurate(joined(op), joined(formula), inputs)


def assert_same(results, expected):
    """Bit for bit, in the same dtypes."""
    torch.testing.assert_close(outputs_of(results), outputs_of(expected), rtol=0, atol=0)


def by_name(function, names, /, **fixed):
    """`function` taking the tensors called `names` by position, as `compare` passes them."""
    return lambda *tensors: function(**dict(zip(names, tensors, strict=True)), **fixed)


def replacing(name, replace):
    """While it lasts, the public op of this name is `replace(op)`."""
    return watching(PublicOp, lambda called, op: replace(op) if called.name == name else op)


def names_of(launches):
    return {launch.name for launch in launches}


@contextmanager
def matmul_precision(precision):
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        matmul.fp32_precision = previous


class Call(NamedTuple):
    function: Callable
    formula: Callable
    inputs: dict  # the tensors that get a gradient
    others: dict
    exact: bool = False

    def arguments(self, tensors):
        return {**dict(zip(self.inputs, tensors, strict=True)), **self.others}

    @property
    def tensors(self):
        return list(self.inputs.values())

    def op(self, *tensors):
        return outputs_of(self.function(**self.arguments(tensors or self.tensors)))

    def plain(self, *tensors):
        return self.formula(**self.arguments(tensors))

    def leaves(self):
        return [x.detach().requires_grad_() for x in self.tensors]

    def check(self, **options):
        return assert_accurate(self.op, self.plain, self.tensors, exact=self.exact, **options)
