"""`patch(quant=, attention=)`."""

import copy
import gc
import weakref
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import nn
from torch.testing import assert_close

import kinetrope
from kinetrope import ops
from kinetrope.integrations import PatchError
from kinetrope.runtime import TARGETS, recording, targeting
from tests.integrations.patching import every_diffusers as every, tiny_diffusers as tiny
from tests.integrations.patching.eight_bits import BOTH, UNKNOWN, error, held, in_8_bits
from tests.integrations.patching.library import quick_patch
from tests.integrations.patching.tiny import build as build_language_model
from tests.integrations.patching.tiny_diffusers import diffusers, infer


def ops_of(run):
    with kinetrope.record() as calls, torch.no_grad():
        run()
    counts = Counter()
    for call in calls:
        counts[call["op"] + "/8" * bool(call["arguments"].keys() & {"quant", "quantize"})] += call["count"]
    return counts


@pytest.mark.parametrize("quant", ["int8", "fp8"])
@pytest.mark.parametrize("name", tiny.ONE_OF_EACH)
@pytest.mark.in_turn("quant")
def test_it_computes_what_stock_does_with_each_product_rounded(name, quant):
    stock, model, given = tiny.build(name), in_8_bits(name, quant=quant), tiny.inputs(name)
    exact, bits = infer(stock, given), {"int8": torch.int8, "fp8": torch.float8_e4m3fn}[quant]
    for layer in map(stock.get_submodule, held(model)):
        layer.weight.data = ops.quantize(layer.weight.data, bits).dequantize()
        layer.register_forward_pre_hook(lambda layer, args: ops.quantize(args[0], bits).dequantize())
    rounded = infer(stock, given)
    # A value near a tie may round the other way.
    assert error(infer(model, given), rounded) < 0.3 * error(rounded, exact)


def test_what_keeps_its_precision():
    attention = {f"attn{n}.{layer}" for n in (1, 2) for layer in ("to_q", "to_k", "to_v", "to_out.0")}
    expected = {f"blocks.{n}.{layer}" for n in (0, 1) for layer in (*attention, "ffn.net.0.proj", "ffn.net.2")}
    assert held(in_8_bits("wan")) == expected
    for name, modulation in (("flux", "norm"), ("qwen", "_mod"), ("h3", "adaln"), ("hunyuan", "refiner")):
        assert not [path for path in held(in_8_bits(name)) if modulation in path]
    model = tiny.build("wan")
    model._keep_in_fp32_modules = ["ffn"]
    quick_patch(model, quant="int8")
    assert held(model) == {path for path in expected if "ffn" not in path}


def test_a_known_block_quantises_in_its_norms_and_its_activation():
    model = in_8_bits("wan")
    with recording() as launched, kinetrope.backend("triton"):
        counts = ops_of(lambda: infer(model, tiny.inputs("wan")))
    # Alone are only attention's two results, and the text for k and for v.
    each = {
        "adaln/8": 1,
        "residual_adaln/8": 2,
        "activation/8": 1,
        "quantize": 4,
        "quantized_linear": 10,
        "attention/8": 2,
    }
    assert {op: counts[op] for op in each} == {op: 2 * count for op, count in each.items()}
    assert {"attention_pack_kernel", "quantized_linear_kernel"} <= {launch.name for launch in launched}


@pytest.mark.parametrize("name", ["flux", "flux2", "qwen", "hunyuan", "sd3", "ltx", "z-image", "h3"])
def test_so_do_the_others(name):
    model = in_8_bits(name)
    counts = ops_of(lambda: infer(model, tiny.inputs(name)))
    assert min(counts["adaln/8"], counts["residual_adaln/8"], counts["attention/8"]) > 0


@pytest.mark.parametrize("path", ["attn", "attn.to_k", "norm1", "ff", "ff.net.0", "ff.net.1", "ff.net.2"])
def test_a_hook_sees_tensors(path):
    model, seen = in_8_bits("flux"), []
    before = infer(model, tiny.inputs("flux"))
    model.transformer_blocks[0].get_submodule(path).register_forward_hook(
        lambda _, args, kwargs, out: seen.extend([*args, *kwargs.values(), out[0]]), with_kwargs=True
    )
    assert error(infer(model, tiny.inputs("flux")), before) < 0.01
    assert seen and not any(isinstance(x, ops.Quantized) for x in seen)


def test_so_does_a_call_that_falls_back():
    model, given = in_8_bits("flux"), tiny.inputs("flux")
    assert error(infer(model, given, joint_attention_kwargs={"unheard_of": 1}), infer(model, given)) < 0.01
    assert {reason for _, reason in tiny.fallbacks(model)} == {"argument unheard_of"}


