"""What the blocks of diffusers' transformers share: norms that ops take over, modulation, gated residuals and MLPs."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models import activations, normalization
from diffusers.models.attention import FeedForward
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from torch import Tensor, nn

from kinetrope import ops
from kinetrope._checks import WIDEST_ROW
from kinetrope._tensors import product_dtype
from kinetrope.integrations import diffusers_internals
from kinetrope.integrations._layers import normalise
from kinetrope.integrations._methods import CALLED_BY_NAME, is_hooked
from kinetrope.integrations.patching._step import Decline, Miniature, Recipe, Step, runs_its_step, takes, taking

Sample = tuple[nn.Module, dict[str, Any]]  # a block and its arguments

STREAMS = "hidden_states encoder_hidden_states"  # how most blocks' parameters begin

_LAYER_NORMS, _RMS_NORMS = (nn.LayerNorm, normalization.FP32LayerNorm), (nn.RMSNorm, normalization.RMSNorm)
_OWN_RMS_NORMS = {"Cosmos3NemotronRMSNorm": 0, "Krea2RMSNorm": 1}  # and what each adds to its weight


def norms_obstacle(paths: Sequence[str], module: Any) -> str | None:
    """Why an op cannot take these children's place. An op reads a norm's weights, and never calls it, nor a module
    that holds it."""
    for path in paths:
        *holders, norm = (reduce(getattr, path.split(".")[: depth + 1], module) for depth in range(path.count(".") + 1))
        if norm is None or type(norm) is nn.Identity:
            continue
        kind, is_own = type(norm), type(norm).__name__ in _OWN_RMS_NORMS and norm.__module__.startswith("diffusers.")
        if not (is_own or kind in (*_LAYER_NORMS, *_RMS_NORMS)) or norm.eps is None:
            return f"norm of another kind ({kind.__name__})"
        if not is_own and len(norm.dim if kind is normalization.RMSNorm else norm.normalized_shape) != 1:
            return "norm over several axes"
        if is_hooked(norm) or any(is_hooked(holder, within=False) for holder in holders):
            return "hook on a norm"
    return None


def folded(norm: Any) -> dict[str, Any]:
    """The arguments with which `adaln` computes this module."""
    kind = "layer" if type(norm) in _LAYER_NORMS else "rms"
    weight = norm.weight + 1 if _OWN_RMS_NORMS.get(type(norm).__name__) else norm.weight
    return {"norm": kind, "weight": weight, "bias": getattr(norm, "bias", None), "eps": norm.eps}


def normed(x: Tensor, norm: Any, over: str = "head") -> Tensor:
    if norm is None or type(norm) is nn.Identity:
        return x
    return normalise(x if over == "head" else x.flatten(2), **folded(norm)).view(x.shape)


def norm_and_rotate(q: Tensor, k: Any, norms: Any, tables: Any, interleaved: bool = True, over: str = "head") -> Any:
    """q and any k are `[B,S,H,D]`, and each has its norm. Without tables, they are only normalised."""
    found = [folded(norm) for norm in norms if norm is not None and type(norm) is not nn.Identity]
    plain = [x["weight"] for x in found if x["norm"] == "rms" and x["bias"] is None and x["eps"] == found[0]["eps"]]
    if tables is not None and len(plain) == len(norms):  # which is all that `rope` can fuse
        weights = dict(zip(("q_weight", "k_weight"), plain, strict=False), eps=found[0]["eps"])
        return ops.rope(q, k, tables[0], tables[1], interleaved=interleaved, norm=over, **weights)
    q, k = normed(q, norms[0], over), None if k is None else normed(k, norms[1], over)
    return (q, k) if tables is None else ops.rope(q, k, tables[0], tables[1], interleaved=interleaved)


def modulate(x: Tensor, vectors: Sequence[Any], norm: nn.Module, *into: nn.Module, index: Any = None) -> Any:
    """x under a shift and a scale, in 8 bits if the modules that it goes `into` take those; then the other vectors."""
    shift, scale, *others = vectors
    return ops.adaln(x, scale, shift, index=index, quantize=takes(*into), **folded(norm)), *others


def join(x: Tensor, y: Tensor, vectors: Sequence[Any], norm: nn.Module, *into: nn.Module, index: Any = None) -> Any:
    """x with a branch's y under a gate, and that sum as `modulate` gives it under the next two vectors."""
    gate, shift, scale = vectors
    return ops.residual_adaln(x, y, gate, scale, shift, index=index, quantize=takes(*into), **folded(norm))


def finish(x: Tensor, y: Tensor, vectors: Sequence[Any], norm: nn.Module, mlp: nn.Module, index: Any = None) -> Tensor:
    """What follows attention in a block: its gated residual, then the modulated MLP with its own."""
    x, y = join(x, y, vectors[:3], norm, mlp, index=index)
    return ops.gated_residual(x, mlp(y), vectors[3], index=index)


