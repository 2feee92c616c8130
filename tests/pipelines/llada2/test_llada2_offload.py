"""TIDE offload, with both stores on the CPU."""

import gc
import mmap
from dataclasses import astuple
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

from kinetrope.models import LLaDA2Config
from kinetrope.pipelines import TideOffloadStats
from kinetrope.pipelines.llada2 import offload
from tests.models.llada2 import tiny

GIB = 2**30


def residents(experts):
    return [e for e, slot in enumerate(experts.slots) if slot < experts.budget]


def assert_same_weights(experts, whole):
    for e in range(tiny.CONFIG.num_experts):
        assert_close(experts.weights_of(e), whole.weights_of(e), atol=0, rtol=0)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("budget", [0, 1, 4])
def test_tokens_do_not_change(budget, cache):
    model = tiny.model(gpu_experts=budget)
    tokens, records = tiny.generate(model, steps=2, predictive_offload_enabled=True, prefix_cache=cache)
    assert tokens == tiny.generate(tiny.model(), steps=2)[0]
    stats = [record.offload_stats for record in records]
    assert all(step.promotions == step.demotions for step in stats)
    assert any(step.promotions for step in stats) == bool(budget)
    assert stats[-1].cpu_tokens + stats[-1].gpu_tokens == (4 if cache else 20) * 2 * 2
    assert min(astuple(stats[0])[6:]) > 0
    assert model.offload.take_stats() == TideOffloadStats()


def test_a_model_made_in_inference_mode_refreshes_outside_it():
    with torch.inference_mode():
        model = tiny.model(gpu_experts=2)
    _, records = tiny.generate(model, gen_length=2, prefix_cache=False)
    assert records[0].offload_stats.promotions


def test_a_refresh_moves_weights_between_two_stores():
    model, whole = tiny.model(gpu_experts=3), tiny.model().layers[1].mlp.experts
    experts, x = model.layers[1].mlp.experts, torch.randn(4, 32)
    assert (len(experts.resident.down_proj), len(experts.host[1]), residents(experts)) == (3, 6, [0, 1, 2])

    def call(chosen, refresh):
        chosen = torch.tensor(chosen)
        assert_close(experts(x, chosen, refresh), whole(x, chosen))
        return residents(experts), astuple(model.offload.take_stats())[:6]

    assert call([[7, 6], [7, 5], [7, 4], [7, 1]], False) == ([0, 1, 2], (1, 7, 1, 4, 0, 0))
    assert call([[7, 6], [7, 5], [7, 4], [7, 1]], True) == ([1, 4, 7], (6, 2, 3, 2, 2, 2))  # ties go to lower ids
    assert call([[3], [3], [3], [3]], True) == ([3, 4, 7], (4, 0, 1, 0, 1, 1))  # idle experts are no target
    assert experts.resident.down_proj[experts.slots[7]].equal(whole.down_proj[7])
    assert_same_weights(experts, whole)


@pytest.mark.parametrize("copies", range(5))
def test_an_interrupted_refresh_loses_no_weight(monkeypatch, copies):
    experts, whole = (tiny.model(gpu_experts=n).layers[1].mlp.experts for n in (2, None))
    x, chosen = torch.randn(1, 32), torch.tensor([[5, 6]])
    copy, left = torch.Tensor.copy_, iter(range(copies))

    def interrupted(*args, **kwargs):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return copy(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.Tensor, "copy_", interrupted)
        experts(x, chosen, True)
    assert_same_weights(experts, whole)
    assert_close(experts(x, chosen, True), whole(x, chosen))
    assert residents(experts) == [5, 6]


@pytest.mark.parametrize(
    ("most", "free", "total", "budget"),
    [(128, 22, 24, 128), (256, 22, 24, 176), (256, 6, 8, 40), (256, 1, 8, 0), (999, 75, 80, 256)],
)
def test_the_budget_for_mini(monkeypatch, most, free, total, budget):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * GIB, total * GIB))
    monkeypatch.setattr(offload, "check_fits", Mock())
    plan = offload.budget_offload(LLaDA2Config(), torch.device("cuda"), torch.bfloat16, most, 1.5)
    assert astuple(plan)[:3] == (budget < 256, budget, 6 << 20)


def test_experts_too_large_for_the_host_are_refused():
    with pytest.raises(ValueError, match="the offloaded experts would take"):
        offload.budget_offload(LLaDA2Config(num_experts=2**20), torch.device("cpu"), torch.bfloat16, 8, 1.5)


def test_a_store_is_pinned_in_whole_pages_while_its_owner_lives(monkeypatch):
    runtime, owner = Mock(), torch.nn.Module()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", runtime.check)
    store = offload._host_store(owner, (3, 1000), torch.bfloat16, pinned=True)
    address, size, _ = runtime.cudaHostRegister.call_args.args
    runtime.check.assert_called_once_with(runtime.cudaHostRegister.return_value)
    assert (store.shape, store.data_ptr(), address % mmap.PAGESIZE, size % mmap.PAGESIZE) == ((3, 1000), address, 0, 0)
    assert store.untyped_storage().data_ptr() == address  # which `is_pinned` asks about
    assert store.nbytes <= size < store.nbytes + mmap.PAGESIZE
    runtime.cudaHostUnregister.assert_not_called()
    del owner
    gc.collect()
    runtime.cudaHostUnregister.assert_called_once_with(address)


def test_what_would_part_the_stores_is_refused():
    model = tiny.model(gpu_experts=3)
    assert model.to("cpu").float() is model
    with pytest.raises(ValueError, match="cannot be moved or cast"):
        model.half()
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    with pytest.raises(ValueError, match="has no state_dict"):
        model.state_dict()
    with pytest.raises(ValueError, match="gpu_experts must be at least 0"):
        tiny.model(gpu_experts=-1)
