import copy
import sys
import warnings
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from kinetrope.integrations.adaln_cache import AdaLNCache
from tests.integrations.adaln_cache import tiny

PLANS = tiny.SCHEDULE.plans()
EMBEDDING = torch.linspace(-1, 1, 16).view(2, 8)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def layer():
    return nn.Sequential(nn.SiLU(), nn.Linear(8, 4))


def call(cache, layer, embedding=EMBEDDING, name="layer"):
    """Every result in these tests is compared with the layer's own."""
    embedding = embedding.clone()
    cache.prepare(embedding)
    result, expected = cache.project(name, layer, embedding), layer(embedding)
    assert result.dtype == expected.dtype and result.equal(expected)
    return result


def counts(cache):
    return cache.hits, cache.misses


def warm(layer, **options):
    cache = AdaLNCache(**options)
    call(cache, layer)
    return cache


@contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def precision(name):
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_hit_computes_nothing(layer, mode):
    with mode():
        cache = warm(layer)
        cache.prepare(EMBEDDING)
        assert cache.project("layer", layer, EMBEDDING, pytest.fail).equal(layer(EMBEDDING))
    assert counts(cache) == (1, 1) and cache.nbytes == 32


def test_a_schedule_longer_than_the_budget_hits_on_its_first_steps(layer):
    cache = AdaLNCache(2 * 32 + 31)
    for _ in range(3):
        for step in range(5):
            call(cache, layer, EMBEDDING + step)
    assert counts(cache) == (4, 11) and cache.nbytes == 64


@pytest.mark.parametrize("budget", [-1, 1.5, True, None])
def test_the_budget_is_a_whole_number(budget):
    with pytest.raises((TypeError, ValueError), match="max_bytes must be"):
        AdaLNCache(budget)


def test_gradients_bypass_it(layer):
    cache = warm(layer)
    with torch.enable_grad():
        assert cache.project("layer", layer, cache._prepared.embedding).requires_grad
        assert call(cache, layer).requires_grad
    assert counts(cache) == (0, 1)


def test_compiling_bypasses_it(layer):
    cache = warm(layer)

    def forward(embedding):
        cache.prepare(embedding)
        return cache.project("layer", layer, embedding)

    assert torch.compile(forward, backend="eager", fullgraph=True)(EMBEDDING).equal(layer(EMBEDDING))
    assert counts(cache) == (0, 1)


def test_a_graph_capture_bypasses_it(layer, monkeypatch):
    cache = warm(layer)
    monkeypatch.setattr("kinetrope.integrations.adaln_cache.memo.is_capturing", lambda device: True)
    call(cache, layer)
    assert counts(cache) == (0, 1)


def test_a_budget_of_zero_bypasses_it(layer):
    assert counts(warm(layer, max_bytes=0)) == (0, 0)


def test_only_the_prepared_embedding_is_looked_up(layer):
    cache, embedding = warm(layer), EMBEDDING.clone()
    cache.prepare(embedding)
    cache.project("layer", layer, embedding.clone())
    assert cache.project("layer", layer, embedding.add_(1)).equal(layer(embedding))
    assert counts(cache) == (0, 1)


@pytest.mark.parametrize(
    "hook",
    [
        lambda layer: layer.register_forward_hook(lambda _, __, out: out + 1),
        lambda layer: layer.register_forward_pre_hook(lambda _, given: given[0] + 1),
        lambda layer: layer[1].register_forward_hook(lambda _, __, out: out + 1),
        lambda layer: layer[1].register_forward_pre_hook(lambda _, given: given[0] + 1),
        lambda layer: layer[1].register_full_backward_hook(lambda *_: None),
        lambda layer: layer[1].register_full_backward_pre_hook(lambda *_: None),
        lambda layer: register_module_forward_hook(lambda _, __, out: out + 1),
        lambda layer: register_module_forward_pre_hook(lambda _, given: given[0] + 1),
    ],
)
def test_a_hooked_projection_is_computed_and_not_stored(layer, hook):
    cache = warm(layer)
    with hook(layer):
        call(cache, layer), call(cache, layer)
    assert counts(cache) == (0, 3) and cache.nbytes == 0


def test_a_wrapped_forward_is_computed_and_not_stored(layer):
    cache = warm(layer)
    layer[1].forward = lambda x: 2 * nn.Linear.forward(layer[1], x)
    call(cache, layer), call(cache, layer)
    assert counts(cache) == (0, 3) and cache.nbytes == 0


def test_weights_without_version_counters_are_computed_and_not_stored():
    with torch.inference_mode():
        layer = nn.Linear(8, 4)
        cache = warm(layer)
        layer.weight.add_(1)
        call(cache, layer)
    assert counts(cache) == (0, 2) and cache.nbytes == 0


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.register_buffer("offset", torch.zeros(4))
        self.stacked, self.active, self.scales, self.quant_method = (torch.randn(2, 8, 4),), [0], {"a": 1.0}, nn.Tanh

    def forward(self, x):
        delta = sum(x @ self.stacked[0][slot] for slot in self.active)
        return self.quant_method()(super().forward(x) + self.scales["a"] * delta + self.offset)


