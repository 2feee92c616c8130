"""What a GPU's SDPA is handed. Meta tensors take the same path, so most of it shows without one."""

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode

import kinetrope
from kinetrope import ops
from kinetrope.ops.attention import sdpa as _sdpa
from kinetrope.verify.accuracy import compare, worst
from tests import formulas
from tests.ops.support import LAYOUTS, Maker, lay_out

gpu = pytest.mark.gpu
twin_and_vendor = pytest.mark.parametrize("chosen", ["auto", "torch"])


@pytest.fixture
def handed(monkeypatch):
    """The q, k and v of each call, and the gradient of its result. CPU tensors take a GPU's path."""
    calls, torchs = [], F.scaled_dot_product_attention

    def spy(q, k, v, *rest, **options):
        calls.append([q, k, v])
        out = torchs(q, k, v, *rest, **options)
        if out.requires_grad:
            out.grad_fn.register_prehook(lambda grads, call=calls[-1]: call.append(grads[0]))
        return out

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    monkeypatch.setattr(_sdpa, "_LONGEST_GRID_AXIS", 3)
    return calls


@twin_and_vendor
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_start_on_16_byte_boundaries(layout, chosen, handed):
    x = lay_out(torch.empty(2, 5, 2, 64, dtype=torch.bfloat16, device="meta"), layout).requires_grad_()
    with kinetrope.backend(chosen):
        ops.attention(x, x, x).backward(x)
    ((*tensors,),) = handed
    assert len(tensors) == 4
    assert {step % 8 for x in tensors for step in (x.storage_offset(), *x.stride()[:-1])} == {0}


@pytest.mark.parametrize("mask_shape", [None, (4, 6), (7, 1, 4, 6)])
def test_long_axes_are_split_and_grouped_heads_repeated(mask_shape, handed):
    q, k, v = torch.randn(7, 8, 4, 8), torch.randn(7, 2, 6, 8), torch.randn(7, 2, 6, 8)
    mask = mask_shape and torch.rand(mask_shape).index_fill(-1, torch.tensor([0]), 1) > 0.5
    found = _sdpa._within_gpu_limits(q, k, v, mask, None, False)
    assert all(max(q.shape[:2]) <= 3 and k.shape[1] == q.shape[1] for q, k, _ in handed)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True))


@gpu
@twin_and_vendor
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("layout", "shape"),
    [("padded", (2, 9, 2, 64)), ("offset", (2, 9, 2, 64)), ("contiguous", (65_537, 2, 1, 8))],
    ids=["rows_of_67", "offset", "batch"],
)
def test_awkward_inputs(layout, shape, dtype, chosen):
    make = Maker(dtype, layout, "cuda")
    inputs = [make(*shape) for _ in "qkv"]
    with kinetrope.backend(chosen):
        for backward in (False, True):
            assert worst(compare(ops.attention, formulas.attention, inputs, backward=backward)).passed


@gpu
@pytest.mark.parametrize(("dtype", "causal_block"), [(torch.float32, None), (torch.bfloat16, 32)], ids=str)
def test_grouped_heads_never_hold_every_score(dtype, causal_block):
    q, k = (torch.zeros(1, 2048, heads, 64, dtype=dtype, device="cuda") for heads in (16, 4))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with kinetrope.backend("torch"):
        ops.attention(q, k, k, causal_block=causal_block)
    assert torch.cuda.max_memory_allocated() - before < 16 * 2048**2 * dtype.itemsize


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "expanded", "gaps"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_backward_gets_a_gradient_with_the_results_strides(layout, compiled):
    """torch 2.11 keeps cuDNN's plan for a shape, whatever the strides."""
    handed = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "flash_attention_for_cpu_backward" in str(function):
                handed.append((args[0].stride(), args[4].stride()))
            return function(*args, **(kwargs or {}))

    def attend(x):
        return _sdpa._within_gpu_limits(*[x.transpose(1, 2)] * 3, None, None, False) * 1

    def spied(graph, inputs):
        return make_boxed_func(lambda *args: run(graph, *args))

    def run(function, *args):
        with Spy():
            return function(*args)

    torch.compiler.reset()
    x = torch.randn(2, 5, 3, 8, requires_grad=True)
    out = (torch.compile(attend, backend=aot_autograd(fw_compiler=spied), fullgraph=True) if compiled else attend)(x)
    grad = lay_out(torch.randn(out.shape), layout)
    out.backward(grad) if compiled else run(out.backward, grad)
    ((given, expected),) = handed
    assert given == expected
