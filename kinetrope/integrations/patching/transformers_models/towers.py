"""transformers' vision towers: those of DINOv3 and SmolVLM, and those of Qwen and Muse, which pack their images."""

import math
import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, activations

from kinetrope import _torch, ops
from kinetrope.integrations._layers import in_heads, leave_unturned
from kinetrope.integrations.patching._step import Decline, Miniature, Recipe, Step, library_of, patch_on
from kinetrope.integrations.patching.transformers_models import _shared as shared
from kinetrope.integrations.patching.transformers_models.llama import DECODE_CACHE


def _dinov3_attention(
    layer: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    position_embeddings: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None] | Decline:
    tables, mask = position_embeddings, shared.masking(layer, attention_mask, len(hidden_states))
    if (reason := shared.attention_obstacle(layer, layer.dropout, False, kwargs, tables)) or mask is None:
        return Decline(reason or "attention mask")
    q, k, v = shared.project_heads(layer, hidden_states)
    cos, sin = leave_unturned(shared.halves(tables, layer.head_dim), before=q.shape[1] - tables[0].shape[-2])
    q, k = ops.rope(q, k, cos, sin)
    return layer.o_proj(ops.attention(q, k, v, scale=layer.scaling, **mask).flatten(-2)), None


def _dinov3_miniature(cls: Any) -> Miniature:
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = cls(cls.config_class(**sizes, patch_size=2, num_register_tokens=1, attn_implementation="sdpa"))
    return shared.miniature(model, pixel_values=torch.randn(1, 3, 4, 6))


def dinov3_recipe(cls: type) -> Recipe:
    """RoPE on the patches, but not on the class and register tokens before them."""
    dinov3, name, children = library_of(cls), "vision attention with RoPE", "q_proj k_proj v_proj o_proj"
    step = shared.attention_step(name, dinov3.DINOv3ViTAttention, _dinov3_attention, children, "scaling", "dropout")
    return Recipe((shared.LAYER_NORM, step), partial(_dinov3_miniature, dinov3.DINOv3ViTModel))


def _packed_attention(
    layer: Any,
    hidden_states: Tensor,
    cu_seqlens: Tensor,
    position_embeddings: Any = None,
    max_seqlen: int | None = None,
    **kwargs: Any,
) -> Tensor | Decline:
    """Within each of the packed images or windows."""
    if reason := shared.attention_obstacle(layer, layer.attention_dropout, False, kwargs, position_embeddings):
        return Decline(reason)

    # Before the projections, so that a GPU has those to do while the host prepares the next launches.
    longest = _longest_span(cu_seqlens, len(hidden_states)) if max_seqlen is None else int(max_seqlen)
    if hasattr(layer, "qkv"):
        q, k, v = in_heads(layer.qkv(hidden_states).chunk(3, -1), layer.head_dim)
    else:
        q, k, v = shared.project_heads(layer, hidden_states)
    q, k = ops.rope(q, k, *shared.halves(position_embeddings, layer.head_dim))
    # With SDPA, transformers lets the grids, and so the boundaries, stay on the CPU.
    out = ops.varlen_attention(q, k, v, cu_seqlens.to(q.device), longest, scale=layer.scaling)
    return layer.proj(out.flatten(-2))


def _longest_span(cu_seqlens: Tensor, tokens: int) -> int:
    """transformers works this out only for flash attention. Its SDPA path reads the lengths in every layer too."""
    if tokens <= 2:
        return tokens
    longest = int(cu_seqlens.diff().max().clamp(2, tokens).item())
    if torch.compiler.is_compiling():
        # A graph holds the length as an unknown, so the op's and SDPA's comparisons with it are answered here.
        if torch.is_grad_enabled():
            tokens = operator.index(tokens)  # the op's backward compares with a plain int, never a symbol
        _torch.assume(longest >= 2)
        _torch.assume(longest <= tokens)
        _torch.assume(longest < 2**31)
    return longest


def _packed_step(cls: type[nn.Module], children: str) -> Step:
    reads = "scaling", "attention_dropout"
    return shared.attention_step("packed attention with RoPE", cls, _packed_attention, children, *reads)


def _packed_miniature(cls: Any, **options: Any) -> Miniature:
    """A tiny tower, and a function that runs it on fixed patches. `options` must give it patches of two frames."""
    sizes = {"hidden_size": 32, "intermediate_size": 16, "patch_size": 1}
    tower = cls(cls.config_class(**sizes, **options, attn_implementation="sdpa"))
    grids = torch.tensor([(2, 2, 6), (1, 6, 4)])  # a clip and an image, with windows that the edges cut short
    patches = torch.randn(int(grids.prod(-1).sum()), 6)

    def run() -> Tensor:
        return torch.cat([value.flatten() for value in tower(patches, grids).values() if isinstance(value, Tensor)])

    return tower, run


