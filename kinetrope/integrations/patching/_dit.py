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
from kinetrope.integrations import _diffusers
from kinetrope.integrations._methods import is_hooked
from kinetrope.integrations._stock_code import CALLED_BY_NAME
from kinetrope.integrations.patching._layers import in_heads, normalise
from kinetrope.integrations.patching._sizes import Sizes
from kinetrope.integrations.patching._step import Call, Decline, Family, Step

BLOCK, ATTENTION, FINAL = "AdaLN and gated residuals", "QK-norm with RoPE", "final AdaLN"

Tables = Sequence[Tensor]  # cos and sin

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


def norms(*names: str) -> Callable[[Any], str | None]:
    """The obstacle of a step that folds these norms of its module, where it has them."""
    return partial(_named_norms, names)


def _named_norms(names: Sequence[str], module: Any) -> str | None:
    found = [getattr(module, name) for name in names]
    return norm_obstacle(*[norm for norm in found if norm is not None and type(norm) is not nn.Identity])


def folded(norm: Any) -> dict[str, Any]:
    """The arguments with which `adaln` computes this module."""
    kind = "layer" if type(norm) in _LAYER_NORMS else "rms"
    return {"norm": kind, "weight": norm.weight, "bias": getattr(norm, "bias", None), "eps": norm.eps}


def attention_obstacle(call: Call, tables: Tables | None, unknown: Iterable[str] = ()) -> str | None:
    """Why this call is more than the stock processor on one device. A mask is no obstacle: `attend` hands it on."""
    processor = call.module.processor
    if type(processor) not in call.step.processors:
        return f"processor is {type(processor).__name__}"
    if _diffusers.is_context_parallel(processor):
        return "context parallelism"
    for name in unknown:
        return f"argument {name}"
    if tables is not None and any(table.requires_grad for table in tables):
        return "learned RoPE tables"
    return None


def qk_obstacle(q_norm: Any, k_norm: Any) -> str | None:
    if reason := norm_obstacle(q_norm, k_norm):
        return reason
    for norm in (q_norm, k_norm):
        if type(norm) not in _RMS_NORMS or getattr(norm, "bias", None) is not None or norm.eps != q_norm.eps:
            return "QK-norms other than RMS with one eps"
    return None


