"""The patched Muse and Qwen vision towers compute what the stock ones do."""

import copy
import sys
from collections import Counter

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kinetrope
from kinetrope.integrations.patching import PatchError
from tests.integrations.patching.library import quick_patch, rewrite

transformers = pytest.importorskip("transformers", minversion="5.27")

ATTENTION, LAYERS = "packed attention with RoPE", 2
GRIDS = torch.tensor([[1, 6, 10], [2, 4, 2]])
SHARED = {"intermediate_size": 20, "patch_size": 2, "rope_parameters": {"rope_type": "axial", "rope_theta": 30.0}}
MUSE = {
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "pos_emb_height": 4,
    "pos_emb_width": 4,
    "layer_norm_eps": 0.02,
}
QWEN = {"depth": LAYERS, "num_heads": 2, "out_hidden_size": 16}
TOWERS = {
    "spark": ("MuseSparkVisionModel", MUSE),
    "glimmer": ("MuseGlimmerVisionModel", MUSE),
    "qwen2.5": ("Qwen2_5_VisionTransformerPretrainedModel", {**QWEN, "window_size": 8, "fullatt_block_indexes": [1]}),
    "qwen3": ("Qwen3VLVisionModel", {**QWEN, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}),
}
each_tower = pytest.mark.parametrize("name", TOWERS)
each_layout = pytest.mark.parametrize("name", ["spark", "qwen2.5"])


def settings(name, **options):
    return copy.deepcopy({"hidden_size": 48, **SHARED, **TOWERS[name][1], **options})


def randomised(model):
    with torch.no_grad():
        for path, parameter in model.named_parameters():
            parameter.normal_(mean=float(("norm" in path or "ln_" in path) and path.endswith("weight")), std=0.15)
    return model.eval()


def build(name, **options):
    cls = getattr(transformers, TOWERS[name][0])
    return randomised(cls(cls.config_class(**settings(name, **options), attn_implementation="sdpa")))


def pair(name, **options):
    stock = build(name, **options)
    patched = copy.deepcopy(stock)
    return stock, patched, quick_patch(patched)


def attention_layers(tower):
    return [module for path, module in tower.named_modules() if path.endswith(".attn")]


def patches(grids=GRIDS):
    return torch.randn(int(grids.prod(-1).sum()), 24, generator=torch.Generator().manual_seed(1)).to(grids.device)


def run(tower, grids=GRIDS, **options):
    output = tower(patches(grids), grids, **options)
    return [output.last_hidden_state, *output.get("deepstack_features", ()), *filter(torch.is_tensor, output[1:2])]


infer = torch.no_grad()(run)


def gradients(tower, grids=GRIDS):
    generator = torch.Generator().manual_seed(2)
    sum((y * torch.randn(y.shape, generator=generator).bfloat16()).mean() for y in run(tower, grids)).backward()
    return [parameter.grad for parameter in tower.parameters() if parameter.requires_grad]


@each_tower
@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.thorough), "cpu"], indirect=True)
def test_outputs_and_gradients(name, backend):
    stock, patched, summary = pair(name)
    assert_close(infer(patched), infer(stock))
    assert_close(gradients(patched.train()), gradients(stock.train()))
    assert not summary.fallbacks


@pytest.mark.slow
@pytest.mark.parametrize(("name", "how"), [*((name, "weights") for name in TOWERS), ("qwen2.5", "autocast")])
@pytest.mark.in_turn("backend")
def test_bfloat16_errs_at_most_twice_as_much_as_stock(name, how, backend):
    stock, patched, _ = pair(name)
    for tower in (stock, patched):
        tower.bfloat16().to(torch.bfloat16 if how == "weights" else torch.float32)
    oracle = copy.deepcopy(stock).double()
    for measure in (infer, gradients):
        with torch.autocast("cpu", enabled=how == "autocast"):
            found, plain = measure(patched), measure(stock)
        assert [x.dtype for x in found] == [x.dtype for x in plain]
        found, plain, exact = (torch.cat([x.flatten() for x in xs]) for xs in (found, plain, measure(oracle)))
        assert (found - exact).abs().max() <= 2 * (plain - exact).abs().max()


@pytest.mark.parametrize(
    ("name", "other_norms", "shuffles"),
    [("spark", 2, 1), pytest.param("glimmer", 2, 1, marks=pytest.mark.thorough), ("qwen2.5", 1, 0), ("qwen3", 2, 0)],
)
def test_launches_then_copying_and_unpatching(name, other_norms, shuffles, launches):
    tower = build(name)
    before, state = infer(tower), copy.deepcopy(tower.state_dict())
    assert kinetrope.patch(tower).replaced == kinetrope.patch(tower).replaced
    assert_close(tower.state_dict(), state, rtol=0, atol=0)
    twin = copy.deepcopy(tower)
    kinetrope.unpatch(tower)
    assert_close(infer(tower), before, rtol=0, atol=0)
    assert not launches

    for parameter in tower.parameters():
        parameter.data.zero_()
    assert_close(infer(twin), before)
    assert Counter(launch.name for launch in launches) == Counter(
        adaln_kernel=2 * LAYERS + other_norms,
        rope_kernel=LAYERS,
        attention_kernel=LAYERS,
        packed_shuffle_kernel=shuffles,
    )


