"""The patched models compute what the stock ones do."""

import copy
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

import kinetrope
from tests.integrations.patching import tiny
from tests.integrations.patching.tiny import LAYERS, TEXT, VISION, assert_same_generation, generate, gradients, infer


@pytest.mark.parametrize("name", tiny.CLASSES)
@pytest.mark.in_turn("backend")
def test_outputs(name, backend):
    stock, patched, summary = tiny.pair(name)
    inputs = tiny.prompt(batch=2)
    assert_close(infer(patched, inputs), infer(stock, inputs))
    assert not summary.fallbacks


@pytest.mark.parametrize("name", tiny.CLASSES[:2])
@pytest.mark.in_turn("backend")
def test_gradients(name, backend):
    stock, patched, summary = tiny.pair(name)
    inputs = tiny.prompt(batch=2)
    assert_close(gradients(patched.train(), inputs), gradients(stock.train(), inputs))
    assert not summary.fallbacks


def test_gradients_with_checkpointing():
    stock, patched, summary = tiny.pair()
    patched.activation_checkpointing_enable()
    inputs = tiny.prompt(batch=2)
    assert_close(gradients(patched.train(), inputs), gradients(stock.train(), inputs))
    assert not summary.fallbacks


@pytest.mark.parametrize("how", ["weights", "autocast"])
@pytest.mark.in_turn("backend")
def test_bfloat16_errs_at_most_twice_as_much_as_stock(how, backend):
    stock, patched, _ = tiny.pair()
    for model in (stock, patched):
        model.bfloat16().to(torch.bfloat16 if how == "weights" else torch.float32)
    inputs = tiny.prompt(batch=2)
    exact = infer(copy.deepcopy(stock).double(), inputs)
    with torch.autocast("cpu", enabled=how == "autocast"):
        found, plain = infer(patched, inputs), infer(stock, inputs)
    assert found.dtype == plain.dtype == torch.bfloat16
    assert (found - exact).abs().max() <= 2 * (plain - exact).abs().max()


def test_generate_launches_a_kernel_for_every_step(launches):
    stock, patched, summary = tiny.pair()
    inputs = tiny.prompt(batch=2)
    assert_same_generation(generate(patched, inputs, new=3), generate(stock, inputs, new=3))
    assert not summary.fallbacks
    assert Counter(launch.name for launch in launches) == {
        "adaln_kernel": 3 + 3 * (2 * LAYERS + 1),
        "activation_kernel": 1,
        "attention_kernel": 1 + 3 * LAYERS,
        "packed_shuffle_kernel": 1,
        "rope_kernel": 3 * LAYERS,
        "ring_append_kernel": 3 * LAYERS,
        "ring_advance_kernel": 3 * LAYERS,
    }


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2**18},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_scaled_rope_and_positions_of_each_row(scaling):
    stock, patched, summary = tiny.pair(text={"rope_parameters": {"rope_theta": 50.0, **scaling}})
    inputs = {**tiny.prompt(batch=2), "position_ids": torch.arange(7) * torch.tensor([[1], [5]])}
    assert_close(infer(patched, inputs), infer(stock, inputs))
    assert not summary.fallbacks


def test_attention_scales_are_the_modules_own():
    stock, patched, _ = tiny.pair()
    for model in (stock, patched):
        model.model.vision_model.encoder.layers[0].self_attn.scale = 0.9
        model.model.text_model.layers[0].self_attn.scaling = 0.7
    inputs = tiny.prompt()
    assert_same_generation(generate(patched, inputs), generate(stock, inputs))


def test_norms_take_any_rank_and_a_wider_weight():
    stock, patched, _ = tiny.pair()
    for shape in [(40,), (2, 3, 2, 40)]:
        x = torch.randn(shape)
        assert_close(patched.model.text_model.norm(x), stock.model.text_model.norm(x))
    assert patched.model.text_model.norm(x.bfloat16()).dtype == stock.model.text_model.norm(x.bfloat16()).dtype


def test_a_grid_that_is_not_square_is_an_error():
    _, patched, _ = tiny.pair()
    with pytest.raises(ValueError, match=r"square grid.*18 patches"):
        patched.model.connector(torch.randn(2, 18, 24))


