"""Which route `auto` takes, and what a forced one refuses."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import kinetrope
from kinetrope import ops
from kinetrope.bench.installation import route_of
from kinetrope.kernels.runtime import toolchain
from kinetrope.kernels.runtime.watch import recording
from kinetrope.ops import _routes
from tests.ops.calls import build, every_call
from tests.ops.support import assert_same, noting_routes

pytest.importorskip("numba")

LEFT_TO_TORCH = {
    "attention": "vendor",
    "attention-causal": "vendor",
    "attention-options": "twin",
    "ring_attention-options": "vendor",
    "varlen_attention": "twin",
    "ring_attention": "vendor",
    "grouped_linear": "vendor",
    **dict.fromkeys(("route_experts", "expert_mlp", "weighted_sum"), "twin"),
}


@every_call
@pytest.mark.parametrize("chosen", ["auto", "cpu"])
def test_cpu_tensors_take_the_cpu_kernel_or_torchs_own(name, chosen):
    call = build(name)
    with kinetrope.backend(chosen), noting_routes() as routes, recording() as launched:
        call.op()
    assert routes == [LEFT_TO_TORCH.get(name, "cpu")] + ["vendor"] * 2 * (name == "expert_mlp")  # its two products
    assert bool(launched) == (name not in LEFT_TO_TORCH)


@every_call
@pytest.mark.parametrize("chosen", ["auto", "cpu"])
def test_a_call_that_needs_gradients_takes_pytorch(name, chosen):
    call = build(name)
    with kinetrope.backend(chosen), recording() as launched:
        call.check(backward=True)
    assert not launched


def test_a_forced_cpu_kernel_never_falls_back():
    x = torch.ones(2, 8)
    with kinetrope.backend("cpu"):
        with pytest.raises(TypeError, match=r"cpu backend takes .* got float64"):
            ops.adaln(x.double())
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
            ops.adaln(forward_ad.make_dual(x, x))


def test_a_traced_or_exported_graph_needs_no_kernel_of_ours():
    module, x = ops.AdaLN(8), torch.randn(2, 8)
    exported = [torch.export.export(module, (x,), strict=strict) for strict in (False, True)]
    for graph in (make_fx(module)(x), *exported, torch.jit.trace(module, x).graph):
        assert "layer_norm" in str(graph) and "kinetrope.adaln" not in str(graph).replace("::", ".")


def test_a_compiled_graph_holds_the_cpu_kernel():
    x = torch.randn(2, 8)
    compiled = torch.compile(lambda x: ops.adaln(x + 1), backend="aot_eager", fullgraph=True)
    with recording() as launched:
        found = compiled(x)
    assert [launch.name for launch in launched] == ["adaln_rows"]
    assert_same(found, ops.adaln(x + 1))


def test_a_lazily_negated_table_turns_the_other_way(backend):
    q, turns = torch.randn(3, 2, 2), torch.polar(torch.ones(3, 1), torch.randn(3, 1))
    assert turns.conj().imag.is_neg()
    torch.testing.assert_close(
        ops.rope(q, None, turns.real, turns.conj().imag), ops.rope(q, None, turns.real, -turns.imag)
    )


@pytest.fixture
def route_on_a_gpu(monkeypatch):
    """Takes the capability, and a function of q. Nothing runs."""
    monkeypatch.setattr(_routes, "triton_obstacle", _routes.triton_obstacle.__wrapped__)

    def route(capability, call, launcher=None):
        monkeypatch.setattr(toolchain, "launcher_obstacle", lambda: launcher)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: capability)
        with FakeTensorMode():
            q = torch.empty(1, 4, 1, 8, dtype=torch.float16, device="cuda:0")
            return route_of(SimpleNamespace(op=call, inputs=[q]))

    return route


@pytest.mark.parametrize(("causal_block", "expected"), [(None, "vendor"), (2, "triton")])
def test_a_gpu_leaves_plain_dense_attention_to_torch(route_on_a_gpu, causal_block, expected):
    assert route_on_a_gpu((9, 0), lambda q: ops.attention(q, q, q, causal_block=causal_block)).name == expected


@pytest.mark.parametrize(("installed", "capability", "why"), [(True, (7, 5), "sm_80"), (False, (9, 0), "pip install")])
def test_a_gpu_without_kernels_takes_the_twin_and_says_why(route_on_a_gpu, monkeypatch, installed, capability, why):
    monkeypatch.setattr(_routes, "TRITON_INSTALLED", installed)
    route = route_on_a_gpu(capability, lambda q: ops.attention(q, q, q, causal_block=2))
    assert route.name == "twin" and why in route.why


def test_a_gpu_whose_launcher_cannot_be_built_warns_and_takes_the_twin(route_on_a_gpu):
    with pytest.warns(UserWarning, match="GPU kernels cannot run.*no compiler"):
        assert route_on_a_gpu((9, 0), lambda q: ops.attention(q, q, q, causal_block=2), "no compiler")[:2] == (
            "twin",
            "no compiler",
        )
    with kinetrope.backend("triton"), pytest.raises(ImportError, match="no compiler"):
        route_on_a_gpu((9, 0), lambda q: ops.attention(q, q, q, causal_block=2), "no compiler")
