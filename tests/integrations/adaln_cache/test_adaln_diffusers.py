import copy
import gc
import json
import pickle
import re
import shutil
import sys
import weakref
from functools import cache as remembered
from pathlib import Path

import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import kinetrope
from kinetrope.integrations.adaln_cache import AdaLNCache, AdaLNSchedule, AdaLNSidecar, attachment, cache as loading
from tests.integrations.adaln_cache import tiny, tiny_h3
from tests.integrations.adaln_cache.tiny_h3 import FAST, denoise, generate, schedulers
from tests.integrations.patching import tiny_diffusers

PROJECTIONS = 3
ROOT = Path(__file__).parents[3]


@pytest.fixture
def model():
    return tiny_h3.model()


@remembered
def stock():
    return denoise(tiny_h3.model())


def attach(model, **options):
    return AdaLNCache.attach(model, **{"mode": "t2va", "num_inference_steps": 4, "schedulers": schedulers()} | options)


def sidecar_of(model, path, *contract):
    return AdaLNSidecar.build(model.state_dict(), path, AdaLNSchedule(*contract), config=model.config).path


def layout(model):
    hooks = [len(part._forward_hooks) + len(part._forward_pre_hooks) for part in model.modules()]
    return [set(vars(part)) for part in model.modules()], hooks, list(model.state_dict())


def test_the_memo_hits_on_the_second_run_and_detaches(model):
    before, cache = layout(model), AdaLNCache.attach(model)
    assert denoise(model).equal(stock()) and denoise(model).equal(stock())
    assert cache.hits == cache.misses == 3 * PROJECTIONS and AdaLNCache.attach(model) is cache
    assert list(model.state_dict()) == before[2]
    cache.detach()
    assert layout(model) == before and denoise(model).equal(stock()) and cache.hits == 3 * PROJECTIONS


@pytest.mark.parametrize("steps", [{"num_inference_steps": 5}, {"sigmas": FAST}], ids=["uniform", "explicit"])
@pytest.mark.parametrize("mode", tiny_h3.CONDITIONS)
def test_whole_runs_after_a_release_are_bit_identical(model, mode, steps):
    expected, pair = denoise(model, mode, **steps), schedulers()
    cache = AdaLNCache.attach(model, mode=mode, schedulers=pair, release=True, **steps)
    assert pair[0].timesteps is None
    assert denoise(model, mode, **steps).equal(expected) and cache.table_hits == 4 * PROJECTIONS


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_other_dtypes_shifts_and_several_modes(dtype):
    model, pair = tiny_h3.model(dtype), schedulers((5.0, 2.0))
    expected = [denoise(model, mode, pair) for mode in ("t2va", "fl2va")]
    attach(model, mode=("t2va", "fl2va"), schedulers=pair, release=True)
    assert torch.stack([denoise(model, mode, pair) for mode in ("t2va", "fl2va")]).equal(torch.stack(expected))


@pytest.mark.parametrize("release", [False, True])
def test_a_sidecar_serves_a_whole_run(model, tmp_path, release):
    cache = AdaLNCache.attach(model, sidecar=sidecar_of(model, tmp_path / "file", "t2va", 3), release=release)
    assert denoise(model).equal(stock()) and cache.table_hits == 3 * PROJECTIONS
    if not release:
        assert denoise(model, num_inference_steps=3).equal(denoise(tiny_h3.model(), num_inference_steps=3))


def test_a_release_frees_exactly_the_projections(model):
    AdaLNCache.attach(model)
    denoise(model)
    weights = {name: weakref.ref(weight.untyped_storage()) for name, weight in model.named_parameters()}
    cache = attach(model, release=True)
    freed = {name for name, storage in weights.items() if storage() is None}
    assert freed == {name for name in weights if "adaln_proj" in name or "norm_out.linear" in name}
    assert set(model.state_dict()) == weights.keys() - freed
    with pytest.raises(ValueError, match="cannot detach"):
        cache.detach()
    with pytest.raises(ValueError, match="already released, for t2va at num_inference_steps=4"):
        attach(model, num_inference_steps=9)
    cache.clear()
    assert denoise(model).equal(stock())


