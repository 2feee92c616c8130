"""linear_gelu, whose fused route needs a GPU. Meta tensors take that route too."""

import pytest
import torch
import torch.nn.functional as F

import kinetrope
from kinetrope import ops
from tests.ops.support import Maker, assert_accurate, noting_routes


def formula(x, weight, bias):
    return F.gelu(x @ weight.T + bias, approximate="tanh")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("shape", "layout"), [((2, 5, 24), "contiguous"), ((24,), "offset"), ((3, 24), "gaps")])
def test_it_is_the_tanh_form_with_its_gradients(shape, layout, dtype, device):
    make = Maker(dtype, layout, device)
    for backward in (False, True):
        assert_accurate(ops.linear_gelu, formula, [make(*shape), make(16, 24, std=0.3), make(16)], backward=backward)


@pytest.mark.parametrize(
    ("rows", "gradients", "expected"), [(3, False, "cublas"), (3, True, "torch"), (0, False, "torch")]
)
def test_only_inference_on_a_gpu_is_fused(rows, gradients, expected):
    x, weight = (torch.empty(count, 8, device="meta", dtype=torch.half, requires_grad=gradients) for count in (rows, 4))
    with noting_routes() as routes:
        assert ops.linear_gelu(x[None], weight, weight[:, 0]).shape == (1, rows, 4)
    assert routes == [expected]


def test_a_cpu_is_never_given_the_fused_route_whose_gelu_is_another():
    with kinetrope.backend("cublas"), pytest.raises(ValueError, match="not on a GPU"):
        ops.linear_gelu(torch.ones(1, 8), torch.ones(4, 8), torch.ones(4))


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_wrong_shape_is_named(name):
    arguments = {"x": torch.ones(1, 8), "weight": torch.ones(4, 8), "bias": torch.ones(4)}
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        ops.linear_gelu(**arguments | {name: arguments[name][..., :3]})