def project_stream(
    attn: Any, x: Tensor, tables: Tables | None, *, added: bool = False, fusable: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """One stream's q, k and v, `[B,S,H,D]`, normalised by head and with interleaved RoPE. The text's are `added`."""
    if fusable and attn.fused_projections:
        projected = (attn.to_added_qkv if added else attn.to_qkv)(x).chunk(3, -1)
    else:
        layers = (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj) if added else (attn.to_q, attn.to_k, attn.to_v)
        projected = [layer(x) for layer in layers]
    q, k, v = in_heads(projected, attn.inner_dim // attn.heads)
    q_norm, k_norm = (attn.norm_added_q, attn.norm_added_k) if added else (attn.norm_q, attn.norm_k)
    return (q, k, v) if q_norm is None else (*norm_and_rotate(q, k, q_norm, k_norm, tables, interleaved=True), v)


def streams_obstacle(attn: Any, has_text: bool) -> str | None:
    return qk_obstacle(attn.norm_q, attn.norm_k) or (
        qk_obstacle(attn.norm_added_q, attn.norm_added_k) if has_text else None
    )


def halved(tables: Tables | None, device: torch.device, rows: slice = slice(None)) -> Tables | None:
    """Of tables `[S,D]` that hold each angle twice in a row."""
    return None if tables is None else [table[rows, ::2].to(device) for table in tables]


def norm_and_rotate(
    q: Tensor, k: Tensor, q_norm: Any, k_norm: Any, tables: Tables | None, *, interleaved: bool, over: str = "head"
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
        backend = _diffusers.attention_backend(attn.processor)
        out = dispatch(q, k, v, attn_mask=mask, backend=backend, parallel_config=None)
    return out.flatten(2).to(q.dtype)


def attend_jointly(
    attn: Any, text: Sequence[Tensor], image: Sequence[Tensor], mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """One attention over both streams' q, k and v, text first. Returns the image's projected output, and the text's."""
    q, k, v = (torch.cat(both, 1) for both in zip(text, image, strict=True))
    out, words = attend(attn, q, k, v, mask), text[0].shape[1]
    # Quantised linear layers need dense inputs.
    return project_out(attn, out[:, words:].contiguous()), attn.to_add_out(out[:, :words].contiguous())


def attend_with_text_last(
    attn: Any, image: Sequence[Tensor], text: Sequence[Tensor], mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    q, k, v = (torch.cat(both, 1) for both in zip(image, text, strict=True))
    out, tokens = attend(attn, q, k, v, mask), image[0].shape[1]
    words = out[:, tokens:].contiguous()
    return project_out(attn, out[:, :tokens].contiguous()), words if attn.to_add_out is None else attn.to_add_out(words)


def project_out(attn: Any, x: Tensor) -> Tensor:
    return attn.to_out[1](attn.to_out[0](x))


def finish_stream(
    x: Tensor, attended: Tensor, vectors: Sequence[Any], norm: nn.Module, mlp: nn.Module, index: Tensor | None = None
) -> Tensor:
    """What follows attention in a block: its gated residual, then the modulated MLP with its own."""
    gate, shift, scale, mlp_gate = vectors
    x, y = ops.residual_adaln(x, attended, gate, scale, shift, index=index, **folded(norm))
    return ops.gated_residual(x, mlp(y), mlp_gate, index=index)


def saturate(x: Tensor) -> Tensor:
    """Flux and Qwen-Image overflow float16, and clip to its range."""
    largest = torch.finfo(torch.float16).max
    return x.clamp(-largest, largest) if x.dtype == torch.float16 else x


def on_native_attention(model: nn.Module, run: Callable[[], Tensor]) -> tuple[nn.Module, Callable[[], Tensor]]:
    """A miniature. The process's default back end, or a function that a tool has swapped in, may not run on a CPU."""
    processors = [module.processor for module in model.modules() if hasattr(module, "processor")]
    for processor in processors:
        _diffusers.set_attention_backend(processor, AttentionBackendName.NATIVE)

    def run_natively() -> Tensor:
        with ExitStack() as undo:
            for names in (vars(sys.modules[type(processor).__module__]) for processor in processors):
                if names.get(CALLED_BY_NAME, dispatch_attention_fn) is not dispatch_attention_fn:
                    undo.callback(names.__setitem__, CALLED_BY_NAME, names[CALLED_BY_NAME])
                    names[CALLED_BY_NAME] = dispatch_attention_fn
            return run()

    return model, run_natively


def block_family(steps: Iterable[Step], sample: Callable[[Sizes], tuple[nn.Module, dict[str, Any]]]) -> Family:
    def miniature() -> tuple[nn.Module, Callable[[], Tensor]]:
        block, arguments = sample(Sizes())

        def run() -> Tensor:
            outputs = block(**arguments)
            return torch.cat(
                [x.flatten() for x in ([outputs] if isinstance(outputs, Tensor) else outputs) if x is not None]
            )

        return on_native_attention(block, run)

    return Family(tuple(steps), miniature).for_a_block(sample)


def _final_adaln(call: Call, x: Tensor, conditioning_embedding: Tensor) -> Tensor:
    layer = call.module
    scale, shift = layer.linear(layer.silu(conditioning_embedding).to(x.dtype)).chunk(2, 1)
    return ops.adaln(x, scale, shift, **folded(layer.norm))


def modulate(layer: Any, x: Tensor, emb: Tensor | None, vectors: int) -> tuple[Tensor, ...]:
    """The first two vectors modulate x. The block gets the others."""
    shift, scale, *others = layer.linear(layer.silu(emb)).chunk(vectors, 1)
    return ops.adaln(x, scale, shift, **folded(layer.norm)), *others


def _double_adaln(
    call: Call,
    x: Tensor,
    timestep: Tensor | None = None,
    class_labels: Tensor | None = None,
    hidden_dtype: torch.dtype | None = None,
    emb: Tensor | None = None,
) -> tuple[Tensor, ...] | Decline:
    if call.module.emb is not None:
        return Decline("its own timestep embedding")
    return modulate(call.module, x, emb, 6)


def _single_adaln(call: Call, x: Tensor, emb: Tensor | None = None) -> tuple[Tensor, ...]:
    return modulate(call.module, x, emb, 3)


def adaln_step(cls: type[nn.Module], run: Callable[..., Any], *reads: str) -> Step:
    children = ("silu", "linear", "norm")
    return Step("AdaLN", cls, run, reads=reads, children=children, required=False, obstacle=norms("norm"))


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
        processors=processors,
    )


def block_step(cls: type[nn.Module], run: Callable[..., Any], norm_names: str, others: str, *reads: str) -> Step:
    """The names of its norms, which are folded, and of its other children."""
    children = (*norm_names.split(), *others.split())
    return Step(BLOCK, cls, run, reads=reads, children=children, obstacle=norms(*norm_names.split()))


def final_step(cls: type[nn.Module], run: Callable[..., Any], others: str) -> Step:
    return replace(block_step(cls, run, "norm", others), name=FINAL)


ADALN_ZERO = adaln_step(AdaLayerNormZero, _double_adaln, "emb"), adaln_step(AdaLayerNormZeroSingle, _single_adaln)
FINAL_ADALN = final_step(AdaLayerNormContinuous, _final_adaln, "silu linear")