def test_a_50_step_sidecar_is_for_51_inference_steps(tmp_path):
    pipe = tiny_h3.pipeline()
    before, path = layout(pipe.transformer), sidecar_of(pipe.transformer, tmp_path / "file", "t2va", 50)
    with pytest.raises(ValueError, match=r"lacks 48 of the 49 plans.*num_inference_steps=51.*--steps 49"):
        AdaLNCache.attach(pipe, sidecar=path, num_inference_steps=50, release=True)
    assert layout(pipe.transformer) == before

    expected = denoise_through(pipe.transformer, 51)
    AdaLNCache.attach(pipe, sidecar=path, release=True)
    assert denoise_through(pipe.transformer, 51).equal(expected)
    with pytest.raises(ValueError, match=r"holds t2va at num_inference_steps=51.*steps=50, or .* --steps 49$"):
        generate(pipe, 50)


def denoise_through(transformer, steps):
    """With the pipeline's widths, but far fewer tokens than it allows."""

    def narrow(hidden_states, audio_hidden_states, **given):
        outputs = transformer(hidden_states.repeat(1, 1, 24), audio_hidden_states.repeat(1, 1, 8), **given)
        return [output[..., :4] for output in outputs]

    return denoise(narrow, num_inference_steps=steps)


def test_the_pipeline_gives_the_same_video():
    pipe = tiny_h3.pipeline()
    expected = generate(pipe, 4)
    cache = AdaLNCache.attach(pipe, mode="t2va", num_inference_steps=4, release=True)
    assert generate(pipe, 4).equal(expected) and cache.table_hits == 3 * PROJECTIONS


def test_the_mode_chooses_the_pipelines_transformer(model):
    pipe = tiny_h3.pipeline()
    with pytest.raises(ValueError, match="has not loaded its transformer_ref"):
        AdaLNCache.attach(pipe, mode="ref2va-audio")
    pipe.transformer_ref = model
    with pytest.raises(ValueError, match="two transformers"):
        AdaLNCache.attach(pipe)
    assert AdaLNCache.attach(pipe, mode="ref2va-audio") is AdaLNCache.attach(model)


@pytest.mark.parametrize(
    ("contract", "options", "message"),
    [
        (("t2va", 4, FAST), {"num_inference_steps": None}, "round or shift the same schedule differently"),
        (("t2va", 4, FAST), {}, r"It is for sigmas=\[0.999"),
        (("t2va", 3, None, 6.0), {}, "Its shifts are 6.0 and 3.0"),
        (("fl2va", 3), {}, "It is for fl2va alone"),
        (("ref2va-image", 3), {}, "for the ref2va variant, and the model is fl2va"),
    ],
)
def test_a_sidecar_that_does_not_cover_the_run_releases_nothing(model, tmp_path, contract, options, message):
    before = layout(model)
    with pytest.raises(ValueError, match=message):
        attach(model, sidecar=sidecar_of(model, tmp_path / "file", *contract), release=True, **options)
    assert layout(model) == before