@pytest.mark.parametrize("key", ["WanTransformer3DModel", UNKNOWN, "AuraFlowTransformer2DModel"])
@torch.no_grad()
def test_attention_alone_changes_one_instance_and_can_be_undone(key):
    model, other = every.build(key), every.build(key)
    before, layout = every.run(key, model), [set(vars(module)) for module in model.modules()]
    summary = quick_patch(model, attention="int8")
    assert 0 < error(every.run(key, model), before) < 0.02 and "8-bit attention" in repr(summary)
    assert set(ops_of(lambda: every.run(key, model))) >= {"attention/8"} and not summary.fallbacks
    assert torch.equal(every.run(key, other), before)
    assert quick_patch(model).replaced == summary.replaced
    kinetrope.unpatch(model)
    assert torch.equal(every.run(key, model), before)
    assert [set(vars(module)) for module in model.modules()] == layout


@pytest.mark.parametrize("name", ["qwen-edit", "hunyuan", "hunyuan15", "z-image"])
def test_padding_is_served(name):
    model, given = in_8_bits(name, attention="int8"), tiny.inputs(name)
    with kinetrope.record() as calls:
        assert 0 < error(infer(model, given), infer(tiny.build(name), given)) < 0.01
    assert any(call["arguments"].keys() >= {"key_mask", "quant"} for call in calls) and not tiny.fallbacks(model)


def test_what_stays_in_16_bits_is_counted(monkeypatch):
    model = in_8_bits("ltx", attention="int8")
    infer(model, tiny.inputs("ltx"))
    assert [reason for _, reason in tiny.fallbacks(model)] == ["left in 16 bits, as its mask is not boolean"]
    model = in_8_bits("wan", attention="int8")
    with diffusers.attention_backend("_native_math"):
        assert_close(infer(model, tiny.inputs("wan")), infer(tiny.build("wan"), tiny.inputs("wan")))
    assert [reason for _, reason in tiny.fallbacks(model)] == ["left in 16 bits, as it has a backend of your choice"]


@pytest.mark.parametrize("name", ["wan", "sd3"])
def test_a_plain_patch_takes_attention_unless_sdpa_was_replaced(name, monkeypatch):
    model, sdpa, calls = tiny.pair(name)[1], F.scaled_dot_product_attention, []
    assert ops_of(lambda: infer(model, tiny.inputs(name)))["attention"] >= 2
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or sdpa(*a, **k))
    assert ops_of(lambda: infer(model, tiny.inputs(name)))["attention"] == 0 < len(calls)


def test_a_plain_patch_folds_gelu_into_its_product(monkeypatch):
    model, linear_gelu, calls = tiny.pair("flux")[1], ops.linear_gelu, []
    monkeypatch.setattr(ops, "linear_gelu", lambda *given: calls.append(1) or linear_gelu(*given))
    infer(model, tiny.inputs("flux"))
    assert len(calls) == 2 * 2 + 1


def test_the_weights_are_freed_one_at_a_time(monkeypatch):
    model, quantize, alive = tiny.build("wan"), kinetrope.models.quantized.quantize, []
    weights = [weakref.ref(x.weight) for x in model.blocks.modules() if isinstance(x, nn.Linear)]

    def counting(x, dtype):
        alive.extend([sum(each() is not None for each in weights)] * bool(x.numel()))
        return quantize(x, dtype)

    monkeypatch.setattr("kinetrope.models.quantized.quantize", counting)
    gc.collect()
    quick_patch(model, quant="fp8")
    assert alive == list(range(20, 0, -1)) and not any(each() for each in weights)


def test_what_needs_the_freed_weights_is_refused_by_name(tmp_path):
    model = in_8_bits("flux")
    before = infer(model, tiny.inputs("flux"))
    for name, call in {
        "unpatch": lambda: kinetrope.unpatch(model),
        "changing to fp8": lambda: quick_patch(model, quant="fp8"),
        "save_pretrained": lambda: model.save_pretrained(tmp_path),
        "fuse_qkv_projections": model.fuse_qkv_projections,
        "fusing projections": model.transformer_blocks[0].attn.fuse_projections,
        "loading transformer_blocks.0.attn.to_q.weight": lambda: model.load_state_dict(
            tiny.build("flux").state_dict(), False
        ),
    }.items():
        with pytest.raises(PatchError, match=f"{name} needs the 16-bit weights.*quant="):
            call()
    quick_patch(model, **BOTH)
    assert torch.equal(infer(model, tiny.inputs("flux")), before) and not list(tmp_path.iterdir())
    with pytest.raises(RuntimeError, match="inference only"):
        tiny.run(model, tiny.inputs("flux"))