def test_padded_text_leaves_only_the_ring(backend):
    stock, patched, summary = tiny.pair()
    inputs = tiny.prompt(batch=2)
    inputs["attention_mask"][0, 0] = 0
    assert_same_generation(generate(patched, inputs, new=2), generate(stock, inputs, new=2))
    assert summary.fallbacks == {(TEXT, "cache update, after a mask"): 2 * LAYERS}


def padded_image():
    mask = torch.ones(1, 1, 12, 12, dtype=torch.bool)
    mask[..., 8:] = False
    return {"pixel_attention_mask": mask}


def packed_sequences():
    return {"attention_mask": None, "use_cache": False, "position_ids": torch.tensor([[0, 1, 2, 3, 4, 0, 1]])}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (padded_image, {}),
        (packed_sequences, {(TEXT, "attention mask"): LAYERS}),
        (lambda: {"attention_mask": torch.randn(1, 1, 7, 7)}, {(TEXT, "attention mask"): LAYERS}),
        (lambda: {"is_causal": False}, {(TEXT, "is_causal was changed"): LAYERS}),
        (lambda: {"position_bias": torch.randn(1, 4, 7, 7)}, {(TEXT, "argument position_bias"): LAYERS}),
    ],
    ids=["padded image", "packed", "4-D mask", "bidirectional", "bias"],
)
def test_uncovered_arguments_fall_back(arguments, expected):
    stock, patched, summary = tiny.pair()
    inputs = {**tiny.prompt(), **arguments()}
    assert_close(infer(patched, inputs), infer(stock, inputs))
    assert summary.fallbacks == expected


def test_eager_attention_still_gives_its_weights():
    stock, patched, summary = tiny.pair()
    inputs = tiny.prompt()
    outputs = []
    for model in (patched, stock):
        model.set_attn_implementation("eager")
        text = model(**inputs, output_attentions=True).attentions
        vision = model.model.vision_model(inputs["pixel_values"][0], output_attentions=True).attentions
        assert (len(text), len(vision)) == (LAYERS, 1)
        outputs.append(text + vision)
    assert_close(*outputs)
    reason = "attn_implementation is eager"
    assert summary.fallbacks == {(TEXT, reason): LAYERS, (VISION, reason): 2}


def test_dropout_falls_back_only_in_training():
    stock, patched, summary = tiny.pair(text={"attention_dropout": 0.5}, vision={"attention_dropout": 0.5})
    inputs = tiny.prompt()
    infer(patched, inputs)
    assert not summary.fallbacks
    outputs = []
    for model in (patched, stock):
        torch.manual_seed(1)
        outputs.append(infer(model.train(), inputs))
    assert_close(*outputs)
    assert summary.fallbacks == {(TEXT, "dropout"): LAYERS, (VISION, "dropout"): 1}


def test_odd_head_sizes_fall_back():
    stock, patched, summary = tiny.pair(text={"head_dim": 10}, vision={"num_attention_heads": 2})
    inputs = tiny.prompt()
    assert_close(infer(patched, inputs), infer(stock, inputs))
    assert summary.fallbacks == {(TEXT, "head size 10"): LAYERS, (VISION, "head size 12"): 1}


def test_learned_rope_frequencies_get_their_gradient():
    stock, patched, summary = tiny.pair()
    inputs = tiny.prompt()
    frequencies = [model.model.text_model.rotary_emb.inv_freq.requires_grad_() for model in (patched, stock)]
    assert_close(gradients(patched, inputs), gradients(stock, inputs))
    assert_close(frequencies[0].grad, frequencies[1].grad)
    assert summary.fallbacks == {(TEXT, "learned RoPE tables"): LAYERS}


def test_a_layer_norm_over_two_axes_falls_back():
    model = tiny.build()
    model.model.vision_model.post_layernorm = torch.nn.LayerNorm((36, 24))
    inputs = tiny.prompt()
    expected = infer(model, inputs)
    summary = kinetrope.patch(model)
    assert_close(infer(model, inputs), expected)
    assert summary.fallbacks == {("LayerNorm", "more than one axis"): 1}


@pytest.mark.gpu
def test_generate_on_a_gpu(launches):
    stock, patched, summary = tiny.pair()
    inputs = {name: tensor.cuda() for name, tensor in tiny.prompt(batch=2, tokens=62).items()}
    assert_same_generation(generate(patched.cuda(), inputs, new=5), generate(stock.cuda(), inputs, new=5))
    assert not summary.fallbacks
