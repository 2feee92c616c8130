"""`patch` on each of diffusers' transformers, plain and in 8 bits."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kinetrope
from kinetrope.integrations.patching.known import known_as
from kinetrope.runtime.launch import recording
from tests.integrations.patching import every_diffusers as every, tiny_diffusers as tiny
from tests.integrations.patching.library import quick_patch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

_LATER = "Chroma CogVideoX Cosmos Flux3 Kandinsky5 Krea2 QwenImage21 SanaTransformer HunyuanVideoTransformer3DModel/"
LATER = [key for key in (*every.NAMES, *every.VARIANTS) if key.startswith(tuple(_LATER.split())) and "nabla" not in key]
infer = torch.no_grad()(every.run)


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def gradients(key, model):
    output = every.run(key, model)
    (output * torch.randn(output.shape, generator=torch.Generator().manual_seed(3))).mean().backward()
    return output.detach(), torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


@pytest.mark.parametrize("key", LATER)
def test_outputs_and_gradients(key):
    stock, patched = every.build(key), every.build(key)
    summary = quick_patch(patched)
    for found, expected in zip(gradients(key, patched), gradients(key, stock), strict=True):
        assert error(found, expected) < (1e-3 if "Kandinsky" in key else 1e-5)  # which rounds q and k to bfloat16
    assert tiny.BLOCK in summary.replaced.values() and not summary.fallbacks


@pytest.mark.parametrize("key", LATER)
@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.thorough)], indirect=True)
def test_outputs_on_the_kernels(key, backend):
    stock, patched = every.build(key), every.build(key)
    quick_patch(patched)
    with recording() as launched:
        assert error(infer(key, patched), infer(key, stock)) < (1e-3 if "Kandinsky" in key else 1e-5)
    rotates = "Sana" not in key and key != "CogVideoXTransformer3DModel"
    assert {launch.name.partition("_")[0] for launch in launched} >= {"adaln", *["rope"] * rotates}


@pytest.mark.parametrize("key", [key for key in LATER if "Kandinsky" not in key and "extra_pos" not in key])
def test_bfloat16_errs_at_most_twice_as_much_as_stock(key):
    stock, patched = every.build(key), every.build(key)
    quick_patch(patched)
    exact = infer(key, stock)
    ours, theirs = (infer(key, model.bfloat16(), torch.bfloat16) for model in (patched, stock))
    assert ours.dtype == theirs.dtype and error(ours, exact) <= 2 * error(theirs, exact)


def test_a_cached_prefix_of_qwen_image_21_is_stored_and_read_as_in_the_library():
    from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVLayerCache

    key, outputs = "QwenImage21Transformer2DModel", []
    stock, patched = every.build(key), every.build(key)
    summary, x = quick_patch(patched), torch.randn(2, 7, 32, generator=torch.Generator().manual_seed(0))
    for attn in (model.transformer_blocks[0].attn for model in (stock, patched)):
        cache = QwenImage21KVLayerCache()
        first = attn(x, layer_cache=cache, kv_cache_mode="extract", cache_write_slice=slice(3))
        outputs.append([first, *cache.get(), attn(x[:, 3:], layer_cache=cache, kv_cache_mode="cached")])
    assert_close(*outputs)
    assert not summary.fallbacks


@pytest.mark.slow
def test_how_many_have_their_blocks_known_and_take_both_options():
    known, in_8_bits = [], []
    for name in every.NAMES:
        model = every.build(name)
        expected, dtype = infer(name, model), model.dtype
        known += [name] * any(known_as(type(module)) for module in model.modules())
        quick_patch(model, quant="int8", attention="int8")
        with kinetrope.record() as calls:
            assert 0 < error(infer(name, model), expected) < 0.1, name
        assert model.dtype == dtype and any(call["op"] == "quantized_linear" for call in calls), name
        in_8_bits += [name] * any(call["arguments"].get("quant") == "int8" for call in calls)
        kept = [
            path for path, x in model.named_modules() if type(x) is nn.Linear and isinstance(x.weight, nn.Parameter)
        ]
        assert not [path for path in kept if path.endswith(("attn.to_q", "ff.net.2")) and "embedder" not in path], name
    print(len(known), len(in_8_bits), "of", len(every.NAMES), sorted({*every.NAMES} - {*in_8_bits}))
    assert len(known) >= 25 and len(in_8_bits) >= 60
