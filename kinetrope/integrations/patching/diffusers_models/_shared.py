"""What diffusers' transformers (DiTs) share: norms folded into an op, and attention through the chosen back end."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from diffusers.models.normalization import (
    AdaLayerNormContinuous,
    AdaLayerNormZero,
    AdaLayerNormZeroSingle,
    FP32LayerNorm,
    RMSNorm,
)
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations import diffusers_internals
from kinetrope.integrations._methods import is_hooked
from kinetrope.integrations._stock_code import CALLED_BY_NAME
from kinetrope.integrations.patching._layers import CosSin, in_heads, normalise, tables_obstacle
from kinetrope.integrations.patching._step import Decline, Recipe, Step
from kinetrope.integrations.patching.samples import SampleSizes

BLOCK, ATTENTION, FINAL = "AdaLN and gated residuals", "QK-norm with RoPE", "final AdaLN"

Sample = tuple[nn.Module, dict[str, Any]]  # a block and its arguments

# Pairs of QK-norms, each of which one op computes.
ONE_STREAM = (("norm_q", "norm_k"),)
TWO_STREAMS = (*ONE_STREAM, ("norm_added_q", "norm_added_k"))

_LAYER_NORMS, _RMS_NORMS = (nn.LayerNorm, FP32LayerNorm), (nn.RMSNorm, RMSNorm)


def norm_obstacle(*norms: Any) -> str | None:
    """Why an op cannot take these modules' place. An op reads a norm's weights, and never calls it."""
    for norm in norms:
        if type(norm) not in (*_LAYER_NORMS, *_RMS_NORMS) or norm.eps is None:
            return f"norm of another kind ({type(norm).__name__})"
        if len(norm.dim if type(norm) is RMSNorm else norm.normalized_shape) != 1:
            return "norm over several axes"
        if is_hooked(norm):
            return "hook on a norm"
    return None


def _norms_obstacle(names: Sequence[str], module: Any) -> str | None:
    found = [getattr(module, name) for name in names]
    return norm_obstacle(*[norm for norm in found if norm is not None and type(norm) is not nn.Identity])


def folded(norm: Any) -> dict[str, Any]:
    """The arguments with which `adaln` computes this module."""
    kind = "layer" if type(norm) in _LAYER_NORMS else "rms"
    return {"norm": kind, "weight": norm.weight, "bias": getattr(norm, "bias", None), "eps": norm.eps}


def _processor_obstacle(stock: Sequence[type], attn: Any) -> str | None:
    if type(attn.processor) not in stock:
        return f"processor is {type(attn.processor).__name__}"
    return "context parallelism" if diffusers_internals.is_context_parallel(attn.processor) else None


def attention_obstacle(
    attn: Any, tables: CosSin | None, unknown: Iterable[str] = (), norms: Iterable[tuple[str, str]] = ONE_STREAM
) -> str | None:
    """Why the ops cannot take this call of the stock processor. A mask is no obstacle: `attend` hands it on."""
    for name in unknown:
        return f"argument {name}"
    for q_name, k_name in norms:
        if reason := _qk_obstacle(getattr(attn, q_name), getattr(attn, k_name)):
            return reason
    return tables_obstacle(tables)


def _qk_obstacle(q_norm: Any, k_norm: Any) -> str | None:
    if reason := norm_obstacle(q_norm, k_norm):
        return reason
    for norm in (q_norm, k_norm):
        if type(norm) not in _RMS_NORMS or getattr(norm, "bias", None) is not None or norm.eps != q_norm.eps:
            return "QK-norms other than RMS with one eps"
    return None


def project_stream(
    attn: Any, x: Tensor, tables: CosSin | None, *, added: bool = False, fusable: bool = False, interleaved: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """One stream's q, k and v, `[B,S,H,D]`, normalised by head and rotated. The text's are `added`."""
    if fusable and attn.fused_projections:
        projected = (attn.to_added_qkv if added else attn.to_qkv)(x).chunk(3, -1)
    else:
        layers = (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj) if added else (attn.to_q, attn.to_k, attn.to_v)
        projected = [layer(x) for layer in layers]
    q, k, v = in_heads(projected, attn.inner_dim // attn.heads)
    q_norm, k_norm = (attn.norm_added_q, attn.norm_added_k) if added else (attn.norm_q, attn.norm_k)
    return (q, k, v) if q_norm is None else (*norm_and_rotate(q, k, q_norm, k_norm, tables, interleaved), v)


def halved(tables: CosSin | None, device: torch.device, rows: slice = slice(None)) -> CosSin | None:
    """Of tables `[S,D]` that hold each angle twice in a row."""
    return None if tables is None else [table[rows, ::2].to(device) for table in tables]


def norm_and_rotate(
    q: Tensor, k: Tensor, q_norm: Any, k_norm: Any, tables: CosSin | None, interleaved: bool = True, over: str = "head"
) -> tuple[Tensor, Tensor]:
    """q and k are `[B,S,H,D]`. Without tables, they are only normalised."""
    if tables is None:
        return rms(q, q_norm, over), rms(k, k_norm, over)
    weights = {"q_weight": q_norm.weight, "k_weight": k_norm.weight}
    return ops.rope(q, k, tables[0], tables[1], interleaved=interleaved, norm=over, eps=q_norm.eps, **weights)


def rms(x: Tensor, norm: Any, over: str) -> Tensor:
    return normalise(x if over == "head" else x.flatten(2), "rms", norm.weight, None, norm.eps).view(x.shape)


def attend(attn: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """`[B,S,H·D]`, from whichever attention back end the user chose, or has put in the model's own module."""
    dispatch = getattr(sys.modules[type(attn.processor).__module__], CALLED_BY_NAME, None)
    if dispatch is None:  # as in SD3
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
    else:
        backend = diffusers_internals.attention_backend(attn.processor)
        out = dispatch(q, k, v, attn_mask=mask, backend=backend, parallel_config=None)
    return out.flatten(2).to(q.dtype)


