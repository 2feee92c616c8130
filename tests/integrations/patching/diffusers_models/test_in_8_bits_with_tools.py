"""`patch(quant=, attention=)` beside LoRA, offloading, the caches and torch.compile."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import kinetrope
from kinetrope.integrations import PatchError
from tests.integrations.patching import every_diffusers as every, tiny_diffusers as tiny
from tests.integrations.patching.eight_bits import BOTH, UNKNOWN, error, held, in_8_bits
from tests.integrations.patching.library import quick_patch
from tests.integrations.patching.tiny_diffusers import diffusers, infer

ORDERS = pytest.mark.parametrize("patch_first", [True, False], ids=["patched first", "patched last"])


@ORDERS
@pytest.mark.parametrize("key", ["FluxTransformer2DModel", UNKNOWN])
@torch.no_grad()
def test_lora(key, patch_first):
    peft = pytest.importorskip("peft")
    stock, model = every.build(key), every.build(key)
    plain = every.run(key, stock)
    for each in (stock, model):
        if each is model and patch_first:
            quick_patch(model, **BOTH)
        torch.manual_seed(4)
        targets = ["to_q", "to_out.0", "net.0.proj", "net.2", "proj_mlp"]
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        peft.inject_adapter_in_model(config, each)
    quick_patch(model, **BOTH)
    adapted = every.run(key, stock)
    assert error(every.run(key, model), adapted) < 0.02 < 0.5 * error(plain, adapted)
    assert not [path for path in held(model) if "lora" in path]
    with pytest.raises(PatchError, match="fusing or unfusing"):
        model.transformer_blocks[0].attn.to_q.merge()


def test_a_layer_under_dora_keeps_its_weight():
    peft, model = pytest.importorskip("peft"), tiny.build("flux")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False, use_dora=True))
    before = infer(model, tiny.inputs("flux"))
    quick_patch(model, **BOTH)
    assert error(infer(model, tiny.inputs("flux")), before) < 0.02


def test_a_refusal_leaves_a_fused_lora_as_it_was():
    peft, model = pytest.importorskip("peft"), tiny.build("flux")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "x_embedder"], init_lora_weights=False))
    model.fuse_lora()
    quick_patch(model, quant="int8")
    before = infer(model, tiny.inputs("flux"))
    for call in (model.unfuse_lora, model.x_embedder.unmerge, lambda: model.fuse_lora(lora_scale=0.5)):
        with pytest.raises(PatchError, match="needs the 16-bit weights"):
            call()
    assert torch.equal(infer(model, tiny.inputs("flux")), before)


@ORDERS
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@pytest.mark.parametrize(("device", "stream"), [("cpu", False), pytest.param("cuda", True, marks=pytest.mark.gpu)])
def test_group_offloading(level, patch_first, device, stream):
    model, given = in_8_bits("wan") if patch_first else tiny.build("wan"), tiny.inputs("wan")
    model.enable_group_offload(torch.device(device), offload_type=level, num_blocks_per_group=1, use_stream=stream)
    quick_patch(model, **BOTH)
    for _ in range(2):  # the first call finds the order in which to prefetch
        found = infer(model, {name: x.to(device) for name, x in given.items()})
        assert error(found.cpu(), infer(in_8_bits("wan"), given)) < 0.01
    assert len(held(model)) == 20 and model.blocks[1].ffn.net[2].weight.device.type == "cpu"


def test_sequential_offloading_afterwards():
    model = in_8_bits("wan")
    before = infer(model, tiny.inputs("wan"))
    pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))
    assert all(parameter.is_meta for parameter in model.parameters())
    assert error(infer(model, tiny.inputs("wan")), before) < 0.01


@ORDERS
@pytest.mark.parametrize("cache", ["first block", "attention"])
def test_caches(cache, patch_first):
    config = diffusers.FirstBlockCacheConfig(9.0)
    if cache == "attention":
        config = diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500)
    stock, model = tiny.build("wan"), in_8_bits("wan") if patch_first else tiny.build("wan")
    given, outputs = tiny.inputs("wan"), []
    for each in (stock, model):
        each.enable_cache(config)
        if each is model:
            quick_patch(model, **BOTH)
        with each.cache_context("cond"):
            outputs += [[infer(each, given | {"hidden_states": given["hidden_states"] + step}) for step in (0, 1)][1]]
    uncached = infer(tiny.build("wan"), given | {"hidden_states": given["hidden_states"] + 1})
    assert error(*outputs) < 0.015 < error(uncached, outputs[0])


@pytest.mark.slow
@pytest.mark.parametrize("key", ["WanTransformer3DModel", "FluxTransformer2DModel", "CogView4Transformer2DModel"])
@torch.no_grad()
def test_its_blocks_compile_whole_and_share_their_graphs(key):
    model, graphs = every.build(key), []
    for module in (module for module in model.modules() if "eps" in vars(module)):
        module.eps = 1e-6  # alike, as in a real model
    quick_patch(model, **BOTH)
    expected, backend = every.run(key, model), lambda graph, inputs: graphs.append(graph) or graph
    torch.compiler.reset()
    for block in tiny.blocks(model):
        block.compile(fullgraph=True, backend=backend)
    assert error(every.run(key, model), expected) < 1e-3
    assert len(graphs) == 1 < len(tiny.blocks(model))
    assert "scatter_reduce" in graphs[0].code  # of the keys' tiles, so attention is in 8 bits there


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, BOTH], ids=["plain", "8 bits"])
@torch.no_grad()
def test_regional_compiling_serves_as_many_shapes_as_stock(options):
    model = tiny.build("flux", num_layers=1)
    quick_patch(model, **options)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, dynamic=False, backend="eager")
    with torch._dynamo.config.patch(recompile_limit=3):
        for tokens in (4, 5, 6):
            given = tiny.inputs("flux")
            infer(
                model,
                given | {"hidden_states": given["hidden_states"][:, :tokens], "img_ids": given["img_ids"][:tokens]},
            )


def test_a_model_that_is_already_wrapped_for_compiling():
    model = tiny.build("wan")
    model.blocks[0] = torch.compile(model.blocks[0])
    quick_patch(torch.compile(model), **BOTH)
    assert len(held(model)) == 20


@pytest.mark.parametrize(
    ("key", "attention"),
    [("QwenImageTransformer2DModel", None), ("QwenImageTransformer2DModel", "int8"), (UNKNOWN, "int8")],
)
@kinetrope.backend("triton")  # where the op would call no SDPA
@torch.no_grad()
def test_a_tool_that_intercepts_sdpa_still_does(key, attention):
    class Perturbing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return kwargs["value"] if function is F.scaled_dot_product_attention else function(*args, **kwargs or {})

    stock, model = every.build(key), every.build(key)
    quick_patch(model, attention=attention)
    with Perturbing():
        assert_close(every.run(key, model), every.run(key, stock))
