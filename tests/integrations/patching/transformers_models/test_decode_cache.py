"""The ring behind `generate`, and everything else that is done to a cache."""

import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache

from tests.integrations.patching import tiny
from tests.integrations.patching.tiny import CACHE, LAYERS, TEXT, assert_same_generation, generate, infer

# Once the ring is given up, the kernels get the same calls as in any padded batch.
off_the_ring = pytest.mark.parametrize(
    "backend", ["torch", pytest.param("triton", marks=pytest.mark.thorough), "cpu"], indirect=True
)


def test_the_ring_grows_before_it_would_evict(backend):
    stock, patched, summary = tiny.pair()
    inputs = tiny.prompt(batch=2, tokens=63, images=False)
    found = generate(patched, inputs, new=4)
    assert_same_generation(found, generate(stock, inputs, new=4))
    assert [(layer.ring.window, layer.ring.clock.tolist()) for layer in found.cache.layers] == [
        (128, [66, 66])
    ] * LAYERS
    assert not summary.fallbacks


def test_a_generous_limit_allocates_nothing():
    _, patched, _ = tiny.pair()
    found = generate(patched, tiny.prompt(), new=500_000, eos_token_id=list(range(tiny.VOCABULARY)))
    assert found.cache.layers[0].ring.window == 64


@pytest.mark.parametrize("name", tiny.CLASSES[:2])
def test_sampling_several_sequences_stays_in_the_ring(name):
    stock, patched, summary = tiny.pair(name)
    inputs, options = tiny.prompt(batch=2), {"do_sample": True, "num_return_sequences": 2}
    found = generate(patched, inputs, **options)
    assert_same_generation(found, generate(stock, inputs, **options))
    assert found.cache.layers[0].ring.streams == 4
    assert not summary.fallbacks


@off_the_ring
def test_beam_search(backend):
    stock, patched, summary = tiny.pair()
    inputs = tiny.prompt(images=False)
    assert_same_generation(generate(patched, inputs, new=4, num_beams=3), generate(stock, inputs, new=4, num_beams=3))
    assert summary.fallbacks == {(TEXT, "cache update, after beam search"): 3 * LAYERS}


@pytest.mark.parametrize(
    ("options", "fallback"),
    [
        ({"use_cache": False}, None),
        ({"cache_implementation": "static"}, (CACHE, "cache_implementation is static")),
        ({"prefill_chunk_size": 4}, None),
        ({"prompt_lookup_num_tokens": 3}, (TEXT, "cache update, after cropping")),
    ],
    ids=["no cache", "static", "chunked prefill", "speculative"],
)
def test_other_ways_to_generate(options, fallback):
    stock, patched, summary = tiny.pair()
    inputs = {"input_ids": torch.arange(2, tiny.VOCABULARY)[None]}  # whatever comes next can be looked up
    assert_same_generation(generate(patched, inputs, new=5, **options), generate(stock, inputs, new=5, **options))
    assert fallback in summary.fallbacks if fallback else not summary.fallbacks


@off_the_ring
def test_a_callers_own_cache_is_filled_as_usual(backend):
    stock, patched, summary = tiny.pair()
    inputs, ours, theirs = tiny.prompt(images=False), DynamicCache(), DynamicCache()
    assert_same_generation(generate(patched, inputs, cache=ours), generate(stock, inputs, cache=theirs))
    assert [type(layer) for layer in ours.layers] == [type(layer) for layer in theirs.layers]
    assert_close(list(ours), list(theirs))
    assert summary.fallbacks == {
        (CACHE, "the caller's own cache"): 1,
        (TEXT, "cache update, in the caller's own cache"): 2 * LAYERS,
    }


def overwrite_values(cache):
    cache.layers[0].values = torch.ones(2, 2, 9, 16)


@pytest.mark.parametrize(
    ("change", "batch"),
    [
        pytest.param(lambda cache: None, 2, id="nothing"),
        pytest.param(lambda cache: cache.crop(-3), 2, id="crop"),
        pytest.param(lambda cache: cache.reset(), 2, id="reset"),
        pytest.param(lambda cache: cache.reorder_cache(torch.tensor([1, 1])), 2, id="reorder"),
        pytest.param(lambda cache: cache.batch_repeat_interleave(2), 4, id="repeat"),
        pytest.param(lambda cache: cache.batch_select_indices(torch.tensor([1])), 1, id="select"),
        pytest.param(lambda cache: cache.layers[1].keys.mul_(2), 2, id="edit in place"),
        pytest.param(overwrite_values, 2, id="assign"),
    ],
)
def test_a_returned_cache_can_be_changed_and_continued(change, batch):
    stock, patched, _ = tiny.pair()
    inputs, results = tiny.prompt(batch=2), []
    steps = [{"input_ids": torch.randint(2, tiny.VOCABULARY, (batch, tokens))} for tokens in (1, 3, 1)]
    for model in (patched, stock):
        cache = generate(model, inputs).cache
        change(cache)
        results.append(([infer(model, step, cache=cache) for step in steps], list(cache)))
    assert_close(*results)


