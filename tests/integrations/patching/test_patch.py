"""Patching and unpatching, refusals, and living beside whatever else is done to a model."""

import copy
import functools
import pickle
import subprocess
import sys
from importlib import metadata

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.models.llama import modeling_llama as llama
from transformers.models.smolvlm import modeling_smolvlm as smolvlm

import kinetrope
from kinetrope.integrations.patching import PatchError
from kinetrope.integrations.patching.known import OLDEST
from tests.integrations.patching import tiny
from tests.integrations.patching.library import rewrite
from tests.integrations.patching.tiny import assert_same_generation, generate, gradients, infer


def attributes(model):
    return [(type(module), set(vars(module))) for module in model.modules()]


def test_a_patch_does_not_leak(launches):
    model, other = tiny.build(), tiny.build()
    inputs = tiny.prompt()
    before, other_before = generate(model, inputs, new=2), generate(other, inputs, new=2)
    namespaces = [llama, smolvlm, *{cls for module in model.modules() for cls in type(module).__mro__}]
    layout, contents = attributes(model), [dict(vars(namespace)) for namespace in namespaces]

    kinetrope.patch(model)
    assert_close(generate(other, inputs, new=2).logits, other_before.logits, rtol=0, atol=0)
    assert not launches
    assert [dict(vars(namespace)) for namespace in namespaces] == contents
    infer(model, inputs)
    count = len(launches)

    kinetrope.unpatch(model)
    assert_close(generate(model, inputs, new=2).logits, before.logits, rtol=0, atol=0)
    assert len(launches) == count
    assert attributes(model) == layout


def test_parameters_state_and_random_numbers_are_untouched():
    model = tiny.build()
    parameters, state, random = list(model.parameters()), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    kinetrope.patch(model)
    assert all(now is then for now, then in zip(model.parameters(), parameters, strict=True))
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)


def test_patching_and_unpatching_twice_are_harmless():
    stock, patched, first = tiny.pair()
    second = kinetrope.patch(patched)
    infer(patched, tiny.prompt(), is_causal=False)
    assert first.fallbacks.total() == tiny.LAYERS
    assert (second.replaced, second.fallbacks) == (first.replaced, first.fallbacks)
    for _ in range(2):
        kinetrope.unpatch(patched)
        assert attributes(patched) == attributes(stock)


def test_summary():
    _, patched, summary = tiny.pair()
    assert summary.replaced["model.connector"] == "pixel shuffle"
    assert str(summary).endswith("Calls sent to the original code: none")
    infer(patched, tiny.prompt(), is_causal=False)
    assert str(summary).splitlines() == [
        "Replaced in SmolVLMForConditionalGeneration:",
        "      3  LayerNorm",
        "      1  vision attention",
        "      1  dense embeddings",
        "      1  GELU",
        "      1  pixel shuffle",
        "      1  decode cache",
        "      5  RMSNorm",
        "      2  text attention with RoPE",
        "Calls sent to the original code:",
        "      2  text attention with RoPE: is_causal was changed",
    ]


def test_a_model_inside_another_module_is_found():
    holder = nn.ModuleDict({"model": tiny.build(), "norm": nn.LayerNorm(4)})
    replaced = kinetrope.patch(holder).replaced
    assert replaced["model"] == tiny.CACHE
    assert "norm" not in replaced


@pytest.mark.parametrize(("model", "error"), [(nn.LayerNorm(4), PatchError), ("SmolVLM", TypeError)])
def test_an_unknown_model_is_refused_in_a_few_words(model, error):
    with pytest.raises(error, match=type(model).__name__) as raised:
        kinetrope.patch(model)
    assert len(str(raised.value)) < 200


def assert_refused(model, message):
    layout = attributes(model)
    with pytest.raises(PatchError, match=message):
        kinetrope.patch(model)
    assert attributes(model) == layout


class Doubled(llama.LlamaAttention):
    def forward(self, *args, **kwargs):
        return 2 * super().forward(*args, **kwargs)[0], None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: delattr(layer, "scaling"), "has no scaling"),
        (lambda layer: layer.add_module("q_norm", nn.RMSNorm(16)), "unexpected q_norm"),
        (lambda layer: setattr(layer, "__class__", Doubled), "overrides forward"),
    ],
    ids=["attribute", "child", "subclass"],
)
def test_a_changed_module_is_refused(change, message):
    model = tiny.build()
    change(model.model.text_model.layers[-1].self_attn)
    assert_refused(model, rf"text_model\.layers\.1\.self_attn.*{message}")


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "mistral"])
def test_another_text_model_is_patched_or_named(kind):
    model, inputs = tiny.build(text={"model_type": kind}), tiny.prompt()
    expected, summary = generate(model, inputs), kinetrope.patch(model)
    assert summary.stock == ({"model.text_model": "MistralModel"} if kind == "mistral" else {})
    assert_same_generation(generate(model, inputs), expected)


@pytest.mark.parametrize(
    ("owner", "name", "code", "message"),
    [
        (llama.LlamaRMSNorm, "forward", lambda self, hidden_states, gate=None: hidden_states, "takes .*gate"),
        (llama.LlamaRMSNorm, "forward", lambda self, hidden_states: hidden_states * self.weight, "other results"),
        (llama, "rotate_half", lambda x: x.flip(-1), "other results"),
        (smolvlm.SmolVLMConnector, "pixel_shuffle", lambda self, x, scale_factor: x.reshape(1, 4, -1), "other results"),
        (llama, "rotate_half", None, "fails with TypeError"),
    ],
    ids=["signature", "norm", "pairing", "channel order", "broken"],
)
def test_a_changed_library_is_refused(monkeypatch, owner, name, code, message):
    rewrite(monkeypatch, owner, name, code)
    assert_refused(tiny.build(), message)