@pytest.mark.parametrize(
    ("name", "cls", "path", "options"),
    [
        ("glimmer", "MuseGlimmer", "vision_tower", {"out_hidden_size": 192, "projector_hidden_size": 8}),
        ("qwen2.5", "Qwen2_5_VL", "visual", {}),
        ("qwen3", "Qwen3VL", "visual", {}),
    ],
)
def test_a_whole_model_has_its_tower_patched_and_its_text_if_that_is_known(name, cls, path, options):
    cls = getattr(transformers, f"{cls}ForConditionalGeneration")
    text = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 16}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "bos_token_id": None, "eos_token_id": None}
    if path == "visual":
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 2, 2]}
    model = randomised(
        cls(cls.config_class(vision_config=settings(name), text_config=text, image_token_id=1, **options))
    )
    ids = torch.tensor([[2, *[1] * 15, 3]])
    inputs = {"input_ids": ids, "pixel_values": patches(GRIDS[:1]), "image_grid_thw": GRIDS[:1]}
    if path == "visual":
        inputs["mm_token_type_ids"] = (ids == 1).int()

    def logits():
        return model.generate(**inputs, max_new_tokens=2, output_logits=True, return_dict_in_generate=True).logits

    expected, loss = logits(), model(**inputs, labels=ids).loss
    summary = kinetrope.patch(model)
    assert_close(logits(), expected)
    assert_close(model(**inputs, labels=ids, output_hidden_states=True).loss, loss)
    assert ATTENTION in summary.replaced.values()
    assert ("text attention with RoPE" in summary.replaced.values()) == (path == "visual")
    assert ("model.language_model" in summary.stock) == (path != "visual")
    assert [reason.startswith("cache update") for _, reason in summary.fallbacks] == [True] * (path == "visual")


@each_layout
def test_the_modules_own_settings_hold(name):
    size = "merge_size" if name == "spark" else "spatial_merge_size"
    stock, patched, summary = pair(name, **{size: 3, **({} if name == "spark" else {"window_size": 12})})
    for tower in (stock, patched):
        attention_layers(tower)[0].scaling = 0.4
    grids = torch.tensor([[1, 3, 9], [1, 6, 3]])
    assert_close(infer(patched, grids), infer(stock, grids))
    assert not summary.fallbacks


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@pytest.mark.parametrize(("name", "projection"), [("spark", "k_proj"), ("qwen2.5", "qkv")])
def test_an_adapter_trains_under_checkpointing(name, projection):
    stock, patched, summary = pair(name)
    for tower in (stock, patched):
        torch.manual_seed(3)
        layer = attention_layers(tower)[0]
        setattr(layer, projection, Adapted(getattr(layer, projection)))
    patched.activation_checkpointing_enable()
    assert_close(gradients(patched.train()), gradients(stock.train()))
    assert not summary.fallbacks


def drop_out(tower):
    for layer in attention_layers(tower.train()):
        layer.attention_dropout = 0.5


@each_layout
@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (lambda tower: tower.set_attn_implementation("eager"), {}, "attn_implementation is eager"),
        (drop_out, {}, "dropout"),
        (lambda tower: tower.rotary_emb.inv_freq.requires_grad_(), {}, "learned RoPE tables"),
        (lambda tower: None, {"hidden_size": 24}, "head size 12"),
    ],
    ids=["eager", "dropout", "learned", "head size"],
)
def test_uncovered_attention_falls_back(name, change, options, reason):
    stock, patched, summary = pair(name, **options)
    outputs = []
    for tower in (patched, stock):
        change(tower)
        torch.manual_seed(3)
        outputs.append(run(tower))
    assert_close(*outputs)
    assert summary.fallbacks == {(ATTENTION, reason): LAYERS}


def test_a_bias_falls_back():
    stock, patched, summary = pair("qwen3")
    options = {"grids": GRIDS[1:], "position_bias": torch.randn(1, 2, 8, 8)}
    assert_close(infer(patched, **options), infer(stock, **options))
    assert summary.fallbacks == {(ATTENTION, "argument position_bias"): LAYERS}


def test_the_callers_own_shuffle_index_falls_back():
    stock, patched, summary = pair("spark")
    index = torch.randint(76, (76,))
    assert_close(infer(patched, pixel_shuffle_index=index), infer(stock, pixel_shuffle_index=index))
    assert summary.fallbacks == {("pixel shuffle", "argument pixel_shuffle_index"): 1}


def test_the_callers_own_spans_are_used():
    stock, patched, summary = pair("qwen3")
    options = {"cu_seqlens": torch.tensor([0, 6, 76]), "max_seqlen": 70}
    assert_close(infer(patched, **options), infer(stock, **options))
    assert not summary.fallbacks


@each_tower
def test_a_library_that_pairs_other_channels_is_refused(name, monkeypatch):
    tower = build(name)
    rewrite(monkeypatch, sys.modules[type(tower).__module__], "rotate_half", lambda x: x.flip(-1))
    with pytest.raises(PatchError, match="other results"):
        kinetrope.patch(tower)


@pytest.mark.slow
def test_compiled_blocks_are_whole_graphs_at_any_size(launches):
    torch.compiler.reset()
    stock, patched, _ = pair("spark")
    for block in patched.layers:
        block.compile(backend="aot_eager", fullgraph=True)
    for grids in (GRIDS, GRIDS[1:]):
        assert_close(gradients(patched, grids), gradients(stock, grids))
    assert_close(infer(patched, GRIDS[:1]), infer(stock, GRIDS[:1]))


@pytest.mark.slow
def test_a_compiled_tower():
    torch.compiler.reset()
    stock, patched, _ = pair("qwen3", depth=1)
    assert_close(infer(torch.compile(patched, backend="eager")), infer(stock))


@pytest.mark.gpu
@each_tower
def test_on_a_gpu(name, launches):
    stock, patched, summary = pair(name)
    assert_close(infer(patched.cuda(), GRIDS.cuda()), infer(stock.cuda(), GRIDS.cuda()))
    assert not summary.fallbacks
