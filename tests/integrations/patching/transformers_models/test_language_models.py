"""Patched language models and DINOv3, the `kinetrope` attention implementation, and `RingCache`."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import kinetrope
from kinetrope.integrations import RingCache, register_attention
from kinetrope.runtime.launch import recording
from tests.integrations.patching.library import quick_patch

SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}
TEXT = {
    **SIZES,
    "vocab_size": 40,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
IDS = torch.randint(1, 40, (2, 9), generator=torch.Generator().manual_seed(0))
PADDED = torch.tensor([[1] * 9, [0] * 3 + [1] * 6])
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
each_model = pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])


def scrambled(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(float(weight.dim() == 1), 0.2)
    return model.eval()


def language_model(kind, implementation="sdpa", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TEXT | changes)
    return scrambled(transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation))


def pair(stock):
    patched = copy.deepcopy(stock)
    return stock, patched, quick_patch(patched)


def results(model, kept=..., **inputs):
    output = model(**inputs)[0][kept]
    found = torch.autograd.grad(output.sin().mean(), list(model.parameters()), allow_unused=True)
    return output, found


def logits(model, ids=IDS, new=4, **options):
    options |= {"max_new_tokens": new, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    return torch.stack(model.generate(ids, **options).logits, 1)


@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("qwen2", SLIDING), ("qwen3", {})])
@pytest.mark.in_turn("backend")
def test_a_padded_batch_stays_on_the_ops_forward_and_backward(kind, changes, backend):
    stock, patched, summary = pair(language_model(kind, num_hidden_layers=2, **changes))
    inputs = {"input_ids": IDS, "attention_mask": PADDED, "use_cache": False}
    assert_close(results(patched, **inputs), results(stock, **inputs))
    assert not summary.fallbacks
    kinetrope.unpatch(patched)
    assert_close(results(patched, **inputs), results(stock, **inputs), rtol=0, atol=0)


@each_model
@pytest.mark.parametrize("mask", [None, PADDED], ids=["full", "padded"])
def test_generation(kind, mask):
    stock, patched, summary = pair(language_model(kind))
    assert_close(logits(patched, attention_mask=mask), logits(stock, attention_mask=mask))
    assert {reason for _, reason in summary.fallbacks} == (set() if mask is None else {"cache update, after a mask"})


@pytest.mark.parametrize("kind", ["llama", pytest.param("qwen2", marks=pytest.mark.thorough), "qwen3"])
@torch.no_grad()
def test_several_tokens_after_a_past_stay_on_the_kernels(kind, launches):
    stock, patched, _ = pair(language_model(kind, num_hidden_layers=1))
    found, expected = (model(IDS[:, 5:], cache=stock(IDS[:, :5]).cache).logits for model in (patched, stock))
    assert_close(found, expected)
    assert [launch.name for launch in launches if launch.name != "adaln_kernel"] == ["rope_kernel", "attention_kernel"]


def test_a_mask_that_is_no_rule_goes_to_the_original_code():
    stock, patched, summary = pair(language_model("llama"))
    mask = (torch.rand(2, 1, 9, 9) < 0.5) | torch.eye(9, dtype=torch.bool)
    assert_close(patched(IDS, attention_mask=mask).logits, stock(IDS, attention_mask=mask).logits)
    assert {reason for _, reason in summary.fallbacks} == {"attention mask"}
    mask.fill_(True)  # which is a rule, and not the causal one
    assert_close(patched(IDS, attention_mask=mask).logits, stock(IDS, attention_mask=mask).logits)
    assert summary.fallbacks.total() == 2


@pytest.mark.parametrize("name", ["Qwen2VL", "Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe"])
@pytest.mark.in_turn("backend")
def test_the_text_half_of_a_vlm(name, backend):
    cls = getattr(transformers, f"{name}TextModel")
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    stock, patched, summary = pair(
        scrambled(cls(cls.config_class(**TEXT | {"num_hidden_layers": 1}, **experts, rope_parameters=rope)))
    )
    inputs = {"input_ids": IDS, "attention_mask": PADDED, "position_ids": torch.randint(9, (3, 2, 9))}
    assert_close(results(patched, **inputs), results(stock, **inputs))
    assert not summary.fallbacks


@pytest.mark.parametrize(
    "name", ["Qwen2VisionTransformerPretrainedModel", "Qwen3VLMoeVisionModel", "Qwen3_5VisionModel", "DINOv3ViTModel"]
)
@pytest.mark.in_turn("backend")
def test_vision_towers(name, backend):
    cls = getattr(transformers.models.qwen2_vl.modeling_qwen2_vl if "Qwen2" in name else transformers, name)
    sizes = {"hidden_size": 32, "embed_dim": 32, "out_hidden_size": 8, "intermediate_size": 16, "patch_size": 2}
    if "DINO" in name:
        sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_register_tokens": 2}
        inputs = {"pixel_values": torch.randn(2, 3, 4, 6)}
    else:
        sizes |= {"depth": 1, "num_heads": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": []}
        inputs = {"hidden_states": torch.randn(24, 24), "grid_thw": torch.tensor([[1, 2, 4], [2, 4, 2]])}
    stock, patched, summary = pair(scrambled(cls(cls.config_class(**sizes))))
    assert_close(results(patched, **inputs), results(stock, **inputs))
    assert not summary.fallbacks and any("attention" in step for step in summary.replaced.values())
    kinetrope.unpatch(patched)
    assert_close(results(patched, **inputs), results(stock, **inputs), rtol=0, atol=0)


UNPATCHED = {
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 2},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
}


@pytest.mark.parametrize("kind", UNPATCHED)
def test_the_attention_implementation_runs_every_layer_on_the_kernel(kind, launches):
    eager, ours = (language_model(kind, name, **UNPATCHED[kind]) for name in ("eager", register_attention()))
    inputs = {"input_ids": IDS, "attention_mask": PADDED, "kept": PADDED.bool()}
    assert_close(results(ours, **inputs), results(eager, **inputs))
    assert [launch.name for launch in launches].count("attention_kernel") == 2


@pytest.mark.parametrize("kind", UNPATCHED)
@pytest.mark.parametrize(
    "options", [{}, {"attention_mask": PADDED}, {"cache_implementation": "static"}], ids=["plain", "padded", "static"]
)
def test_the_attention_implementation_generates(kind, options):
    eager, ours = (language_model(kind, name, **UNPATCHED[kind]) for name in ("eager", register_attention()))
    assert_close(logits(ours, **options), logits(eager, **options))


@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
def test_what_the_implementation_lacks_goes_to_transformers(kind):
    eager, ours = (language_model(kind, name, **UNPATCHED[kind]) for name in ("eager", register_attention()))
    packed = {"position_ids": torch.arange(9).expand(2, -1) % 5, "use_cache": False}
    with kinetrope.backend("triton"), recording() as launched:
        assert_close(ours(IDS, **packed).logits, eager(IDS, **packed).logits)
    assert not launched


def test_the_implementation_serves_an_encoder(launches):
    config = transformers.BertConfig(**SIZES, vocab_size=40)
    eager = scrambled(transformers.AutoModel.from_config(config, attn_implementation="eager"))
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation(register_attention())
    assert_close(ours(IDS, PADDED)[0], eager(IDS, PADDED)[0])


@each_model
@pytest.mark.parametrize("pieces", [[1] * 14, [14], [3, 2, 6, 1, 2]], ids=["singly", "at once", "mixed"])
@pytest.mark.parametrize("sink", [0, 2])
@pytest.mark.in_turn("kind")
@torch.no_grad()
def test_a_ring_cache_sees_the_sinks_just_before_the_window(kind, pieces, sink):
    """With one layer, that is the stock model on just those tokens."""
    stock, patched, _ = pair(language_model(kind, num_hidden_layers=1))
    ids, cache = torch.randint(40, (2, 14)), RingCache(6, sink)
    found = torch.cat([patched(piece, cache=cache).logits for piece in ids.split(pieces, 1)], 1)
    for end in range(1, 15):
        seen = [place for place in range(end) if place < sink or place >= end - (6 - sink)]
        assert_close(found[:, end - 1], stock(ids[:, seen]).logits[:, -1])


def test_a_ring_cache_generates_past_the_models_length_in_fixed_memory(backend):
    stock, patched, summary = pair(language_model("qwen3", num_hidden_layers=1, max_position_embeddings=12))
    found = logits(patched, new=6, past_key_values=(cache := RingCache(11, 2)))
    assert_close(found[:, :3], logits(stock, new=3))
    assert (cache.get_seq_length(), cache.nbytes) == (14, 2 * 2 * 11 * 2 * 8 * 4)
    assert not summary.fallbacks


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"num_beams": 2}, {}, "beam search"),
        ({"attention_mask": PADDED}, {}, "padded batch"),
        ({"prompt_lookup_num_tokens": 2}, {}, "speculative"),
        ({}, SLIDING, "sliding windows"),
        ({}, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}}, "rope_type dynamic"),
        ({}, {"implementation": "eager"}, "cannot serve"),
    ],
)
def test_what_a_ring_cache_cannot_do_is_named(options, changes, message):
    stock, patched, _ = pair(language_model("qwen2", **changes))
    ids = IDS if "attention_mask" in options else IDS[:1].repeat(1, 2)
    with pytest.raises(ValueError, match=message):
        logits(patched, ids, cache=RingCache(8), **options)
    with pytest.raises(ValueError, match=r"kinetrope\.patch"):
        logits(stock, cache=RingCache(8))


def test_a_ring_cache_refuses_gradients_and_other_positions():
    _, patched, _ = pair(language_model("llama"))
    with torch.enable_grad(), pytest.raises(ValueError, match="no gradients"):
        patched(IDS, cache=RingCache(8))
    with torch.no_grad(), pytest.raises(ValueError, match="position_ids"):
        patched(IDS, position_ids=3 * torch.arange(9)[None], cache=RingCache(8))


@each_model
@pytest.mark.parametrize("name", ["cache", "past_key_values"])
@pytest.mark.parametrize("new", [1, 3])
@pytest.mark.in_turn("kind")
@torch.no_grad()
def test_a_ring_cache_refuses_a_mask_over_its_past(kind, name, new):
    stock, patched, _ = pair(language_model(kind))
    patched(IDS[:, :-new], **(cache := {name: RingCache(12)}))
    with pytest.raises(ValueError, match="a mask of your own"):
        patched(IDS[:, -new:], attention_mask=PADDED, **cache)
    found = patched(IDS[:, -new:], attention_mask=torch.ones_like(PADDED), **cache).logits
    assert_close(found, stock(IDS).logits[:, -new:])


@each_model
@torch.no_grad()
def test_a_layer_keeps_a_cache_that_comes_by_its_old_name(kind):
    stock, patched, _ = pair(language_model(kind))
    x, outputs = torch.randn(1, 2, 32), []
    for model in (stock.model, patched.model):
        cache = transformers.DynamicCache()
        for place in range(2):
            tables = model.rotary_emb(x, torch.tensor([[place]]))
            out, _ = model.layers[0].self_attn(x[:, [place]], tables, None, past_key_values=cache)
        outputs.append((out, cache.get_seq_length()))
    assert_close(*outputs)


def test_a_mask_that_changes_in_inference_mode_is_read_again():
    stock, patched, _ = pair(language_model("llama"))
    with torch.inference_mode():
        mask = torch.ones(2, 1, 9, 9, dtype=torch.bool).tril()
        patched(IDS, attention_mask=mask)
        mask[0, :, :, 2:5] = False
        assert_close(patched(IDS, attention_mask=mask).logits, stock(IDS, attention_mask=mask).logits)


@torch.no_grad()
def test_swapped_functions_are_followed_even_after_another_patch(monkeypatch):
    stock, patched, summary = pair(language_model("llama"))
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    with monkeypatch.context() as swapping:
        sdpa = functions["sdpa"]
        swapping.setitem(functions._local_mapping, "sdpa", lambda *args, **kwargs: (sdpa(*args, **kwargs)[0] / 2, None))
        assert_close(patched(IDS).logits, stock(IDS).logits)
    assert [reason for _, reason in summary.fallbacks] == ["sdpa was replaced"]
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    kinetrope.patch(patched)
    assert_close(patched(IDS).logits, stock(IDS).logits)