def test_a_refusal_on_an_old_library_says_to_upgrade(monkeypatch):
    model = tiny.build()
    rewrite(monkeypatch, llama.LlamaRMSNorm, "forward", lambda self, x: x)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.17.0")
    assert_refused(model, "transformers 5.17.0 is too old. Upgrade it with: pip install 'transformers>=5.27'$")
    assert {f"{name}>={version}" for name, version in OLDEST.items()} <= {
        requirement.partition(";")[0] for requirement in metadata.requires("kinetrope")
    }


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(duplicate):
    stock, patched, summary = tiny.pair()
    twin, inputs = duplicate(patched), tiny.prompt()
    kinetrope.unpatch(patched)
    for parameter in patched.parameters():
        parameter.data.zero_()
    found = generate(twin, inputs)
    assert_same_generation(found, generate(stock, inputs))
    assert found.cache.layers[0].ring is not None
    infer(twin, inputs, is_causal=False)
    assert not summary.fallbacks
    assert kinetrope.patch(twin).fallbacks


def test_hooks_fire_on_every_module_in_the_same_order():
    stock, inputs, seen = tiny.build(), tiny.prompt(), []
    for path, module in stock.named_modules():
        module.register_forward_hook(lambda *_, path=path: seen.append(path))
    stock.model.text_model.layers[0].self_attn.k_proj.register_forward_hook(lambda module, args, out: -out)
    expected, order = stock(**inputs, output_hidden_states=True).hidden_states, seen.copy()
    seen.clear()
    kinetrope.patch(stock)
    assert_close(stock(**inputs, output_hidden_states=True).hidden_states, expected)
    assert seen == order


def offload(module):
    """As accelerate does: the weight is on the meta device except during a call."""
    weight, absent = module.weight, nn.Parameter(module.weight.to("meta"))

    def forward(module, *args, **kwargs):
        module.weight = weight
        output = module._old_forward(*args, **kwargs)
        module.weight = absent
        return output

    module.weight, module._old_forward = absent, module.forward
    module.forward = functools.update_wrapper(functools.partial(forward, module), module._old_forward)


@pytest.mark.parametrize("steps", [("offload", "patch"), ("patch", "offload")], ids="-then-".join)
def test_an_offloading_wrapper_stays_outermost(steps, launches):
    model, x = tiny.build(), torch.randn(3, 40)
    norm = model.model.text_model.norm
    expected = norm(x)
    for step in steps:
        offload(norm) if step == "offload" else kinetrope.patch(model)
    assert_close(norm(x), expected)
    kinetrope.unpatch(model)
    assert torch.equal(norm(x), expected)
    assert len(launches) == 1
    assert norm.weight.is_meta


def wrap(module):
    inner = module.forward
    module.forward = lambda x: 2 * inner(x)
    return inner


def test_a_method_hidden_by_a_closure_is_left_alone():
    model, inputs = tiny.build(), tiny.prompt()
    wrap(model.model.text_model.norm)
    expected = infer(model, inputs)
    summary = kinetrope.patch(model)
    assert_close(infer(model, inputs), expected)
    assert summary.skipped == ("model.text_model.norm",)
    assert "model.text_model.norm" in str(summary)


def test_unpatch_reaches_inside_a_closure(launches):
    model, x = tiny.build(), torch.randn(3, 40)
    norm = model.model.text_model.norm
    expected = norm(x)
    kinetrope.patch(model)
    inner = wrap(norm)
    kinetrope.unpatch(model)
    assert torch.equal(norm(x), 2 * expected)
    assert not launches
    norm.forward = inner
    kinetrope.patch(model)
    assert_close(norm(x), expected)


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def add_adapters(model):
    torch.manual_seed(1)
    model.requires_grad_(False)
    for module in list(model.modules()):
        for name, child in module.named_children():
            if name.endswith("_proj"):
                setattr(module, name, LoRA(child))


@pytest.mark.parametrize("steps", [(add_adapters, kinetrope.patch), (kinetrope.patch, add_adapters)])
def test_adapters_train(steps):
    stock, inputs = tiny.build(), tiny.prompt()
    patched = copy.deepcopy(stock)
    add_adapters(stock)
    for step in steps:
        step(patched)
    assert_close(gradients(patched, inputs), gradients(stock, inputs))


@pytest.mark.parametrize(
    "backend",
    [pytest.param("torch", marks=pytest.mark.slow), "triton", pytest.param("cpu", marks=pytest.mark.thorough)],
    indirect=True,
)
def test_compiles_whole_and_once(backend):
    torch.compiler.reset()
    stock, patched, _ = tiny.pair(text={"num_hidden_layers": 1})
    graphs = []

    def record(graph, example):
        graphs.append(graph.code)
        return graph

    def tower_and_text(model, pixels, mask):
        features = model.connector(model.vision_model.encoder(pixels).last_hidden_state)
        plain = model.text_model(inputs_embeds=features).last_hidden_state
        return plain, model.text_model(inputs_embeds=features, attention_mask=mask).last_hidden_state

    compiled = torch.compile(tower_and_text, fullgraph=True, backend=record)
    for _ in range(2):
        inputs = torch.randn(1, 36, 24), torch.tensor([[1, 0, 1, 1]])
        assert_close(compiled(patched.model, *inputs), tower_and_text(stock.model, *inputs))
    assert len(graphs) == 1
    assert ("kinetrope.attention" in graphs[0]) == (backend == "triton")
    # Before torch 2.14, transformers always makes a mask in compiled code, which sends the text layers to its own.
    assert ("kinetrope.rope" in graphs[0]) == (backend == "triton" and torch.__version__ >= "2.14")


@pytest.mark.slow
def test_importing_needs_no_transformers():
    code = "import sys, kinetrope.integrations.patching; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