def test_a_copy_of_the_cache_serves_a_stock_model():
    stock, patched, _ = tiny.pair()
    inputs, step = tiny.prompt(), {"input_ids": torch.tensor([[5]])}
    cache = generate(patched, inputs).cache
    expected = infer(stock, step, cache=generate(stock, inputs).cache)
    assert_close(infer(stock, step, cache=copy.deepcopy(cache)), expected)
    assert_close(infer(patched, step, cache=cache), expected)
    assert cache.layers[0].ring.clock.tolist() == [10]


def test_gradients_flow_through_steps_after_generate():
    stock, patched, summary = tiny.pair()
    inputs, results = tiny.prompt(), []
    for model in (patched, stock):
        cache = generate(model, inputs).cache
        model(input_ids=torch.tensor([[5]]), cache=cache)
        model(input_ids=torch.tensor([[6]]), cache=cache).logits.mean().backward()
        results.append(model.get_input_embeddings().weight.grad[5])
    assert results[1].any()
    assert_close(*results)
    assert summary.fallbacks == {(TEXT, "cache update, after gradients"): 2 * LAYERS}


def test_gradients_reach_a_query_projection_that_alone_is_trained(backend):
    stock, patched, _ = tiny.pair()
    inputs, results = tiny.prompt(images=False), []
    for model in (patched, stock):
        cache = generate(model, inputs).cache
        weight = model.requires_grad_(False).model.text_model.layers[0].self_attn.q_proj.weight.requires_grad_()
        results += torch.autograd.grad(model(input_ids=torch.tensor([[5]]), cache=cache).logits.mean(), weight)
    assert results[1].any()
    assert_close(*results)


def test_a_cache_from_inference_mode_works_outside_it():
    stock, patched, _ = tiny.pair()
    inputs, step = tiny.prompt(), {"input_ids": torch.tensor([[5]])}
    with torch.inference_mode():
        ours, theirs = generate(patched, inputs).cache, generate(stock, inputs).cache
    assert ours.layers[0].ring is not None
    assert_close(infer(patched, step, cache=ours), infer(stock, step, cache=theirs))


def test_a_cache_goes_on_in_a_wider_dtype():
    stock, patched, summary = tiny.pair()
    inputs, step = tiny.prompt(), {"input_ids": torch.tensor([[5]])}
    cache, expected = generate(patched, inputs).cache, infer(stock, step, cache=generate(stock, inputs).cache)
    assert_close(infer(patched.double(), step, cache=cache).float(), expected)
    assert summary.fallbacks == {(TEXT, "cache update, after another batch, dtype or device"): LAYERS}


def test_an_unmasked_chunk_after_a_past_means_what_it_does_to_stock():
    stock, patched, summary = tiny.pair()
    inputs, x, results = tiny.prompt(), torch.randn(1, 3, 40), []
    for model in (patched, stock):
        text = model.model.text_model
        tables = text.rotary_emb(x, torch.arange(3)[None])
        results.append(text.layers[0].self_attn(x, tables, cache=generate(model, inputs).cache)[0])
    assert_close(*results)
    assert summary.fallbacks == {(TEXT, "several tokens after a past"): 1}


def test_autocast_goes_on_from_keys_that_the_original_code_stored():
    stock, patched, _ = tiny.pair()
    inputs, step = tiny.prompt(), {"input_ids": torch.tensor([[5]])}
    exact = infer(stock, step, cache=generate(stock, inputs, new=1).cache)
    with torch.autocast("cpu"):
        found, plain = (infer(model, step, cache=generate(stock, inputs, new=1).cache) for model in (patched, stock))
    assert (found - exact).abs().max() <= 2 * (plain - exact).abs().max()


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend",
    [pytest.param("torch", marks=pytest.mark.thorough), "triton", pytest.param("cpu", marks=pytest.mark.thorough)],
    indirect=True,
)
def test_compiled_decoding_uses_the_ring_and_does_not_compile_for_each_token(backend):
    torch.compiler.reset()
    stock, patched, _ = tiny.pair(text={"num_hidden_layers": 1})
    # With fullgraph, passing torch's limit of 8 compilations is an error.
    patched.forward = torch.compile(patched.forward, backend="eager", fullgraph=True)
    inputs = tiny.prompt(tokens=58, images=False)
    found = generate(patched, inputs, new=12)
    assert_same_generation(found, generate(stock, inputs, new=12))
    assert found.cache.layers[0].ring.clock.tolist() == [69]
