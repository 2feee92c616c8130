"""Code that another tool puts in a library's place runs, whether that was before the patch or after it."""

import copy
import functools
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from diffusers.models import normalization
from diffusers.models.transformers import transformer_flux2, transformer_wan, transformer_z_image
from torch import nn
from torch.testing import assert_close
from transformers.models.llama import modeling_llama
from transformers.models.qwen3 import modeling_qwen3

import kinetrope
from kinetrope.integrations import _methods
from tests.integrations.patching import tiny_diffusers
from tests.integrations.patching.transformers_models.test_language_models import IDS, language_model, logits


def build(name):
    if name in tiny_diffusers.MODELS:
        return tiny_diffusers.build(name), lambda model: tiny_diffusers.infer(model, tiny_diffusers.inputs(name))
    return language_model(name), torch.no_grad()(lambda model: model(IDS, use_cache=False).logits)


def bend(value):
    return (bend(value[0]), *value[1:]) if isinstance(value, tuple) else value.abs()


def in_float32_only(function):
    """Like a clamp to float16's range, it would pass a rehearsal in float64."""

    @functools.wraps(function)
    def replacement(*args, **kwargs):
        is_float32 = any(getattr(x, "dtype", None) is torch.float32 for x in (*args, *kwargs.values()))
        result = function(*args, **kwargs)
        return bend(result) if is_float32 else result

    return replacement


PLACES = [
    ("z-image", transformer_z_image.FeedForward, "_forward_silu_gating"),
    ("z-image", transformer_z_image.FeedForward, "forward"),
    ("z-image", normalization.RMSNorm, "forward"),
    ("wan", transformer_wan.WanAttnProcessor, "__call__"),
    ("wan", transformer_wan.WanTransformerBlock, "forward"),
    ("wan", nn.RMSNorm, "forward"),
    ("wan", F, "layer_norm"),
    ("wan", torch, "rms_norm"),
    ("qwen3", modeling_qwen3.Qwen3RMSNorm, "__call__"),
    ("flux2", transformer_flux2.Flux2Attention, "forward"),
    ("flux2", nn.SiLU, "forward"),
    ("llama", modeling_llama.LlamaAttention, "forward"),
    ("llama", modeling_llama, "rotate_half"),
    ("llama", F, "scaled_dot_product_attention"),
    ("qwen3", modeling_qwen3.Qwen3RMSNorm, "forward"),
]


@pytest.mark.parametrize("patch_first", [True, False], ids=["patch first", "replace first"])
@pytest.mark.parametrize(("name", "owner", "method"), PLACES, ids=lambda x: getattr(x, "__name__", x))
def test_a_replaced_function_runs_until_it_is_put_back(name, owner, method, patch_first, monkeypatch):
    monkeypatch.setattr(_methods, "_SURVEYS", SimpleNamespace())  # as in a new process
    stock, run = build(name)
    patched, before = copy.deepcopy(stock), run(stock)
    if patch_first:
        kinetrope.patch(patched)
    with monkeypatch.context() as replacing:
        replacing.setattr(owner, method, in_float32_only(getattr(owner, method)))
        summary = kinetrope.patch(patched)
        assert not run(stock).allclose(before, atol=1e-3)
        assert_close(run(patched), run(stock), rtol=1e-4, atol=1e-4)
    run(patched)
    counted = summary.fallbacks
    assert_close(run(patched), before, rtol=1e-4, atol=1e-4)
    assert summary.fallbacks == counted


@pytest.mark.parametrize("owner", [transformers.DynamicCache, transformers.DynamicLayer])
def test_a_replaced_cache_update_runs_in_generate(owner, monkeypatch):
    stock = language_model("llama")
    kinetrope.patch(patched := copy.deepcopy(stock))
    before = logits(patched)
    monkeypatch.setattr(owner, "update", in_float32_only(owner.update))
    assert not logits(stock).allclose(before, atol=1e-3)
    assert_close(logits(patched), logits(stock))


def test_a_module_that_is_given_another_class_runs_that_ones_code():
    class Bent(modeling_llama.LlamaRMSNorm):
        def forward(self, hidden_states):
            return bend(super().forward(hidden_states))

    stock, run = build("llama")
    kinetrope.patch(patched := copy.deepcopy(stock))
    stock.model.norm.__class__ = patched.model.norm.__class__ = Bent
    assert_close(run(patched), run(stock))


@pytest.mark.parametrize(
    "path", ["transformer_blocks.0.ff.act_fn", "single_transformer_blocks.0.attn.mlp_act_fn.gate_fn"]
)
def test_a_gate_of_ones_own_runs_whatever_its_name(path):
    class BentSwiGLU(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return bend(self.inner(x))

    stock, run = build("flux2")
    before = run(stock)
    stock.set_submodule(path, BentSwiGLU(stock.get_submodule(path)))
    kinetrope.patch(patched := copy.deepcopy(stock))
    assert not run(stock).allclose(before, atol=1e-3)
    assert_close(run(patched), run(stock), rtol=1e-4, atol=1e-4)


def test_a_function_that_is_replaced_after_compiling_runs(monkeypatch):
    torch.compiler.reset()
    stock, run = build("llama")
    kinetrope.patch(patched := copy.deepcopy(stock))
    patched.model.layers[0].compile(backend="eager", fullgraph=True)
    before = run(patched)
    monkeypatch.setattr(sys.modules[type(stock).__module__], "rotate_half", lambda x: x)
    assert not run(stock).allclose(before, atol=1e-3)
    assert_close(run(patched), run(stock))


@pytest.mark.slow
def test_patching_another_model_compiles_nothing_again(monkeypatch):
    monkeypatch.setattr(_methods, "_SURVEYS", SimpleNamespace())
    torch.compiler.reset()
    (model, run), graphs = build("wan"), []
    kinetrope.patch(model)
    model.blocks[0].compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    run(model)
    kinetrope.patch(build("llama")[0])
    run(model)
    assert len(graphs) == 1
