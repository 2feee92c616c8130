"""The operators that the kernels are registered as."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kinetrope
from tests.ops.calls import NAMES, build


class FirstCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.arguments.setdefault(function, args)
        return function(*args, **(kwargs or {}))


def operators_of(name):
    with kinetrope.backend("triton"), FirstCalls() as calls:
        call = build(name, layout="transposed")
        sum(y.square().sum() for y in call.op(*call.leaves())).backward()
    return {operator: arguments for operator, arguments in calls.arguments.items() if operator.namespace == "kinetrope"}


def test_the_calls_reach_every_operator():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("kinetrope::")}
    reached = {operator.name() for name in NAMES for operator in operators_of(name)}
    # test_eight_bits.py checks two that have no gradient, and test_training.py two that compute nothing.
    others = {"quantize", "quantized_linear", "ring_access", "ring_access_in_training"}
    assert registered - reached == {f"kinetrope::{name}" for name in others}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.thorough] * ("-" in name)) for name in NAMES])
@pytest.mark.parametrize("tracing", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "traced"])
def test_opcheck(name, tracing, launches):
    tests = (
        ["test_aot_dispatch_dynamic"] if tracing else ["test_schema", "test_autograd_registration", "test_faketensor"]
    )
    for operator, arguments in operators_of(name).items():
        # opcheck sums all outputs into the first, which for a router is integers. test_compile.py traces its backward.
        differentiated = not operator.name().endswith("backward") and not (tracing and name == "route_experts")
        # NaN, which stale slots hold, would differ from itself.
        fresh = [
            x.detach().nan_to_num().requires_grad_(x.requires_grad and differentiated) if torch.is_tensor(x) else x
            for x in arguments
        ]
        torch.library.opcheck(operator, tuple(fresh), test_utils=tests)