def finish_streams(block: Any, image: Tensor, text: Tensor, modulated: Any, index: Any = None, /, **given: Any) -> Any:
    """The rest of a block like Flux's, from what `modulate` gave each stream. Attention's other results come last."""
    (image_in, *image_vectors), (text_in, *text_vectors) = modulated
    image_out, text_out, *others = block.attn(hidden_states=image_in, encoder_hidden_states=text_in, **given)
    image = finish(image, image_out, image_vectors, block.norm2, block.ff, index)
    return image, finish(text, text_out, text_vectors, block.norm2_context, block.ff_context), *others


def beside_attention(block: Any, x: Tensor, y: Any, gate: Tensor, attended: Tensor, index: Any = None) -> Tensor:
    """The rest of a single-stream block like Flux's, whose MLP reads the y that attention did."""
    act = block.act_mlp
    is_tanh = type(act) is nn.GELU and act.approximate == "tanh" and not is_hooked(act)
    expanded = linear_gelu(block.proj_mlp, y) if is_tanh else act(block.proj_mlp(y))
    return ops.gated_residual(x, block.proj_out(torch.cat([attended, expanded], -1)), gate, index=index)


def each_part(function: Callable[..., Tensor], *inputs: Any) -> Any:
    """For slicing or joining tokens, which may be in 8 bits."""
    return function(*inputs) if isinstance(inputs[0], Tensor) else ops.Quantized(*map(function, *inputs))


def joined(first: Any, second: Any) -> Any:
    return each_part(lambda *parts: torch.cat(parts, 1), first, second)


def saturate(x: Tensor) -> Tensor:
    """Flux and Qwen-Image overflow float16, and clip to its range."""
    largest = torch.finfo(torch.float16).max
    return x.clamp(-largest, largest) if x.dtype == torch.float16 else x


def adaln_zero(layer: Any, x: Tensor, emb: Tensor, *into: nn.Module) -> tuple[Any, ...]:
    """A call of such a module. Only its own block may be given 8 bits, so for those the module is bypassed."""
    if takes(*into) and runs_its_step(layer) and "emb" not in dict(layer.named_children()):
        return _adaln(layer, x, emb, *into)
    return layer(x, emb=emb)


def _adaln(layer: Any, x: Tensor, emb: Tensor, *into: nn.Module) -> tuple[Any, ...]:
    table = emb.flatten(1) if "Pruned" in type(layer).__name__ else layer.linear(layer.silu(emb))
    return modulate(x, table.split(x.shape[-1], 1), layer.norm, *into)


@taking("x timestep class_labels hidden_dtype emb")
def double_adaln(layer: Any, x: Tensor, timestep: Any, labels: Any, dtype: Any, emb: Tensor) -> Any:
    return _adaln(layer, x, emb) if layer.emb is None else Decline("its own timestep embedding")


def single_adaln(layer: Any, x: Tensor, emb: Any = None) -> tuple[Tensor, ...]:
    return _adaln(layer, x, emb)


def _final_adaln(layer: Any, x: Tensor, conditioning_embedding: Tensor) -> Tensor:
    scale, shift = layer.linear(layer.silu(conditioning_embedding).to(x.dtype)).chunk(2, 1)
    return ops.adaln(x, scale, shift, **folded(layer.norm))


def linear_gelu(layer: Any, x: Any, *into: nn.Module) -> Any:
    """The layer and then the tanh GELU, in the product's epilogue or else fused with the next one's rounding."""
    if type(layer) is nn.Linear and type(layer.weight) is type(layer.bias) is nn.Parameter and not is_hooked(layer):
        if x.dtype == layer.weight.dtype == layer.bias.dtype == product_dtype(x, x.dtype):
            return ops.linear_gelu(x, layer.weight, layer.bias)
    y = layer(x)
    if y.dim() != 3 or y.shape[-1] > WIDEST_ROW:
        return F.gelu(y, approximate="tanh")
    return ops.activation(y, "gelu_tanh", quantize=takes(*into))


@taking("hidden_states")
def _feed_forward(mlp: Any, x: Any) -> Tensor:
    first, dropout, last, *others = mlp.net
    is_idle = type(dropout) is nn.Dropout and not (dropout.training and dropout.p) and not is_hooked(dropout)
    if is_idle and getattr(first, "approximate", None) == "tanh":
        x = last(linear_gelu(first.proj, x, last))
    else:
        x = last(dropout(first(x)))
    for layer in others:
        x = layer(x)
    return x


def _activation_obstacle(mlp: Any) -> str | None:
    is_plain = type(first := mlp.net[0]).__module__ == activations.__name__ and not is_hooked(first, within=False)
    return None if is_plain else "its activation was replaced, or has a hook"


def _swiglu(names: Sequence[str], mlp: Any, x: Any) -> Tensor:
    *inlets, down = (getattr(mlp, name) for name in names)
    gate, up = inlets[0](x).chunk(2, -1) if len(inlets) == 1 else (layer(x) for layer in inlets)
    return down(ops.activation(gate, "silu", up=up, quantize=takes(down)))


