"""A model and settings small enough to generate in milliseconds."""

from dataclasses import replace
from pathlib import Path

import torch

from kinetrope.models import LLaDA2Config
from kinetrope.pipelines import BlockDenoiseConfig, BlockDenoiseLoop, LLaDA2

CHECKPOINT = Path(__file__).parents[2] / "golden" / "llada2"
CONFIG = LLaDA2Config(
    hidden_size=32,
    num_hidden_layers=3,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    intermediate_size=48,
    moe_intermediate_size=16,
    num_experts=8,
    num_experts_per_tok=2,
    n_group=4,
    topk_group=2,
    vocab_size=50,
    max_position_embeddings=64,
)
SETTINGS = BlockDenoiseConfig(block_length=4, steps=4, gen_length=10, mask_id=49, eos_id=None, collect_stats=True)
PROMPT = list(range(1, 11))


def model(dtype=torch.float32, device="cpu", gpu_experts=None, **changes):
    """The same weights, wherever the experts are."""
    torch.manual_seed(0)
    return LLaDA2(replace(CONFIG, **changes), device=device, dtype=dtype, gpu_experts=gpu_experts)


def generate(model, prompt=PROMPT, seed=None, **changes):
    return BlockDenoiseLoop(replace(SETTINGS, **changes), model, model.offload.take_stats).generate(prompt, seed=seed)


def ids(*shape):
    return torch.randint(CONFIG.vocab_size, shape, generator=torch.Generator().manual_seed(1))