@pytest.mark.parametrize("name", ["time_embeddings", "block_params", "final_params"])
def test_a_sidecar_from_a_processor_that_rounds_differently_is_refused(model, tmp_path, name):
    path = sidecar_of(model, tmp_path / "file", "t2va", 3)
    tiny.rewrite(path, path, tensors=lambda tensors: tensors[name].view(torch.int16).bitwise_xor_(1))
    with pytest.raises(ValueError, match="gives other bits here than where it was built"):
        attach(model, sidecar=path, release=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_inference_steps": None}, "give a sidecar, or mode with num_inference_steps"),
        ({"mode": None}, "mode must be given"),
        ({"mode": "video"}, "mode must be one of"),
        ({"mode": ("t2va", "ref2va-audio")}, "mode must be of one transformer"),
        ({"sigmas": FAST}, "not both"),
        ({"num_inference_steps": 10**9}, "at most 10001"),
        ({"schedulers": None}, "need two MiniMaxH3Schedulers"),
        ({"adapter": "lora.safetensors"}, "no sidecar was given"),
    ],
)
def test_bad_arguments_change_nothing(model, options, message):
    before = layout(model)
    with pytest.raises(ValueError, match=message):
        attach(model, release=True, **options)
    assert layout(model) == before


@pytest.mark.parametrize("target", [nn.Linear(1, 1), "MiniMaxAI/MiniMax-H3"])
def test_other_targets_are_refused(target):
    with pytest.raises(TypeError, match="target must be a MiniMaxH3Transformer3DModel or its pipeline"):
        AdaLNCache.attach(target)


def under_autocast(model):
    with torch.autocast("cpu"):
        denoise(model)


def at_low_precision(model):
    torch.set_float32_matmul_precision("high")
    try:
        denoise(model)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: denoise(model, num_inference_steps=9), r"timesteps \[0.01.* are not in the cache.*steps=4"),
        (lambda model: denoise(model, "fl2va"), "The cache holds t2va at"),
        (under_autocast, "do not hold under autocast"),
        (at_low_precision, "precision is 'highest' in the cache and 'high' now"),
        (lambda model: denoise(model.float()), "released in torch.bfloat16, and the model is now in torch.float32"),
        (lambda model: denoise(model.bfloat16()), "the time embedder has since been changed or cast"),
        (lambda model: model.transformer_blocks[0].adaln_proj(torch.ones(1, 10)), "this embedding is not in the cache"),
        (lambda model: model.load_state_dict(tiny_h3.model().state_dict(), strict=False), "cannot load transformer_b"),
    ],
)
def test_what_a_released_model_cannot_do_is_a_clear_error(model, use, message):
    attach(model, release=True)
    denoise(model)
    with pytest.raises((ValueError, RuntimeError), match=message):
        use(model)


def test_a_released_model_on_another_device_is_told_to_name_it(model):
    attach(model, release=True)
    tables, _ = vars(model)[attachment.ATTACHMENT].released
    tables.device = torch.device("cuda")
    with pytest.raises(ValueError, match=r"released for cuda, and the model is on cpu.*pass device='cpu'"):
        denoise(model)


def test_a_released_model_refuses_a_graph_capture_before_it_reads_the_device(model, monkeypatch):
    attach(model, release=True)
    monkeypatch.setattr(attachment, "is_capturing", lambda device: True)
    monkeypatch.setattr(attachment, "tensor_digest", pytest.fail)
    with pytest.raises(ValueError, match="a CUDA graph cannot hold the model"):
        denoise(model)


def test_a_released_model_still_trains_its_other_weights(model):
    given = tiny_diffusers.inputs("h3") | {"timestep": torch.tensor(AdaLNSchedule("t2va", 3).plans()[1])}
    expected = tiny_diffusers.results(model, given)
    attach(model, release=True)
    model.enable_gradient_checkpointing()
    found = tiny_diffusers.results(model, given)
    assert len(found) > 20 and all(found[name].equal(expected[name]) for name in found)
    with pytest.raises(ValueError, match="no gradient can reach the timestep or its embedder"):
        tiny_diffusers.run(model.requires_grad_(), given)


@pytest.mark.parametrize("release", [False, True])
@pytest.mark.parametrize("first", ["patch", "attach"])
@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_it_works_with_the_patch_in_either_order(model, first, release, backend):
    patched = tiny_h3.model()
    kinetrope.patch(patched)
    if first == "patch":
        kinetrope.patch(model)
    cache = attach(model, release=release)
    summary = kinetrope.patch(model)
    assert denoise(model).equal(denoise(patched)) and cache.table_hits == 3 * PROJECTIONS and not summary.fallbacks
    kinetrope.unpatch(model)
    assert denoise(model).equal(stock()) and cache.table_hits + cache.hits == 6 * PROJECTIONS