def swap_storage(layer):
    """Likely back at its first address, and with its version unchanged."""
    values = layer.weight + 1
    layer.weight.data = torch.empty(0)
    layer.weight.data = values.clone()


CHANGES = {
    "weight written": lambda layer: layer.weight.mul_(2),
    "weight written through .data": lambda layer: layer.weight.data.add_(0.1),
    "bias written": lambda layer: layer.bias[0].add_(1),
    "buffer written": lambda layer: layer.offset.add_(1),
    "weight replaced": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(4, 8))),
    "weight moved": swap_storage,
    "weight cast and cast back": lambda layer: layer.bfloat16().float(),
    "weights loaded": lambda layer: layer.load_state_dict(Adapted().state_dict()),
    "stacked LoRA written": lambda layer: layer.stacked[0].add_(1),
    "LoRA slice activated": lambda layer: layer.active.append(1),
    "LoRA scaled": lambda layer: layer.scales.update(a=0.5),
    "quantisation method": lambda layer: setattr(layer, "quant_method", nn.Sigmoid),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_projection_misses_once_and_replaces_its_entry(change):
    layer = Adapted()
    cache = warm(layer)
    before = call(cache, layer)
    CHANGES[change](layer)
    assert not call(cache, layer).equal(before)
    call(cache, layer)
    assert counts(cache) == (2, 2) and cache.nbytes == 32


def test_another_module_or_name_misses(layer):
    cache = warm(layer)
    call(cache, layer, name="other"), call(cache, nn.Sequential(*layer))
    assert counts(cache) == (0, 3)


def test_a_result_that_was_written_to_is_never_served(layer):
    cache = AdaLNCache()
    call(cache, layer).zero_(), call(cache, layer).zero_(), call(cache, layer)
    assert counts(cache) == (1, 2)


def test_other_timesteps_or_embedder_weights_are_another_key():
    model, cache = tiny.Native(), AdaLNCache()
    model.cached(cache, PLANS[1]), model.cached(cache, PLANS[1][:2])
    model.time_embedder.proj_in.weight.data.mul_(2)
    assert model.cached(cache, PLANS[1]).equal(model.compute(tiny.BLOCK, model.embed(PLANS[1])))
    assert counts(cache) == (0, 3) and len(cache._stored) == 3


