"""A patched diffusers transformer beside whatever else is done to it."""

import copy
import sys
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

import kinetrope
from kinetrope.integrations.patching import PatchError
from tests.integrations.patching import tiny_diffusers as tiny
from tests.integrations.patching.library import rewrite
from tests.integrations.patching.tiny import build as build_text_encoder
from tests.integrations.patching.tiny_diffusers import ATTENTION, diffusers, infer, results

ORDERS = pytest.mark.parametrize("patch_first", [True, False], ids=["patched first", "patched last"])
IN_TURN = pytest.mark.in_turn("patch_first")
EACH_RECIPE = pytest.mark.parametrize("name", tiny.thinned(tiny.MODELS, tiny.ONE_OF_EACH))


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of two ops, which is far quicker than interpreting their kernels."""
    counts = Counter()
    for name in ("rope", "gated_residual"):

        def counted(*args, name=name, op=getattr(kinetrope.ops, name), **kwargs):  # noqa: B008
            counts[name] += 1
            return op(*args, **kwargs)

        monkeypatch.setattr(kinetrope.ops, name, counted)
    return counts


def processors_of(model):
    return [module.processor for module in model.modules() if hasattr(module, "processor")]


def changed(name, change, patch_first):
    """A stock model and a patched one, both after `change`."""
    stock, patched = tiny.pair(name) if patch_first else (tiny.build(name), tiny.build(name))
    for model in (stock, patched):
        torch.manual_seed(4)
        change(model)
    if not patch_first:
        assert not kinetrope.patch(patched).skipped
    return stock, patched


@pytest.mark.parametrize("name", tiny.thinned(tiny.MODELS, tiny.FIRST))
def test_unpatch_restores_everything_and_a_copy_stays_patched(name, calls):
    model, given = tiny.build(name), tiny.inputs(name)
    before, state, processors = infer(model, given), copy.deepcopy(model.state_dict()), processors_of(model)
    layout = [set(vars(module)) for module in model.modules()]
    assert kinetrope.patch(model).replaced == kinetrope.patch(model).replaced
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert processors_of(model) == processors
    twin = copy.deepcopy(model)

    kinetrope.unpatch(model)
    calls.clear()
    assert torch.equal(infer(model, given), before)
    assert not calls
    assert [set(vars(module)) for module in model.modules()] == layout
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_close(infer(twin, given), before)
    assert calls["gated_residual"]


def test_a_pipeline_has_all_its_transformers_patched(calls):
    first, second = tiny.build("wan"), tiny.build("wan-per-token")
    parts = {"tokenizer": None, "text_encoder": None, "vae": None, "boundary_ratio": 0.5}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.WanPipeline(transformer=first, transformer_2=second, scheduler=scheduler, **parts)
    pipeline.set_progress_bar_config(disable=True)
    given = {"prompt_embeds": torch.randn(1, 3, 5), "latents": torch.randn(1, 2, 2, 4, 4), "guidance_scale": 1}

    def sample():
        return pipeline(**given, height=32, width=32, num_frames=5, num_inference_steps=2, output_type="latent")[0]

    before = sample()
    assert {"transformer.blocks.0", "transformer_2.blocks.0"} <= kinetrope.patch(pipeline).replaced.keys()
    calls.clear()
    assert_close(sample(), before)
    assert calls["rope"] == 2 + 1
    kinetrope.unpatch(pipeline)
    assert torch.equal(sample(), before)
    assert calls["rope"] == 2 + 1


def test_a_modular_pipeline():
    pipeline = diffusers.MiniMaxH3ModularPipeline()
    with pytest.raises(PatchError, match=r"MiniMaxH3ModularPipeline holds no block"):
        kinetrope.patch(pipeline)
    pipeline.update_components(transformer=tiny.build("h3"))
    assert kinetrope.patch(pipeline).replaced["transformer.transformer_blocks.0.attn"] == ATTENTION


def test_a_pipeline_whose_denoiser_is_unknown_says_so():
    pipeline = diffusers.DiffusionPipeline()
    pipeline.register_modules(transformer=diffusers.PixArtTransformer2DModel(1, 8, num_layers=1, sample_size=4))
    with pytest.raises(PatchError, match="PixArtTransformer2DModel holds no block"):
        kinetrope.patch(pipeline)
    pipeline.register_modules(text_encoder=build_text_encoder())
    with pytest.warns(UserWarning, match="transformer is left stock.*PixArtTransformer2DModel holds no block"):
        assert kinetrope.patch(pipeline).stock == {"transformer": "PixArtTransformer2DModel"}


def test_flux_with_one_kind_of_block():
    model = tiny.build("flux", num_single_layers=0)
    before = infer(model, tiny.inputs("flux"))
    assert "gated residual" not in kinetrope.patch(model).replaced.values()
    assert_close(infer(model, tiny.inputs("flux")), before)


@ORDERS
@IN_TURN
@EACH_RECIPE
def test_lora_trains_with_checkpointing(name, patch_first):
    peft = pytest.importorskip("peft")

    def adapt(model):
        targets = ["to_q", "to_k", "to_v", "to_out.0", "add_k_proj", "linear", "img_mod.1", "net.2"]
        model.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
        model.train().enable_gradient_checkpointing()

    stock, patched = changed(name, adapt, patch_first)
    found = results(patched, tiny.inputs(name))
    assert_close(found, results(stock, tiny.inputs(name)))
    assert any("lora_A" in path for path in found)


@ORDERS
@pytest.mark.parametrize("name", ["wan-i2v", "flux", "qwen", "h3"])
def test_fused_projections(name, patch_first):
    def fuse(model):
        for module in list(model.modules()):
            if hasattr(module, "fuse_projections"):
                module.fuse_projections()
        for path, parameter in model.named_parameters():
            if "kv." in path:
                parameter.data.neg_()  # or reading the separate layers would give the same

    stock, patched = changed(name, fuse, patch_first)
    assert_close(infer(patched, tiny.inputs(name)), infer(stock, tiny.inputs(name)))
    assert not tiny.fallbacks(patched)


@pytest.mark.parametrize("name", ["wan-i2v", "flux", "qwen", "h3"])
def test_the_chosen_attention_back_end_runs(name, monkeypatch):
    dispatch = diffusers.models.attention_dispatch
    registry, chosen = dispatch._AttentionBackendRegistry, dispatch.AttentionBackendName("_native_math")
    seen = []

    def mean_of_values(query, key, value, **options):
        seen.append(query.dtype)
        return query + value.mean(1, keepdim=True)

    monkeypatch.setitem(registry._backends, chosen, mean_of_values)
    monkeypatch.setattr(registry, "_active_backend", registry._active_backend)
    default = registry._active_backend
    stock, patched = changed(name, lambda model: model.set_attention_backend(chosen.value), patch_first=False)
    assert not seen, "the rehearsal must not use a back end that may need a GPU"
    registry._active_backend = default
    assert_close(infer(patched, tiny.inputs(name)), infer(stock, tiny.inputs(name)))
    assert seen


@ORDERS
@IN_TURN
@pytest.mark.parametrize("name", tiny.thinned(tiny.MODELS, [*tiny.FIRST, "sd3"]))
def test_sequential_offloading(name, patch_first):
    accelerate = pytest.importorskip("accelerate")
    stock, patched = changed(name, lambda model: accelerate.cpu_offload(model, torch.device("cpu")), patch_first)
    assert all(parameter.is_meta for parameter in patched.parameters())
    assert_close(infer(patched, tiny.inputs(name)), infer(stock, tiny.inputs(name)))
    counted = tiny.fallbacks(patched)
    assert {reason for _, reason in counted} == ({"hook on a norm"} if name != "sd3" else set())
    accelerate.hooks.remove_hook_from_module(patched, recurse=True)
    assert_close(infer(patched, tiny.inputs(name)), infer(stock, tiny.inputs(name)))
    assert tiny.fallbacks(patched) == counted


@ORDERS
@IN_TURN
@pytest.mark.parametrize(("name", "level"), [*((name, "block_level") for name in tiny.MODELS), ("flux", "leaf_level")])
def test_group_offloading(name, level, patch_first, calls, tmp_path_factory):
    def offload(model):
        # On disk, so that a weight read outside its group's call is not the weight.
        path = str(tmp_path_factory.mktemp("weights"))
        options = {"offload_type": level, "num_blocks_per_group": 1, "offload_to_disk_path": path}
        diffusers.hooks.apply_group_offloading(model, torch.device("cpu"), **options)

    pytest.importorskip("accelerate")
    _, patched = changed(name, offload, patch_first)
    calls.clear()
    assert_close(infer(patched, tiny.inputs(name)), infer(tiny.build(name), tiny.inputs(name)))
    assert calls["gated_residual"]
    assert bool(calls["rope"]) == (
        level == "block_level" and name != "sd3"
    )  # at leaf level, the QK-norms have hooks of their own


@ORDERS
@pytest.mark.parametrize("name", ["wan", "flux", "qwen"])
def test_a_cache_skips_the_same_blocks(name, patch_first, calls):
    def steps(model):
        with model.cache_context("cond"):
            return [infer(model, tiny.inputs(name) | {"hidden_states": x}) for x in (latents, latents + 0.1)]

    latents = tiny.inputs(name)["hidden_states"]
    stock, patched = changed(name, lambda model: model.enable_cache(diffusers.FirstBlockCacheConfig(9.0)), patch_first)
    calls.clear()
    expected = steps(stock)
    assert_close(steps(patched), expected)
    with_cache = calls.pop("gated_residual")
    patched.disable_cache()
    assert not torch.allclose(steps(patched)[1], expected[1], atol=1e-3)
    assert 0 < with_cache < calls["gated_residual"]


@ORDERS
def test_unpatch_leaves_a_chain_of_hooks_in_place(patch_first, calls):
    class Negate(diffusers.hooks.ModelHook):
        def new_forward(self, module, *args, **kwargs):
            return -self.fn_ref.original_forward(*args, **kwargs)

    class Shift(diffusers.hooks.ModelHook):
        def post_forward(self, module, output):
            return output + torch.arange(32) / 32

    def hook(model):
        for block, hooks in zip(model.blocks, ([Negate(), Shift()], [Shift(), Negate()]), strict=True):
            for each in hooks:
                diffusers.hooks.HookRegistry.check_if_exists_or_initialize(block).register_hook(each, str(type(each)))

    stock, patched = changed("wan", hook, patch_first)
    expected = infer(stock, tiny.inputs("wan"))
    for _ in range(2):
        kinetrope.patch(patched)
        calls.clear()
        assert_close(infer(patched, tiny.inputs("wan")), expected)
        kinetrope.unpatch(patched)
        assert torch.equal(infer(patched, tiny.inputs("wan")), expected)
        assert calls["gated_residual"] == 2


@pytest.mark.slow
@EACH_RECIPE
def test_repeated_blocks_compile_whole_and_once(name, launches):
    torch.compiler.reset()
    stock, patched = tiny.pair(name)
    for module in (*stock.modules(), *patched.modules()):
        if hasattr(module, "eps"):
            module.eps = 0.1  # blocks share a graph only if they share their constants
    graphs = []

    def record(graph, example):
        graphs.append(graph.code)
        return graph

    if name in tiny.FIRST:
        patched.compile_repeated_blocks(fullgraph=True, backend=record)
    else:  # some do not list their repeated blocks
        for path, step in kinetrope.patch(patched).replaced.items():
            if step == tiny.BLOCK:
                patched.get_submodule(path).compile(fullgraph=True, backend=record)
    assert_close(infer(patched, tiny.inputs(name)), infer(stock, tiny.inputs(name)))
    if name in tiny.FIRST:
        assert len(graphs) == len(patched._repeated_blocks)
    assert "kinetrope.adaln" in graphs[-1] and ("kinetrope.rope" in graphs[-1] or name == "sd3")


@pytest.mark.slow
def test_a_whole_model_compiles_and_trains():
    torch.compiler.reset()
    stock, patched = tiny.pair("h3", num_layers=1)
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_close(results(patched, tiny.inputs("h3")), results(stock, tiny.inputs("h3")))


@ORDERS
@IN_TURN
@pytest.mark.parametrize("name", [name for name in tiny.MODELS if name != "sd3"])
def test_a_function_swapped_into_the_models_module_is_called(name, patch_first, monkeypatch):
    seen = []

    def mean_of_values(query, key, value, **options):
        seen.append(query.dtype)
        return query + value.mean(1, keepdim=True)

    def swap(model):
        for processor in processors_of(model):
            monkeypatch.setattr(sys.modules[type(processor).__module__], "dispatch_attention_fn", mean_of_values, False)

    stock, patched = changed(name, swap, patch_first)
    assert not seen, "the rehearsal must not use a function that may need a GPU"
    assert_close(infer(patched, tiny.inputs(name)), infer(stock, tiny.inputs(name)))
    assert seen and not tiny.fallbacks(patched)


def test_any_other_swapped_function_brings_the_original_code_back(monkeypatch):
    stock, patched = tiny.pair("flux")
    monkeypatch.setattr(sys.modules[type(stock).__module__], "apply_rotary_emb", lambda x, *_, **__: -x.flip(1))
    assert_close(infer(patched, tiny.inputs("flux")), infer(stock, tiny.inputs("flux")))
    assert set(patched.transformer_blocks[0].attn.forward.__self__.fallbacks) == {"apply_rotary_emb was replaced"}


@pytest.mark.parametrize("name", ["wan", "flux", "qwen", "h3", "ltx2"])
def test_a_bare_block_is_patched(name):
    model = tiny.build(name)
    expected = infer(model, tiny.inputs(name))
    assert kinetrope.patch(tiny.blocks(model)[0]).replaced[""] == tiny.BLOCK
    assert_close(infer(model, tiny.inputs(name)), expected)


def test_the_summary_names_what_is_left_stock():
    other = diffusers.PixArtTransformer2DModel(1, 8, num_layers=1, cross_attention_dim=8, sample_size=4)
    summary = kinetrope.patch(torch.nn.ModuleDict({"main": tiny.build("animate"), "controlnet": other}))
    assert summary.stock == {
        "main.face_adapter": "1 × WanAnimateFaceBlockCrossAttention",
        "controlnet": "PixArtTransformer2DModel",
    }
    assert "Left stock:" in str(summary)


def test_only_the_patch_for_a_changed_library_is_refused(monkeypatch):
    models = torch.nn.ModuleDict({"wan": tiny.build("wan"), "ltx": tiny.build("ltx")})
    rewrite(monkeypatch, sys.modules[type(models.ltx).__module__], "apply_rotary_emb", lambda x, freqs: x)
    with pytest.warns(UserWarning, match="LTXVideoTransformerBlock.*other results.*left stock"):
        summary = kinetrope.patch(models)
    assert {path.partition(".")[0] for path in summary.replaced} == {"wan"}
    assert "other results" in summary.stock["ltx.transformer_blocks"]


@pytest.mark.parametrize(
    "options",
    [
        {"isolate_modalities": True},
        {"spatio_temporal_guidance_blocks": [1]},
        {"use_cross_timestep": True, "audio_sigma": torch.ones(2)},
    ],
)
def test_ltx2s_kinds_of_guidance(options):
    stock, patched = tiny.pair("ltx2.3")
    assert_close(*(infer(model, tiny.inputs("ltx2.3"), **options) for model in (patched, stock)))