def offloaded_to_disk(model, folder):
    model.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=str(folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (offloaded_to_disk, "offloading to disk"),
        (lambda model, _: pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu")), "sequential"),
        (lambda model, _: model.blocks[1].ffn.to(torch.float8_e4m3fn), "blocks.1.ffn.net.0.proj is quantised"),
        (lambda model, _: model.double(), "dtype"),
    ],
)
def test_a_refusal_changes_nothing(change, message, tmp_path):
    model = tiny.build("wan")
    change(model, tmp_path)
    layout = [set(vars(module)) for module in model.modules()]
    with pytest.raises(ValueError, match=message):
        quick_patch(model, **BOTH)
    assert not held(model) and [set(vars(module)) for module in model.modules()] == layout


def test_bad_options_and_other_libraries_are_refused():
    for options in ({"quant": "int4"}, {"attention": "fp8"}, {"quant": True}):
        with pytest.raises((ValueError, TypeError), match=next(iter(options))):
            kinetrope.patch(tiny.build("wan"), **options)
    with pytest.raises(PatchError, match="for diffusers' transformers"):
        kinetrope.patch(build_language_model(), quant="int8")


@pytest.mark.parametrize("quant", ["int8", "fp8"])
def test_casts_copies_and_autocast(quant, tmp_path):
    model, given = in_8_bits("flux", quant=quant, attention="int8"), tiny.inputs("flux")
    before = infer(model, given)
    torch.save(model, tmp_path / "model.pt")
    for twin in (copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        assert torch.equal(infer(twin, given), before)
    with torch.autocast("cpu"):
        assert error(infer(model, given), before) < 0.05
    found = infer(model.to(torch.bfloat16), tiny.inputs("flux", torch.bfloat16))
    assert found.dtype == model.dtype == torch.bfloat16 and error(found, before) < 0.05


def test_in_a_pipeline_only_the_denoisers_are_in_8_bits():
    pipeline = diffusers.DiffusionPipeline()
    parts = {
        "transformer": every.build(UNKNOWN),
        "transformer_2": tiny.build("wan"),
        "controlnet": tiny.build("controlnet"),
    }
    pipeline.register_modules(text_encoder=build_language_model(), **parts)
    steps = quick_patch(pipeline, **BOTH).replaced
    assert {path.partition(".")[0] for path, step in steps.items() if "8-bit" in step} == {
        "transformer",
        "transformer_2",
    }


@pytest.mark.gpu
@pytest.mark.parametrize("quant", ["int8", "fp8"])
def test_on_a_gpu_eager_and_in_a_cuda_graph(quant):
    if quant == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    sizes = {"num_attention_heads": 1, "attention_head_dim": 128, "ffn_dim": 256, "num_layers": 1}
    model, exact = (
        tiny.build("wan", **sizes).to("cuda", torch.bfloat16),
        infer(tiny.build("wan", **sizes), tiny.inputs("wan")),
    )
    given = {name: x.cuda() for name, x in tiny.inputs("wan", torch.bfloat16).items()}
    quick_patch(model, quant=quant, attention="int8")
    with recording() as launched:
        found = infer(model, given)
    assert error(found.cpu(), exact) < 0.06 and "attention_pack_kernel" in {launch.name for launch in launched}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = infer(model, given)
    graph.replay()
    assert torch.equal(replayed, found)


def test_weights_that_were_rounded_in_inference_mode_can_be_cast_outside_it():
    model = tiny.build("wan")
    with torch.inference_mode():
        quick_patch(model, quant="int8")
    assert infer(model.bfloat16(), tiny.inputs("wan", torch.bfloat16)).isfinite().all()


def test_heads_that_the_card_has_no_8_bit_kernel_for_are_counted():
    model = in_8_bits("wan", attention="int8")
    with targeting(TARGETS["sm_90"]):
        assert_close(infer(model, tiny.inputs("wan")), infer(tiny.build("wan"), tiny.inputs("wan")))
    assert [(count, "no 8-bit kernel" in reason) for (_, reason), count in tiny.fallbacks(model).items()] == [(4, True)]


def test_its_state_loads_in_8_bits_and_never_leaves_a_16_bit_model_random():
    model, twin = in_8_bits("flux"), in_8_bits("flux")
    twin.transformer_blocks[0].attn.to_q.weight.values.zero_()
    twin.load_state_dict(state := load(save(model.state_dict())))
    assert torch.equal(infer(twin, tiny.inputs("flux")), infer(model, tiny.inputs("flux")))
    with pytest.raises(RuntimeError, match=r"size mismatch for transformer_blocks.0.attn.to_q.weight"):
        tiny.build("flux").load_state_dict(state, strict=False)  # as a ControlNet's `from_transformer` does
