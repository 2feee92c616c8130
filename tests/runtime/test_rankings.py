"""`auto` follows what was measured: the user's file, then the table that is shipped, then the op's own order."""

import sys
from dataclasses import replace

import pytest
import torch

import kinetrope
from kinetrope import ops
from kinetrope.ops.attention import shared
from kinetrope.runtime import tuning_file
from kinetrope.runtime.context import targeting
from kinetrope.runtime.launch import recording
from kinetrope.runtime.tuning_file import Ranking, Tuning
from tests.ops.support import H100, names_of, noting_routes

CARD = replace(H100, gpu="Some Card")
KEY = "dense-attention/16-bit/64-few/few-keys"


@pytest.fixture(autouse=True)
def rank(tmp_path, monkeypatch):
    monkeypatch.setenv("KINETROPE_TUNING", str(tmp_path))
    torch.compiler.reset()
    return lambda key, *routes: tuning_file.save(CARD.gpu, Tuning({}, {key: Ranking(routes, {})}))


def route_of(*shape, dtype=torch.bfloat16, gradients=False, expanded=False, **options):
    x = torch.empty(shape or (1, 9, 2, 64), dtype=dtype, device="meta", requires_grad=gradients)
    with targeting(CARD), noting_routes() as routes:
        ops.attention(x, x, x[:, :1].expand_as(x) if expanded else x, **options)
    return routes[0]


def test_no_route_is_shipped_as_a_default_without_a_cards_measurement(request):
    measured = [file.read_text() for file in (request.config.rootpath / "results").rglob("tuning.json")]
    assert all(any(key in text for text in measured) for table in tuning_file.SHIPPED.values() for key in table)
    assert tuning_file.SHIPPED or route_of() == "sdpa"


def test_the_users_file_comes_before_the_shipped_table(rank, monkeypatch):
    monkeypatch.setitem(tuning_file.SHIPPED, "sm_90", {KEY: ("hopper", "sdpa")})
    assert route_of() == "hopper"
    rank(KEY, "triton", "hopper")
    assert route_of() == "triton"


def test_a_route_that_cannot_serve_a_call_leaves_it_to_the_next_fastest(rank):
    rank(KEY, "of a later release", "hopper", "sdpa", "triton")
    assert [route_of(), route_of(expanded=True)] == ["hopper", "sdpa"]


def test_a_route_that_failed_one_kind_of_call_is_taken_for_no_other_of_that_op(rank):
    rank(KEY, "hopper", "triton")
    rank("ring-attention/16-bit/64-few", "hopper")
    failed = Ranking((), dict.fromkeys(("hopper", "sdpa"), "a wrong result"))
    tuning_file.save(CARD.gpu, Tuning({}, {"dense-attention/16-bit/96-many": failed}))
    assert route_of() == "triton" and route_of(1, 9, 2, 128) == "torch"
    with targeting(CARD):
        assert tuning_file.rejected(torch.device("meta"), "ring-attention/16-bit/64-few") == ()


@pytest.mark.parametrize(
    "other",
    [
        {"dtype": torch.float32},
        {"gradients": True},
        {"return_lse": True},
        {"causal_block": 1},
        {"causal_block": 1, "window": 4},
    ],
    ids=str,
)
def test_a_ranking_holds_only_for_the_kind_of_call_that_was_timed(rank, other):
    unranked = route_of(**other), route_of(1, 200, 2, 64), route_of(1, 9, 2, 128)
    rank(KEY, "triton")
    assert route_of() == "triton"
    assert (route_of(**other), route_of(1, 200, 2, 64), route_of(1, 9, 2, 128)) == unranked


def test_a_forced_backend_comes_first(rank):
    rank(KEY, "hopper")
    with kinetrope.backend("sdpa"):
        assert route_of() == "sdpa"


def test_a_rings_ranking_holds_with_gradients_too(rank):
    rank("ring-attention/16-bit/64-few", "hopper")
    ring = ops.RingKV(3, 9, 2, 64, dtype=torch.bfloat16, device="meta")
    x = torch.empty(1, 9, 2, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
    with targeting(CARD), noting_routes() as routes:
        assert ops.ring_attention(x, x, x, ring).requires_grad
    assert routes == ["hopper"]


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
def test_it_holds_under_torch_compile(rank, dynamic, gradients):
    """On a CPU, where the default is SDPA and the ranked kernel is interpreted."""
    rank(KEY + "/training" * gradients, "hopper", "triton", "sdpa")
    compiled = torch.compile(ops.attention, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for tokens, expected in ((9, {"attention_kernel"}), (11, {"attention_kernel"}), (130, set())):
        x = torch.randn(1, tokens, 2, 64, dtype=torch.float16, requires_grad=gradients)
        with targeting(CARD), recording() as launched:
            compiled(x, x, x)
        assert names_of(launched) == expected


def test_an_exported_graph_holds_nothing_of_this_card(rank):
    class Attends(torch.nn.Module):
        def forward(self, x):
            return ops.attention(x, x, x)

    rank(KEY, "triton")
    with targeting(CARD):
        graph = str(torch.export.export(Attends(), (torch.randn(1, 9, 2, 64).half(),)))
    assert "scaled_dot_product_attention" in graph


def test_the_8_bit_products_are_ranked(rank):
    x = ops.quantize(torch.randn(3, 16), torch.int8)
    rank("quantized-linear/int8/few", "scaled-mm", "triton", "int-mm")
    with targeting(CARD), noting_routes() as routes:
        ops.quantized_linear(x, x)
    assert routes == ["triton"]


def test_without_gluon_the_hopper_kernel_says_so_and_steps_aside(rank, monkeypatch):
    monkeypatch.setattr(shared, "gluon_obstacle", shared.gluon_obstacle.__wrapped__)
    monkeypatch.delitem(sys.modules, "kinetrope.kernels.attention.hopper.forward", raising=False)
    monkeypatch.setitem(sys.modules, "triton.experimental.gluon.language.nvidia.hopper", None)
    rank(KEY, "hopper", "triton")
    assert route_of() == "triton"
    with kinetrope.backend("hopper"), pytest.raises(ImportError, match="Gluon is missing or has changed"):
        route_of()


@pytest.mark.gpu
def test_a_gluon_that_imports_but_no_longer_compiles_it(monkeypatch):
    def changed(*arguments, **options):
        raise TypeError("warp_specialize() takes other arguments now")

    monkeypatch.setattr("kinetrope.runtime.launch.Launch.compile", changed)
    why = shared.gluon_obstacle.__wrapped__(torch.device("cuda", 0))
    assert "has changed" in why and "takes other arguments now" in why


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_every_route_of_dense_attention_can_be_asked_under_torch_compile(dynamic):
    key, x = "dense-attention/16-bit/64-some/few-keys", torch.randn(1, 130, 1, 64, device="cuda").bfloat16()
    ranking = Ranking(("cudnn", "hopper", "triton"), {})
    tuning_file.save(torch.cuda.get_device_name(), Tuning({}, {key: ranking}))
    with noting_routes() as routes:
        expected = ops.attention(x, x, x)
        found = torch.compile(ops.attention, fullgraph=True, backend="aot_eager", dynamic=dynamic)(x, x, x)
    assert routes[0] in ranking.fastest_first and found.equal(expected)