def gate_obstacle(name: str, mlp: Any) -> str | None:
    """Why an op cannot take the place of this child, which should be SiLU or the library's wrapper around that."""
    gate = getattr(mlp, name)
    kinds = (type(part) for part in gate.modules())
    is_plain = all(x is nn.SiLU or ("SwiGLU" in x.__name__ and x.__module__.startswith("diffusers.")) for x in kinds)
    return None if is_plain and not is_hooked(gate) else "another gate, or a hook on it"


def swiglu_step(cls: type[nn.Module], layers: str, gate: str = "", parameter: str = "x", **fields: Any) -> Step:
    """For an MLP with these `layers`: for the gate, for what it multiplies unless that is the same, and the last."""
    names, obstacle = layers.split(), partial(gate_obstacle, gate) if gate else None
    run, inlets = taking(parameter)(partial(_swiglu, names)), tuple(names[:-1])
    return Step("SwiGLU", cls, run, children=(*names, *gate.split()), obstacle=obstacle, inlets=inlets, **fields)


def step(cls: type[nn.Module], run: Callable[..., Any], norms: str, others: str, *reads: str, **fields: Any) -> Step:
    """For a block, by the paths of its norms, which are folded, and the names of its other children."""
    children, obstacle = [path.partition(".")[0] for path in norms.split()], partial(norms_obstacle, norms.split())
    found = Step("AdaLN and gated residuals", cls, run, reads=reads, children=(*children, *others.split()))
    return replace(found, obstacle=obstacle, **fields)


def adaln_step(cls: type[nn.Module], run: Callable[..., Any], others: str = "silu linear", name: str = "AdaLN") -> Step:
    return step(cls, run, "norm", others, name=name)


def _normal(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.randn(shape, dtype=dtype or torch.float64)


@dataclass(frozen=True)
class SampleSizes:
    """Of a block with random inputs. The defaults are a miniature's."""

    heads: int = 2
    head_dim: int = 8
    tokens: int = 6
    words: int = 3
    normal: Callable[..., Tensor] = _normal
    block: Any = None  # one that the inputs must suit, where a sample's own settings would not

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    def streams(self) -> dict[str, Any]:
        image, text = (self.normal(1, length, self.width) for length in (self.tokens, self.words))
        return {"hidden_states": image, "encoder_hidden_states": text}

    def vectors(self, *shape: int, count: int = 1) -> Tensor:
        """Conditioning, with `count` vectors side by side."""
        return 0.3 * self.normal(*shape, count * self.width)

    def tables(self, *shape: int, twice: bool = True) -> tuple[Tensor, Tensor]:
        """cos and sin `[*shape, head_dim]` with each angle `twice` in a row, or else half as wide."""
        angles = self.normal(*shape, self.head_dim // 2, dtype=torch.float32).repeat_interleave(1 + twice, -1)
        return angles.cos(), angles.sin()


def _miniature_of(sample: Callable[[], Sample]) -> Miniature:
    """The process's default back end, or a function that a tool has swapped in, may not run on a CPU."""
    block, arguments = sample()
    processors = [module.processor for module in block.modules() if hasattr(module, "processor")]
    for processor in processors:
        diffusers_internals.set_attention_backend(processor, AttentionBackendName.NATIVE)

    def run_natively() -> Tensor:
        with ExitStack() as undo:
            for names in (vars(sys.modules[type(processor).__module__]) for processor in processors):
                if names.get(CALLED_BY_NAME, dispatch_attention_fn) is not dispatch_attention_fn:
                    undo.callback(names.__setitem__, CALLED_BY_NAME, names[CALLED_BY_NAME])
                    names[CALLED_BY_NAME] = dispatch_attention_fn
            outputs = block(**arguments)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        return torch.cat([x.flatten() for x in outputs if x is not None])

    return block, run_natively


def recipe(cls: type, sample: Callable[..., Sample], *steps: Step) -> Recipe:
    """Its miniature is a sample of `cls`. Which of the steps' modules a block holds depends on its settings."""
    steps, of_sizes = (*steps, MLP), lambda *sizes: sample(cls, SampleSizes(*sizes))
    return Recipe(tuple(replace(step, required=False) for step in steps), partial(_miniature_of, of_sizes), of_sizes)


def _final_sample(cls: Any, sizes: SampleSizes) -> Sample:
    x, embedding = sizes.normal(1, sizes.tokens, sizes.width), sizes.normal(1, sizes.width)
    return cls(sizes.width, sizes.width), {"x": x, "conditioning_embedding": embedding}


def final_recipe(model: type) -> Recipe:
    """The norm that follows a model's blocks, which have recipes of their own."""
    return recipe(FINAL_ADALN.cls, _final_sample, FINAL_ADALN)


MLP = Step("MLP", FeedForward, _feed_forward, inlets=("net.0.proj",), obstacle=_activation_obstacle)
_DOUBLE_ADALN = adaln_step(normalization.AdaLayerNormZero, double_adaln)
ADALN_ZERO = _DOUBLE_ADALN, adaln_step(normalization.AdaLayerNormZeroSingle, single_adaln)
FINAL_ADALN = adaln_step(normalization.AdaLayerNormContinuous, _final_adaln, name="final AdaLN")
