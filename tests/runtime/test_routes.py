"""Which route `auto` takes, and what a forced one refuses."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import kinetrope
from kinetrope import ops
from kinetrope.runtime import routes as _routes
from kinetrope.runtime.context import BACKENDS, replanning, targeting
from kinetrope.runtime.dispatch import Op
from kinetrope.runtime.launch import recording
from kinetrope.runtime.targets import TARGETS
from kinetrope.verify.survey import survey
from tests.ops.calls import build, every_call
from tests.ops.support import assert_same, noting_routes

pytest.importorskip("numba")

OTHER_ROUTES = {
    "grouped_linear": "cpu-decode",
    **dict.fromkeys(("attention", "attention-causal", "ring_attention", "ring_attention-options"), "sdpa"),
    **dict.fromkeys(("attention-options", "varlen_attention", "expert_mlp", "weighted_sum"), "torch"),
}


@every_call
@pytest.mark.parametrize("chosen", ["auto", "cpu"])
def test_cpu_tensors_take_the_cpu_kernel_or_torchs_own(name, chosen):
    call = build(name)
    with kinetrope.backend(chosen), noting_routes() as routes, recording() as launched, torch.no_grad():
        call.op()
    products = ["grouped-mm"] * 2 * (name == "expert_mlp")  # it has many rows
    assert routes == [OTHER_ROUTES.get(name, "cpu"), *products]
    assert bool(launched) == routes[0].startswith("cpu")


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
        with pytest.raises(TypeError, match=r"cpu backend cannot run this call: no kernel takes float64"):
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
    monkeypatch.setattr(_routes, "_launcher_obstacle", _routes._launcher_obstacle.__wrapped__)

    def route(capability, call, launcher=None):
        monkeypatch.setattr(_routes, "_why_no_launcher", lambda: launcher)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: capability)
        with FakeTensorMode(), targeting(TARGETS["sm_80"]):
            q = torch.empty(1, 4, 1, 8, dtype=torch.float16, device="cuda:0")
            route, why = survey(SimpleNamespace(op=call, inputs=[q]))[0].chosen
            return SimpleNamespace(name=route.name, why=why)

    return route


@pytest.mark.parametrize(("causal_block", "expected"), [(None, "sdpa"), (2, "triton")])
def test_a_gpu_leaves_plain_dense_attention_to_torch(route_on_a_gpu, causal_block, expected):
    assert route_on_a_gpu((9, 0), lambda q: ops.attention(q, q, q, causal_block=causal_block)).name == expected


@pytest.mark.parametrize(("installed", "capability", "why"), [(True, (7, 5), "sm_80"), (False, (9, 0), "pip install")])
def test_a_gpu_without_kernels_takes_the_twin_and_says_why(route_on_a_gpu, monkeypatch, installed, capability, why):
    monkeypatch.setattr(_routes, "TRITON_INSTALLED", installed)
    route = route_on_a_gpu(capability, lambda q: ops.attention(q, q, q, causal_block=2))
    assert route.name == "torch" and why in route.why


def test_a_gpu_whose_launcher_cannot_be_built_warns_and_takes_the_twin(route_on_a_gpu):
    with pytest.warns(UserWarning, match="GPU kernels cannot run.*no compiler"):
        route = route_on_a_gpu((9, 0), lambda q: ops.attention(q, q, q, causal_block=2), "no compiler")
    assert route.name == "torch" and "not triton, as no compiler" in route.why
    with kinetrope.backend("triton"), pytest.raises(ImportError, match="no compiler"):
        route_on_a_gpu((9, 0), lambda q: ops.attention(q, q, q, causal_block=2), "no compiler")


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"causal_block": 1}, "no masks"),
        ({"key_mask": meta(1, 9, dtype=torch.bool)}, "no masks"),
        ({"softcap": 30.0}, "no soft cap"),
        (dict.fromkeys("qkv", meta(1, 9, 2, 64, dtype=torch.float32)), "bfloat16 and float16"),
        (dict.fromkeys("qkv", meta(1, 9, 2, 256)), "head sizes 64, 72, 80, 96, 128"),
        ({"k": meta(1, 9, 2, 67)[..., :64]}, "multiples of 16 bytes"),
        ({"v": meta(1, 9, 1, 64).expand(-1, -1, 2, -1)}, "positive multiples"),
    ],
)
def test_the_hopper_kernel_says_what_it_does_not_serve(change, why):
    arguments = dict.fromkeys("qkv", meta(1, 9, 2, 64))
    with kinetrope.backend("hopper"), targeting(TARGETS["sm_90"]), recording() as launched:
        ops.attention(**arguments)
        with pytest.raises(ValueError, match=f"the hopper backend cannot run this call: .*{why}"):
            ops.attention(**arguments | change)
    assert [launch.name for launch in launched] == ["attention_hopper_kernel"]


@pytest.mark.parametrize(("device", "arch"), [("cpu", "sm_90"), ("meta", "sm_80"), ("meta", "sm_100")])
def test_it_needs_its_card(device, arch):
    x = torch.empty(1, 9, 2, 64, dtype=torch.bfloat16, device=device)
    with kinetrope.backend("hopper"), targeting(TARGETS[arch]), pytest.raises(ValueError, match="sm_90"):
        ops.attention(x, x, x)


@pytest.mark.parametrize("name", ["hopper", "cudnn", "varlen", "scaled-mm"])
def test_an_op_without_the_forced_route_chooses_for_itself(name):
    with kinetrope.backend(name), noting_routes() as routes:
        ops.adaln(torch.ones(2, 8))
    assert routes == ["cpu"]


def test_a_forced_library_runs_what_auto_would_not_give_it_and_never_falls_back():
    x = meta(1, 9, 2, 64)
    with kinetrope.backend("sdpa"), noting_routes() as routes:
        ops.attention(x, x, x, causal_block=2)
        with pytest.raises(ValueError, match=r"sdpa backend .* no soft cap"):
            ops.attention(x, x, x, softcap=3.0)
    assert routes == ["sdpa"]
    with kinetrope.backend("grouped-mm"), pytest.raises(ValueError, match="no backward"):
        ops.grouped_linear(torch.ones(4, 8, requires_grad=True), torch.ones(1, 8, 8), torch.tensor([4]))


def test_every_route_can_be_forced():
    found = [each for module in sys.modules.copy().values() for each in getattr(module, "__dict__", {}).values()]
    names = {route.name for op in found if type(op) is Op for route in op.routes}
    assert names == set(BACKENDS) - {"auto"}


def test_a_call_that_has_run_before_is_still_seen_by_torchs_tracers():
    x, other = torch.randn(2, 3, 8)
    expected = [ops.adaln(x), ops.adaln(other)][1]
    torch.testing.assert_close(make_fx(lambda x: ops.adaln(x))(x)(other), expected)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert ops.adaln(x).shape == x.shape


def test_a_recent_call_is_recognised_even_with_one_tensor_in_two_places(monkeypatch):
    x, other = torch.randn(3, 8), torch.randn(8, 3).T
    with replanning():
        ops.gated_residual(x, x)
        assert_same(ops.gated_residual(x, other), x + other)
        monkeypatch.setattr(Op, "_plan_once", None)
        assert_same(ops.gated_residual(x, x), x + x)