@pytest.mark.parametrize("release", [False, True])
def test_a_deep_copy_has_its_own_cache(model, release):
    cache = attach(model, release=release)
    denoise(model)
    twin = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert denoise(twin).equal(stock()) and AdaLNCache.attach(twin) is not cache and cache.table_hits == 3 * PROJECTIONS


@pytest.mark.parametrize("place", ["adaln_proj", "adaln_proj.linear"])
def test_a_hook_that_changes_a_projections_input_is_never_skipped(model, place):
    reference, released = tiny_h3.model(), tiny_h3.model()
    attach(model), attach(released, release=True), denoise(model)
    for each in (model, reference, released):
        each.transformer_blocks[0].get_submodule(place).register_forward_pre_hook(lambda _, given: 2 * given[0])
    assert denoise(model).equal(denoise(reference))
    with pytest.raises(ValueError, match="this embedding is not in the cache"):
        denoise(released)
    if place.endswith("linear"):
        with pytest.raises(ValueError, match="has a hook"):
            attach(reference, release=True)


@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_tables_never_bypass_a_backward_hook(model, register):
    with getattr(model.norm_out.linear, register)(lambda *_: None), pytest.raises(ValueError, match="has a hook"):
        attach(model, release=True)
    attach(model, release=True)


def test_a_wrapper_from_before_attaching_stays_and_is_never_skipped(model):
    reference = tiny_h3.model()
    for linear in (model.norm_out.linear, reference.norm_out.linear):
        linear.forward = lambda x, inner=linear.forward: 2 * inner(x)
    cache = AdaLNCache.attach(model)
    assert denoise(model).equal(denoise(reference)) and denoise(model).equal(denoise(reference))
    cache.detach()
    assert denoise(model).equal(denoise(reference)) and layout(model) == layout(reference)


def process_wide_hooks():
    """After a detach, which removes those that only dropped models needed."""
    gc.collect()
    AdaLNCache().detach()
    return len(nn.modules.module._global_module_registration_hooks)


def test_the_process_wide_hook_goes_with_the_last_detach(model):
    assert process_wide_hooks() == 0
    first, second = AdaLNCache.attach(model), attach(tiny_h3.model())
    first.detach()
    assert process_wide_hooks() == 1
    second.detach()
    assert not nn.modules.module._global_module_registration_hooks  # at once, with no collection
    assert not sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks


@pytest.mark.parametrize("release", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_process_wide_hook_and_a_dropped_model_does_not(duplicate, release):
    model = tiny_h3.model()
    attach(model, release=release)
    twin = duplicate(model)
    del model
    assert process_wide_hooks() == 1 and denoise(twin).equal(stock())
    del twin
    assert process_wide_hooks() == 0


def adopt(x):
    holder.child = child
    return x + 1


holder, child = nn.Module(), nn.Identity()


def test_a_model_may_be_collected_while_torch_compiles_its_hooks():
    assert process_wide_hooks() == 0
    dropped = [attach(tiny_h3.model())]

    def collecting(graph, inputs):
        dropped.clear(), gc.collect()
        return graph

    assert torch.compile(adopt, backend=collecting, fullgraph=True)(torch.zeros(())) == 1
    assert not dropped


@pytest.mark.parametrize(
    ("register", "event"),
    [
        (nn.modules.module.register_module_module_registration_hook, lambda: nn.Sequential(nn.Identity())),
        (register_optimizer_step_post_hook, lambda: torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()),
    ],
    ids=["layer", "optimiser"],
)
def test_a_model_may_be_collected_while_torch_calls_its_hooks(register, event):
    assert process_wide_hooks() == 0
    dropped = []

    def collecting(*_):
        if dropped:
            dropped.clear(), gc.collect()

    with register(collecting):
        dropped.append(attach(tiny_h3.model()))
        event()
    assert not dropped


def add_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(5)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["adaln_proj.linear"], init_lora_weights=False))


