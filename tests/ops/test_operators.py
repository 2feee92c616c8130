"""The operators that the kernels are registered as."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.ops.calls import build

# The calls that reach each operator, forward or backward.
REACHED_BY = {
    "rope": ["rope-token_norm", "rope-mean_square"],
    "rope_backward": ["rope", "rope-mean_square"],
    "adaln": ["gated_residual", "residual_adaln"],
    "adaln_backward": ["adaln", "gated_residual", "residual_adaln"],
    "activation": ["activation"],
    "attention": ["attention-causal"],
    "attention_backward": ["attention-options", "ring_attention-options"],
    "varlen_attention": ["varlen_attention"],
    "ring_attention": ["ring_attention"],
    "ring_append": ["ring_attention"],
    "packed_shuffle": ["downsample"],
    "image_shuffle": ["pixel_shuffle", "pixel_unshuffle-channels_last"],
    "token_confidence": ["token_confidence"],
    "grouped_linear": ["grouped_linear"],
    **{name: [name] for name in ("route_experts", "expert_mlp", "weighted_sum")},
    "quantize": [],  # these two have no gradient, and test_eight_bits.py checks them
    "quantized_linear": [],
    "ring_access": [],  # these two compute nothing, and test_ring_training.py checks them
    "ring_access_in_training": [],
}


class FirstCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.arguments.setdefault(function, args)
        return function(*args, **(kwargs or {}))


def test_every_operator_is_listed():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("kinetrope::")}
    assert registered == {f"kinetrope::{name}" for name in REACHED_BY}


@pytest.mark.parametrize(("operator", "name"), [(op, name) for op, names in REACHED_BY.items() for name in names])
@pytest.mark.parametrize("tracing", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "traced"])
def test_opcheck(operator, name, tracing, launches):
    with FirstCalls() as calls:
        call = build(name, layout="transposed")
        leaves = call.leaves()
        sum(y.square().sum() for y in call.op(*leaves)).backward()

    # opcheck sums all outputs into the first, which for a router is integers. test_compile.py traces its backward.
    differentiated = not operator.endswith("backward") and not (tracing and operator == "route_experts")

    def fresh(x):
        if not isinstance(x, torch.Tensor):
            return x
        # NaN, which stale slots hold, would differ from itself.
        return x.detach().nan_to_num().requires_grad_(x.requires_grad and differentiated)

    overload = getattr(torch.ops.kinetrope, operator).default
    tests = (
        ["test_aot_dispatch_dynamic"] if tracing else ["test_schema", "test_autograd_registration", "test_faketensor"]
    )
    torch.library.opcheck(overload, tuple(map(fresh, calls.arguments[overload])), test_utils=tests)
