"""Under `auto`, any one argument may be a tensor subclass, or be mapped or differentiated by `torch.func`."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import kinetrope
from kinetrope import ops
from tests.ops.calls import build, every_call

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with kinetrope.backend("auto"):
        yield request.param


@pytest.fixture
def mesh(device):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    dist.destroy_process_group()


def each_float_argument(call):
    """Its value, and the op as a function of it alone."""
    arguments = call.arguments(call.tensors)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            yield value, lambda x, name=name: call._replace(inputs={}, others=arguments | {name: x}).op()


def pending(x):
    """As a collective returns it: with no memory of its own."""
    return AsyncCollectiveTensor(x)


@every_call
def test_any_argument_may_be_a_wrapper(name, device):
    for value, op in each_float_argument(build(name, device=device)):
        assert_close([y + 0 for y in op(pending(value))], op(value))


def test_a_wrapper_of_unknown_kind_sees_every_operation(device):
    x, first, second = (torch.randn(4, 8, device=device) for _ in range(3))
    found = ops.gated_residual(x, TwoTensor(first, second))
    assert_close((found.a, found.b), (x + first, x + second))


@every_call
def test_any_argument_may_be_mapped_alone(name, device):
    for value, op in each_float_argument(build(name, device=device)):
        values = torch.stack([value, value.roll(1, -1) if value.dim() else value + 1])
        expected = [torch.stack(outputs) for outputs in zip(*map(op, values), strict=True)]
        assert_close(torch.vmap(op)(values), expected)


@every_call
def test_func_grad_is_autograds(name, device):
    call = build(name, device=device)

    def loss(*tensors):
        return sum(y.sin().sum() for y in call.op(*tensors))

    leaves = call.leaves()
    found = torch.func.grad(loss, tuple(range(len(leaves))))(*call.tensors)
    assert_close(found, torch.autograd.grad(loss(*leaves), leaves), rtol=1e-4, atol=1e-4)


def test_a_branch_from_a_rowwise_parallel_layer(mesh, device):
    x, layer = torch.randn(4, 8, device=device), torch.nn.Linear(8, 8, device=device)
    with torch.no_grad():
        expected = x + layer(x)
        assert_close(ops.gated_residual(x, parallelize_module(layer, mesh, RowwiseParallel())(x)) + 0, expected)
        replicated = distribute_tensor(x, mesh, [Replicate()])
        assert_close(ops.adaln(replicated).to_local(), ops.adaln(x))


def test_a_patched_flux_under_parallelize_module(mesh, device):
    from tests.integrations.patching import tiny_diffusers as tiny

    stock, patched = (model.to(device) for model in tiny.pair("flux"))
    inputs = {name: x.to(device) for name, x in tiny.inputs("flux").items()}
    for block in patched.transformer_blocks:
        parallelize_module(block.ff, mesh, {"net.0.proj": ColwiseParallel(), "net.2": RowwiseParallel()})
    assert_close(tiny.infer(patched, inputs) + 0, tiny.infer(stock, inputs), rtol=1e-4, atol=1e-4)
    assert not tiny.fallbacks(patched)