def qwen_recipe(cls: type) -> Recipe:
    """Qwen2-VL to Qwen3.5. Their patches come in cell order, so merging needs no shuffle."""
    library, prefix, norm = library_of(cls), cls.__name__.partition("Vision")[0], shared.LAYER_NORM
    options: dict[str, Any] = {"depth": 2, "num_heads": 2, "temporal_patch_size": 2, "spatial_merge_size": 2}
    if prefix in ("Qwen2", "Qwen2VL"):
        tower, attention = library.Qwen2VisionTransformerPretrainedModel, library.VisionAttention
        options |= {"embed_dim": 32}
    elif prefix.startswith("Qwen2_5"):
        tower, attention = library.Qwen2_5_VisionTransformerPretrainedModel, library.Qwen2_5_VLVisionAttention
        options |= {"out_hidden_size": 8, "window_size": 4, "fullatt_block_indexes": [1]}
        norm = shared.rms_norm(library.Qwen2_5_VLRMSNorm)
    else:
        tower, attention = (getattr(library, f"{prefix}Vision{part}") for part in ("Model", "Attention"))
        options |= {"out_hidden_size": 8, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    return Recipe((norm, _packed_step(attention, "qkv proj")), partial(_packed_miniature, tower, **options))


def _muse_shuffle(tower: Any, hidden_states: Tensor, grid_thw: Tensor, **kwargs: Any) -> Tensor | Decline:
    # The caller's own index overrides the grids, and need not be a permutation.
    if kwargs.get("pixel_shuffle_index") is not None:
        return Decline("argument pixel_shuffle_index")
    grids = [(height, width) for frames, height, width in grid_thw.tolist() for _ in range(frames)]
    return ops.pixel_shuffle_downsample(hidden_states, grids, tower.merge_size, order="channel")


def muse_recipe(cls: type) -> Recipe:
    """Muse Spark and Muse Glimmer: windowed and full layers, then a pixel shuffle."""
    layer = getattr(library_of(cls), cls.__name__.replace("Model", "Attention"))
    shuffle = Step("pixel shuffle", cls, _muse_shuffle, "pixel_shuffle", reads=("merge_size",))
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "pos_emb_height": 4, "pos_emb_width": 4}
    options = {"layer_types": ["window_attention", "full_attention"], "patch_temporal": 2, "merge_size": 2}
    steps = shared.LAYER_NORM, _packed_step(layer, "q_proj k_proj v_proj proj"), shuffle
    return Recipe(steps, partial(_packed_miniature, cls, **sizes, **options))


def _smolvlm_attention(
    layer: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, Tensor | None] | Decline:
    mask = shared.masking(layer, attention_mask, len(hidden_states))
    if (reason := shared.attention_obstacle(layer, layer.dropout, False, kwargs)) or mask is None:
        return Decline(reason or "attention mask")
    q, k, v = shared.project_heads(layer, hidden_states)
    return layer.out_proj(ops.attention(q, k, v, scale=layer.scale, **mask).flatten(-2)), None


def _dense_embeddings(embeddings: Any, pixel_values: Tensor, patch_attention_mask: Tensor) -> Tensor:
    # They come transposed, and every residual sum would keep that layout, for every norm to copy.
    return patch_on(embeddings).original(pixel_values, patch_attention_mask).contiguous()


def _gelu(module: Any, input: Tensor) -> Tensor:
    return ops.activation(input.reshape(-1, input.shape[-1]), "gelu_tanh").view(input.shape)


def _smolvlm_shuffle(connector: Any, x: Tensor, scale_factor: int = 2) -> Tensor:
    images, tokens, _ = x.shape
    side = int(math.sqrt(tokens))
    if side * side != tokens:
        raise ValueError(f"x must hold a square grid of patches for each image, got {tokens} patches")
    merged = ops.pixel_shuffle_downsample(x.flatten(0, 1), [(side, side)] * images, scale_factor, order="cell")
    return merged.unflatten(0, (images, tokens // scale_factor**2))


def _smolvlm_miniature(cls: Any) -> Miniature:
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    config = cls.config_class(
        vision_config={**sizes, "image_size": 8, "patch_size": 2},
        text_config={**sizes, **tokens, "model_type": "llama", "vocab_size": 16, "num_key_value_heads": 2},
        image_token_id=1,
        pad_token_id=0,
        scale_factor=2,
        attn_implementation="sdpa",
    )
    ids = torch.tensor([[2, 1, 1, 1, 1, 3]])
    return shared.miniature(cls(config), input_ids=ids, pixel_values=torch.randn(1, 1, 3, 8, 8))


def smolvlm_recipe(cls: type) -> Recipe:
    """SmolVLM and Idefics3, one design under two names. Its Llama has a recipe of its own."""
    prefix = "SmolVLM" if cls.__name__.startswith("SmolVLM") else "Idefics3"
    attention, embeddings, connector = (
        getattr(library_of(cls), prefix + part) for part in ("VisionAttention", "VisionEmbeddings", "Connector")
    )
    projections = "q_proj k_proj v_proj out_proj"
    steps = (
        shared.LAYER_NORM,
        shared.attention_step("vision attention", attention, _smolvlm_attention, projections, "scale", "dropout"),
        Step("dense embeddings", embeddings, _dense_embeddings, always=True),
        Step("GELU", activations.GELUTanh, _gelu, required=False),
        Step("pixel shuffle", connector, _smolvlm_shuffle, "pixel_shuffle"),
        *[DECODE_CACHE] * issubclass(cls, GenerationMixin),
    )
    return Recipe(steps, partial(_smolvlm_miniature, cls))