def attend_jointly(
    attn: Any,
    image: Tensor,
    text: Tensor,
    mask: Tensor | None,
    tables: Sequence[CosSin | None] = (None, None),
    *,
    text_first: bool = False,
    fusable: bool = False,
) -> tuple[Tensor, Tensor]:
    """One attention over both streams, projections included. The tables and the results have the image's first."""
    image_qkv = project_stream(attn, image, tables[0], fusable=fusable)
    text_qkv = project_stream(attn, text, tables[1], added=True, fusable=fusable)
    order = -1 if text_first else 1
    q, k, v = (torch.cat(both[::order], 1) for both in zip(image_qkv, text_qkv, strict=True))
    outs = attend(attn, q, k, v, mask).split([image.shape[1], text.shape[1]][::order], 1)
    image, text = (out.contiguous() for out in outs[::order])  # quantised linear layers need dense inputs
    return project_out(attn, image), text if attn.to_add_out is None else attn.to_add_out(text)


def flux_attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: CosSin | None = None,
    **kwargs: Any,
) -> Tensor | tuple[Tensor, Tensor] | Decline:
    """The step for Flux and its heirs. The text comes first, in the tables too, and one stream is not projected out."""
    x, text, tables = hidden_states, encoder_hidden_states, image_rotary_emb
    if (text is None) != (attn.added_kv_proj_dim is None):
        return Decline("another number of streams")
    if reason := attention_obstacle(attn, tables, kwargs, ONE_STREAM if text is None else TWO_STREAMS):
        return Decline(reason)
    if text is None:
        return attend(attn, *project_stream(attn, x, halved(tables, x.device), fusable=True), attention_mask)
    by_stream = [halved(tables, x.device, rows) for rows in (slice(text.shape[1], None), slice(text.shape[1]))]
    return attend_jointly(attn, x, text, attention_mask, by_stream, text_first=True, fusable=True)


def project_out(attn: Any, x: Tensor) -> Tensor:
    return attn.to_out[1](attn.to_out[0](x))


def modulate(x: Tensor, vectors: Sequence[Tensor], norm: nn.Module, index: Tensor | None = None) -> tuple[Tensor, ...]:
    """What precedes attention in a block: x under the first two vectors, and then the others, for `finish_stream`."""
    shift, scale, *others = vectors
    return ops.adaln(x, scale, shift, index=index, **folded(norm)), *others


def finish_stream(
    x: Tensor, attended: Tensor, vectors: Sequence[Any], norm: nn.Module, mlp: nn.Module, index: Tensor | None = None
) -> Tensor:
    """What follows attention in a block: its gated residual, then the modulated MLP with its own."""
    gate, shift, scale, mlp_gate = vectors
    x, y = ops.residual_adaln(x, attended, gate, scale, shift, index=index, **folded(norm))
    return ops.gated_residual(x, mlp(y), mlp_gate, index=index)


def finish_streams(
    block: Any, image: Tensor, text: Tensor, modulated: Sequence[Sequence[Tensor]], /, **arguments: Any
) -> tuple[Tensor, ...]:
    """The rest of a block like Flux's, from what `modulate` gave each stream. Attention's other results come last."""
    (image_in, *image_vectors), (text_in, *text_vectors) = modulated
    image_out, text_out, *others = block.attn(hidden_states=image_in, encoder_hidden_states=text_in, **arguments)
    image = finish_stream(image, image_out, image_vectors, block.norm2, block.ff)
    return image, finish_stream(text, text_out, text_vectors, block.norm2_context, block.ff_context), *others


