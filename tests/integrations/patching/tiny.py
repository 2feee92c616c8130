"""Tiny SmolVLM and Idefics3 models with random weights, and inputs for them."""

import copy

import torch
import transformers

from tests.integrations.patching.library import quick_patch

CLASSES = [
    "SmolVLMForConditionalGeneration",
    "Idefics3ForConditionalGeneration",
    "SmolVLMModel",
    "Idefics3Model",
]
TEXT, VISION, CACHE = "text attention with RoPE", "vision attention", "decode cache"
LAYERS = 2  # of the text model; the vision tower has one
PAD, IMAGE, VOCABULARY = 0, 1, 40


def build(name=CLASSES[0], *, text=(), vision=(), **options):
    """Every size and constant differs from the default and from the others, so that a mix-up shows."""
    cls = getattr(transformers, name)
    vision_config = {
        "hidden_size": 24,
        "intermediate_size": 20,
        "num_hidden_layers": 1,
        "num_attention_heads": 3,
        "image_size": 12,
        "patch_size": 2,
        "layer_norm_eps": 0.02,
        **dict(vision),
    }
    text_config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": 40,
        "intermediate_size": 28,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rms_norm_eps": 0.05,
        "max_position_embeddings": 2**20,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
        "pad_token_id": PAD,
        "bos_token_id": None,
        "eos_token_id": None,
        **dict(text),
    }
    model = cls(
        cls.config_class(
            vision_config=vision_config,
            text_config=text_config,
            image_token_id=IMAGE,
            pad_token_id=PAD,
            scale_factor=3,
            **options,
        )
    )
    with torch.no_grad():
        for path, parameter in model.named_parameters():
            parameter.normal_(mean=float("norm" in path and path.endswith("weight")), std=0.15)
    return model.eval()


def pair(*args, **kwargs):
    """A stock model, a patched copy and its summary."""
    stock = build(*args, **kwargs)
    patched = copy.deepcopy(stock)
    return stock, patched, quick_patch(patched)


def prompt(batch=1, tokens=7, images=True):
    ids = torch.randint(2, VOCABULARY, (batch, tokens))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if images:
        ids[:, 1:5] = IMAGE
        inputs["pixel_values"] = torch.randn(batch, 1, 3, 12, 12)
    return inputs


@torch.no_grad()
def infer(model, inputs, **options):
    return model(**inputs, **options)[0]


def generate(model, inputs, new=3, **options):
    torch.manual_seed(1)
    return model.generate(**inputs, max_new_tokens=new, output_logits=True, return_dict_in_generate=True, **options)


def assert_same_generation(found, expected):
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits)


def gradients(model, inputs):
    model.zero_grad()
    model(**inputs, labels=inputs["input_ids"]).loss.backward()
    return {path: parameter.grad for path, parameter in model.named_parameters() if parameter.requires_grad}