def test_a_lora_is_never_served_stale(model):
    reference, cache = tiny_h3.model(), attach(model)
    denoise(model)
    for change in (add_lora, lambda each: each.set_adapters("default", 0.5)):
        change(model), change(reference)
        assert denoise(model).equal(denoise(reference)) and not denoise(model).equal(stock())
    with pytest.raises(ValueError, match=r"call fuse_lora\(\) and unload_lora_weights"):
        attach(model, release=True)
    cache.detach()
    assert layout(model) == layout(reference)


def test_a_lora_fused_between_two_forwards_is_noticed(model):
    reference = tiny_h3.model()
    attach(model), denoise(model)
    for each in (model, reference):
        add_lora(each), each.fuse_lora(), each.unload_lora()
    expected = denoise(reference)
    assert denoise(model).equal(expected) and not expected.equal(stock())
    attach(model, release=True)
    assert denoise(model).equal(expected)


@pytest.mark.parametrize("kind", ["block_level", "leaf_level"])
def test_group_offloading_comes_after_a_release(model, kind):
    early = tiny_h3.model()
    attach(model, release=True)
    for each in (model, early):
        each.enable_group_offload(torch.device("cpu"), offload_type=kind, num_blocks_per_group=1)
    assert denoise(model).equal(stock())
    with pytest.raises(ValueError, match=r"attach (first|before enabling it)"):
        attach(early, release=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("what", "release"),
    [pytest.param("blocks", False, marks=pytest.mark.thorough), ("blocks", True), ("model", False), ("model", True)],
)
def test_it_compiles(model, release, what):
    torch.compiler.reset()
    attach(model, release=release)
    if what == "blocks":
        model.compile_repeated_blocks(backend="eager", fullgraph=True)
    else:
        model.compile(backend="eager", fullgraph=not release)
    assert denoise(model).equal(stock())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert denoise(model).equal(stock())
    if release:
        with pytest.raises(ValueError, match="are not in the cache"):
            denoise(model, num_inference_steps=9)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("h3")
    tiny_h3.plain_model().save_pretrained(root / "transformer", max_shard_size="20KB")
    return root


@pytest.mark.parametrize("source", ["sidecar", "schedulers"])
def test_loading_never_places_the_projections(saved, tmp_path, monkeypatch, source):
    reference = MiniMaxH3Transformer3DModel.from_pretrained(saved / "transformer", dtype=torch.bfloat16)
    if source == "sidecar":
        options = {"sidecar": AdaLNSidecar.build(saved, tmp_path / "file", AdaLNSchedule("t2va", 3))}
        monkeypatch.setattr(loading, "_build_tables", pytest.fail)
    else:
        options = {"mode": "t2va", "num_inference_steps": 4, "schedulers": schedulers()}
    placed, load_into = [], loading.load_into

    def spy(module, fetch, **where):
        load_into(module, lambda name: placed.append(name) or fetch(name), **where)

    monkeypatch.setattr(loading, "load_into", spy)
    model = AdaLNCache.load_transformer(saved, **options)
    assert placed and not [name for name in placed if "adaln_proj" in name or "norm_out.linear" in name]
    assert all(tensor.dtype == reference.get_parameter(name).dtype for name, tensor in model.state_dict().items())
    assert denoise(model).equal(denoise(reference)) and AdaLNCache.attach(model).table_hits == 3 * PROJECTIONS