def saturate(x: Tensor) -> Tensor:
    """Flux and Qwen-Image overflow float16, and clip to its range."""
    largest = torch.finfo(torch.float16).max
    return x.clamp(-largest, largest) if x.dtype == torch.float16 else x


def on_native_attention(model: nn.Module, run: Callable[[], Tensor]) -> tuple[nn.Module, Callable[[], Tensor]]:
    """A miniature. The process's default back end, or a function that a tool has swapped in, may not run on a CPU."""
    processors = [module.processor for module in model.modules() if hasattr(module, "processor")]
    for processor in processors:
        diffusers_internals.set_attention_backend(processor, AttentionBackendName.NATIVE)

    def run_natively() -> Tensor:
        with ExitStack() as undo:
            for names in (vars(sys.modules[type(processor).__module__]) for processor in processors):
                if names.get(CALLED_BY_NAME, dispatch_attention_fn) is not dispatch_attention_fn:
                    undo.callback(names.__setitem__, CALLED_BY_NAME, names[CALLED_BY_NAME])
                    names[CALLED_BY_NAME] = dispatch_attention_fn
            return run()

    return model, run_natively


def block_recipe(cls: type, sample: Callable[[Any, SampleSizes], Sample], *steps: Step) -> Recipe:
    """For a block whose sample is its miniature too."""

    def miniature() -> tuple[nn.Module, Callable[[], Tensor]]:
        block, arguments = sample(cls, SampleSizes())

        def run() -> Tensor:
            outputs = block(**arguments)
            outputs = [outputs] if isinstance(outputs, Tensor) else outputs
            return torch.cat([x.flatten() for x in outputs if x is not None])

        return on_native_attention(block, run)

    return Recipe(steps, miniature).for_a_block(partial(sample, cls))


def _final_adaln(layer: Any, x: Tensor, conditioning_embedding: Tensor) -> Tensor:
    scale, shift = layer.linear(layer.silu(conditioning_embedding).to(x.dtype)).chunk(2, 1)
    return ops.adaln(x, scale, shift, **folded(layer.norm))


def adaln_zero(layer: Any, x: Tensor, emb: Tensor | None, vectors: int) -> tuple[Tensor, ...]:
    return modulate(x, layer.linear(layer.silu(emb)).chunk(vectors, 1), layer.norm)


def _double_adaln(
    layer: Any,
    x: Tensor,
    timestep: Tensor | None = None,
    class_labels: Tensor | None = None,
    hidden_dtype: torch.dtype | None = None,
    emb: Tensor | None = None,
) -> tuple[Tensor, ...] | Decline:
    if layer.emb is not None:
        return Decline("its own timestep embedding")
    return adaln_zero(layer, x, emb, 6)


def _single_adaln(layer: Any, x: Tensor, emb: Tensor | None = None) -> tuple[Tensor, ...]:
    return adaln_zero(layer, x, emb, 3)


def adaln_step(cls: type[nn.Module], run: Callable[..., Any], *reads: str) -> Step:
    return replace(block_step(cls, run, "norm", "silu linear", *reads), name="AdaLN", required=False)


def attention_step(cls: type[nn.Module], run: Callable[..., Any], *processors: type, optional: str = "") -> Step:
    """For a module with q, k and v layers, which may have the usual others and those that `optional` lists."""
    others = "to_out norm_q norm_k to_qkv to_added_qkv add_q_proj add_k_proj add_v_proj norm_added_q norm_added_k"
    return Step(
        ATTENTION,
        cls,
        run,
        reads=("processor", "heads", "inner_dim", "norm_q", "norm_k"),
        children=("to_q", "to_k", "to_v"),
        optional_children=(*others.split(), "to_add_out", *optional.split()),
        obstacle=partial(_processor_obstacle, processors),
        processors=processors,
    )


def block_step(cls: type[nn.Module], run: Callable[..., Any], norm_names: str, others: str, *reads: str) -> Step:
    """The names of its norms, which are folded, and of its other children."""
    children = (*norm_names.split(), *others.split())
    return Step(BLOCK, cls, run, reads=reads, children=children, obstacle=partial(_norms_obstacle, norm_names.split()))


def final_step(cls: type[nn.Module], run: Callable[..., Any], others: str) -> Step:
    return replace(block_step(cls, run, "norm", others), name=FINAL)


ADALN_ZERO = adaln_step(AdaLayerNormZero, _double_adaln, "emb"), adaln_step(AdaLayerNormZeroSingle, _single_adaln)
FINAL_ADALN = final_step(AdaLayerNormContinuous, _final_adaln, "silu linear")
