"""What diffusers' transformers (DiTs) share: norms folded into an op, and attention through the chosen back end."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from diffusers.models.normalization import AdaLayerNormContinuous, FP32LayerNorm, RMSNorm
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations import _diffusers
from kinetrope.integrations._methods import is_hooked
from kinetrope.integrations.patching._layers import normalise
from kinetrope.integrations.patching._step import Call, Step

BLOCK, ATTENTION, FINAL = "AdaLN and gated residuals", "QK-norm with RoPE", "final AdaLN"

Tables = Sequence[Tensor]  # cos and sin

_LAYER_NORMS, _RMS_NORMS = (nn.LayerNorm, FP32LayerNorm), (nn.RMSNorm, RMSNorm)


@dataclass(frozen=True)
class AttentionStep(Step):
    """Stands in for a module and its stock `processor`. The processor stays in place, with its settings."""

    processor: type | None = None

    def mismatch(self, module: nn.Module) -> str | None:
        # Another processor may bring layers of its own, and its calls go to the original code.
        stock = type(getattr(module, "processor", None)) is self.processor
        return Step.mismatch(self if stock else replace(self, children=None), module)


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


def folded(norm: Any) -> dict[str, Any]:
    """The arguments with which `adaln` computes this module."""
    kind = "layer" if type(norm) in _LAYER_NORMS else "rms"
    return {"norm": kind, "weight": norm.weight, "bias": getattr(norm, "bias", None), "eps": norm.eps}


def attention_obstacle(call: Call, tables: Tables | None, unknown: Iterable[str] = ()) -> str | None:
    """Why this call is more than the stock processor on one device. A mask is no obstacle: `attend` hands it on."""
    step: Any = call.step
    processor = call.module.processor
    if type(processor) is not step.processor:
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


def project_qkv(attn: Any, x: Tensor) -> Sequence[Tensor]:
    return attn.to_qkv(x).chunk(3, -1) if attn.fused_projections else (attn.to_q(x), attn.to_k(x), attn.to_v(x))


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
    """`[B,S,H·D]`, from whichever attention back end the user chose."""
    out = dispatch_attention_fn(q, k, v, attn_mask=mask, backend=_diffusers.attention_backend(attn.processor))
    return out.flatten(2).to(q.dtype)


def attend_jointly(
    attn: Any, text: Sequence[Tensor], image: Sequence[Tensor], mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """One attention over both streams' q, k and v, text first. Returns the image's projected output, and the text's."""
    q, k, v = (torch.cat(both, 1) for both in zip(text, image, strict=True))
    out, words = attend(attn, q, k, v, mask), text[0].shape[1]
    # Quantised linear layers need dense inputs.
    return project_out(attn, out[:, words:].contiguous()), attn.to_add_out(out[:, :words].contiguous())


def project_out(attn: Any, x: Tensor) -> Tensor:
    return attn.to_out[1](attn.to_out[0](x))


def finish_stream(
    x: Tensor, attended: Tensor, vectors: Sequence[Tensor], norm: nn.Module, mlp: nn.Module, index: Tensor | None = None
) -> Tensor:
    """What follows attention in a block: its gated residual, then the modulated MLP with its own."""
    gate, shift, scale, mlp_gate = vectors
    x, y = ops.residual_adaln(x, attended, gate, scale, shift, index=index, **folded(norm))
    return ops.gated_residual(x, mlp(y), mlp_gate, index=index)


def saturate(x: Tensor) -> Tensor:
    """Flux and Qwen-Image overflow float16, and clip to its range."""
    largest = torch.finfo(torch.float16).max
    return x.clamp(-largest, largest) if x.dtype == torch.float16 else x


def on_native_attention(model: Any) -> nn.Module:
    """For a miniature, since the process's default back end may not run on a CPU."""
    for processor in model.attn_processors.values():
        _diffusers.set_attention_backend(processor, AttentionBackendName.NATIVE)
    return model


def _final_adaln(call: Call, x: Tensor, conditioning_embedding: Tensor) -> Tensor:
    layer = call.module
    if reason := norm_obstacle(layer.norm):
        return call.fall_back(reason, x, conditioning_embedding)
    scale, shift = layer.linear(layer.silu(conditioning_embedding).to(x.dtype)).chunk(2, 1)
    return ops.adaln(x, scale, shift, **folded(layer.norm))


FINAL_ADALN = Step(FINAL, (AdaLayerNormContinuous,), _final_adaln, children=("silu", "linear", "norm"))