MATMUL = torch.backends.cuda.matmul
SETTINGS = {
    "precision": lambda: precision("medium"),
    "autocast": lambda: torch.autocast("cpu"),
    "autocast dtype": lambda: torch.autocast("cpu", torch.float16),
    "tf32": lambda: setting(MATMUL, "allow_tf32", True),
    "fp32_precision": lambda: setting(MATMUL, "fp32_precision", "tf32"),
    "fp32_precision on a CPU": lambda: setting(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
    "bf16 reduction": lambda: setting(MATMUL, "allow_bf16_reduced_precision_reduction", False),
    "fp16 reduction": lambda: setting(MATMUL, "allow_fp16_reduced_precision_reduction", False),
    "fp16 accumulation": lambda: setting(MATMUL, "allow_fp16_accumulation", True),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_other_numerical_settings_are_another_key(layer, name):
    with precision("highest"):
        cache = warm(layer)
        with SETTINGS[name]():  # after `prepare`: what counts is the moment of the lookup
            cache.project("layer", layer, cache._prepared.embedding)
            assert counts(cache) == (0, 2)
            call(cache, layer)
        call(cache, layer)
    assert counts(cache) == (2, 2)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("memo") / "sidecar").path


@pytest.fixture
def served(path):
    model, cache = tiny.Native(), AdaLNCache()
    cache.use_sidecar(path, model)
    return model, cache


def is_served(model, cache, plan=PLANS[1], name=tiny.BLOCK):
    before = cache.table_hits
    assert model.cached(cache, plan, name).equal(model.compute(name, model.embed(plan)))
    return cache.table_hits > before


def test_a_miss_is_served_from_the_sidecar_or_else_computed(served):
    assert all(is_served(*served, plan, name) for plan in PLANS for name in (tiny.BLOCK, tiny.FINAL))
    assert not is_served(*served, (0.3, 0.4)) and not is_served(*served, PLANS[1])
    assert counts(served[1]) == (1, 7)


def test_a_changed_or_hooked_projection_is_not_served_from_the_sidecar(served):
    model, _ = served
    with model.get_submodule(tiny.FINAL).register_forward_hook(lambda _, __, out: out + 1):
        assert not is_served(*served, name=tiny.FINAL)
    model.get_submodule(tiny.BLOCK).weight.add_(1)
    assert not is_served(*served) and is_served(*served, name=tiny.FINAL)


@pytest.mark.parametrize("name", ["autocast", "precision"])
def test_the_sidecar_is_not_read_under_other_settings(served, name):
    model, cache = served
    embedding = model.embed(PLANS[1])
    cache.prepare(embedding)
    with SETTINGS[name]():
        cache.project(tiny.BLOCK, model.get_submodule(tiny.BLOCK), embedding, lambda: torch.ones(1))
    assert cache.table_hits == 0 and is_served(*served)


def test_another_environment_drops_the_sidecar_for_good(served):
    with precision("high"), pytest.warns(UserWarning, match="precision is 'highest' in the cache and 'high' now"):
        assert not is_served(*served)
    assert not is_served(*served, PLANS[2])


def load_lora(model, _):
    owner = model.get_submodule("blocks.0.adaln_proj")
    owner.linear = nn.Sequential(owner.linear)


CLEARING = {
    "moved": lambda model, _: model.to("meta"),
    "cast": lambda model, _: model.double(),
    "cast inside another": lambda model, _: nn.Sequential(model).double(),
    "weights loaded": lambda model, _: model.load_state_dict(tiny.weights()),
    "LoRA loaded": load_lora,
    "the request's LoRA": lambda _, cache: cache.begin_request(adapter=(1, "lora.safetensors", 0.5)),
    "the request's contract": lambda _, cache: cache.begin_request(schedule=replace(tiny.SCHEDULE, num_steps=4)),
    "by hand": lambda _, cache: cache.clear(),
}


@pytest.mark.parametrize("event", CLEARING)
def test_clearing_drops_the_entries_and_the_sidecar_but_not_the_counts(served, event):
    model, cache = served
    assert is_served(*served) and not is_served(*served) and cache.nbytes
    with warnings.catch_warnings(record=True, action="always") as warned:
        CLEARING[event](model, cache)
    assert cache.nbytes == 0 and not cache._stored and cache._precomputed is None and counts(cache) == (1, 1)
    assert ["num_steps is 3 in the cache and 4" in str(each.message) for each in warned] == [True] * (
        "contract" in event
    )


def test_what_changes_nothing_clears_nothing(served):
    model, cache = served
    model.to("cpu")
    cache.begin_request(schedule=tiny.SCHEDULE)
    assert is_served(*served)
    cache.begin_request(adapter=(1, "lora", 0.5))
    model.cached(cache, PLANS[1])
    cache.begin_request(adapter=(1, "lora", 0.5))
    assert cache.nbytes


def test_a_model_and_a_cache_take_one_of_each_other_until_detached(served):
    model, cache = served
    with pytest.raises(ValueError, match="already has an AdaLN cache"):
        AdaLNCache().watch(model)
    with pytest.raises(ValueError, match="already serves another model"):
        cache.watch(tiny.Native())
    cache.detach()
    assert [set(vars(part)) for part in model.modules()] == [set(vars(part)) for part in tiny.Native().modules()]


def test_a_copy_starts_cleared_and_follows_its_own_model(served):
    assert is_served(*served)
    model, cache = copy.deepcopy(served)
    assert not is_served(model, cache) and cache.nbytes
    model.double()
    assert not cache.nbytes and served[1].nbytes


def test_ranks_hit_only_if_all_do(layer, path, monkeypatch):
    others, votes = iter([1, 0, 1, 1]), []

    def all_reduce(vote, operation, group):
        assert operation == dist.ReduceOp.MIN and group == "ranks"
        votes.append(int(vote))
        vote.clamp_(max=next(others))

    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    cache = warm(layer, group="ranks")
    call(cache, layer), call(cache, layer)
    with layer.register_forward_hook(lambda *_: None):  # a rank that cannot store still votes, or the others would hang
        call(cache, layer)
    assert votes == [0, 1, 1, 0] and counts(cache) == (1, 3)
    with pytest.raises(ValueError, match="cannot serve a tensor-parallel model"):
        cache.use_sidecar(path, tiny.Native())


@pytest.mark.parametrize("method", [AdaLNCache.attach, AdaLNCache.load_transformer])
@pytest.mark.parametrize("installed", [None, ModuleType("diffusers")], ids=["absent", "old"])
def test_without_diffusers_it_says_what_to_install(method, installed, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", installed)
    with pytest.raises(ImportError, match=r"needs diffusers 0\.43 or later: pip install -U diffusers"):
        method("anything")


@pytest.mark.parametrize("optimiser", [torch.optim.AdamW, torch.optim.SGD])
def test_a_fused_optimisers_step_is_seen(optimiser):
    cache, (stepped, other), embedding = AdaLNCache(), (nn.Linear(4, 4) for _ in range(2)), torch.randn(1, 4)

    def project():
        cache.prepare(embedding)
        return cache.project("stepped", stepped, embedding), cache.project("other", other, embedding)

    project()
    with torch.enable_grad():
        stepped(embedding).sum().backward()
    optimiser(stepped.parameters(), lr=0.1, fused=True).step()
    assert project()[0].equal(stepped(embedding))
    assert cache.hits == 1