def test_loading_refuses_what_does_not_fit(saved, tmp_path):
    path = sidecar_of(tiny_h3.model(ffn_dim=8), tmp_path / "file", "t2va", 3)
    with pytest.raises(ValueError, match="built from other weights"):
        AdaLNCache.load_transformer(saved, sidecar=path)
    with pytest.raises(ValueError, match=r"dtype must be torch\.bfloat16 with a sidecar"):
        AdaLNCache.load_transformer(saved, sidecar=path, dtype=torch.float16)
    with pytest.raises(ValueError, match="has the native layout"):
        AdaLNCache.load_transformer(tiny.checkpoint(tmp_path / "native"), sidecar=path)
    with pytest.raises(ValueError, match="give a sidecar, or mode"):
        AdaLNCache.load_transformer(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_layers": 1}, "transformer_blocks.1.adaln_proj.linear.bias and 1 more, but its config has 1 layers"),
        ({"num_refiner_layers": 0}, "no place for token_refiner.refiner_blocks.0"),
        ({"num_refiner_layers": 10**9}, r"`int` <= 1024 - at `\$\.num_refiner_layers`"),
        ({"ffn_dim": "20"}, r"config\.json of .*: Expected `int`, got `str` - at `\$\.ffn_dim`"),
        ({"rope_freq_dim": 2**40}, r"`int` <= 1048576 - at `\$\.rope_freq_dim`"),
        ({"norm_eps": "1e-5"}, r"Expected `float`, got `str` - at `\$\.norm_eps`"),
        ({"norm_eps": float("nan")}, r"Expected `float` .* at `\$\.norm_eps`"),
        ({"patch_size": [1, 2]}, r"of length .*3 - at `\$\.patch_size`"),
        ({"patch_size": 2}, r"Expected `array`, got `int` - at `\$\.patch_size`"),
        ({"patch_size": [1, 2, -2]}, r"`int` >= 1 - at `\$\.patch_size\[2\]`"),
        ({"quantization_config": {"quant_method": "torchao"}}, "the model is quantised"),
    ],
)
def test_loading_refuses_a_bad_config(saved, tmp_path, change, message):
    config = shutil.copytree(saved / "transformer", tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | change))
    with pytest.raises(ValueError, match=message):
        AdaLNCache.load_transformer(config.parent, mode="t2va", num_inference_steps=4, schedulers=schedulers())


@pytest.mark.gpu
def test_a_model_on_the_host_is_released_for_a_gpu():
    given = tiny_diffusers.inputs("h3") | {"timestep": torch.tensor(AdaLNSchedule("t2va", 3).plans()[1])}
    given = {name: tensor.cuda() for name, tensor in given.items()}
    model = tiny_h3.model()
    attach(model, release=True, device="cuda")
    assert tiny_diffusers.infer(model.cuda(), given).equal(tiny_diffusers.infer(tiny_h3.model().cuda(), given))


@pytest.mark.gpu
def test_a_sidecar_built_on_a_gpu_gives_the_stock_outputs(saved, tmp_path):
    schedule = AdaLNSchedule("t2va", 3)
    path = AdaLNSidecar.build(saved, tmp_path / "file", schedule, device="cuda").path
    given = tiny_diffusers.inputs("h3") | {"timestep": torch.tensor(schedule.plans()[1])}
    given = {name: tensor.cuda() for name, tensor in given.items()}
    model = tiny_h3.plain_model().cuda()
    expected = tiny_diffusers.infer(model, given)
    AdaLNCache.attach(model, sidecar=path, release=True)
    for each in (model, AdaLNCache.load_transformer(saved, sidecar=path, device="cuda")):
        assert tiny_diffusers.infer(each, given).equal(expected)


def test_the_manual_runs(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(
        re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/models/adaln-cache.md").read_text("utf-8"), re.S | re.M)
    )
    names = {"pipe": tiny_h3.pipeline()}
    exec(code.replace("MiniMaxAI/MiniMax-H3", saved.as_posix()), names)
    assert names["pipe"].transformer is names["transformer"] and names["y"].shape == (4, 24)
