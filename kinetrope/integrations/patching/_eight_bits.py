"""`patch`'s `quant` and `attention`, which need no recipe: they go by how diffusers builds and names its modules."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from kinetrope import ops
from kinetrope._tensors import product_dtype
from kinetrope._torch import FollowsCasts
from kinetrope.integrations import diffusers_internals as internals
from kinetrope.integrations.patching._step import PATCH, PatchedMethod, PatchError, Step, install, patch_on
from kinetrope.models.quantized import EIGHT_BITS_BY_NAME, QuantizedWeight, eight_bits_of, fill

# Modulation, embeddings, routers and adapters are small, or see one row for each sample, and need their precision.
_KEPT = re.compile(r"norm|(?<!_orig_)mod(ulation)?$|ada_?ln|emb|film|scale_output|router|^lora_", re.IGNORECASE)
# Each would stop half way, or write a file in which `from_pretrained` finds no weights.
_NEED_WEIGHTS = "save_pretrained", "fuse_lora", "unfuse_lora", "unmerge", "fuse_qkv_projections"


def refuse(what: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise PatchError(f"{what} needs the 16-bit weights, which patch(quant=...) has freed: load the model again")


class HeldWeight(FollowsCasts, QuantizedWeight):
    """In a linear layer, which keeps its class and hooks. Code may ask what it was like, but not for its numbers."""

    def __init__(self, plain: Tensor, eight_bits: torch.dtype) -> None:
        super().__init__(plain.shape, eight_bits, plain.device)
        self.dtype, self.shape = plain.dtype, plain.shape
        fill(self.rows, plain)

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def data(self) -> NoReturn:
        refuse("loading a LoRA in this way, fusing or unfusing one, or fusing projections")

    def forward(self, x: Tensor | ops.Quantized, bias: Tensor | None) -> Tensor:
        """Offloading brings a module's parameters only when it is called."""
        rows = ops.quantize(x, self.values.dtype) if isinstance(x, Tensor) else x
        return ops.quantized_linear(rows, self.rows, bias, dtype=product_dtype(rows.scales, self.dtype))


def _product(layer: Any, input: Tensor | ops.Quantized) -> Tensor:
    return layer.weight(input, layer.bias)


def _mark_freed(layer: Any, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """A 16-bit layer then fails to load this state. With `strict=False` it would otherwise keep its random weight."""
    state[f"{prefix}weight"] = layer.weight.values.new_empty(0)


def _refuse_16_bits(layer: nn.Module, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
    if len(state.pop(f"{prefix}weight", ())):  # which `strict=False` would skip
        refuse(f"loading {prefix}weight")


def _as_it_was(attention: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return patch_on(attention).original(*args, **kwargs)


_PRODUCT = Step("8-bit product", nn.Linear, _product, inlets=(), always=True)


def _attends(module: nn.Module) -> bool:
    return "Attention" in type(module).__name__ or "processor" in vars(module)


def _below(module: nn.Module, path: str, kept: list[str]) -> Iterator[tuple[str, Any]]:
    """As `named_modules`, without those that keep their precision."""
    yield path, module
    for name, child in module.named_children():
        is_router = name == "gate" and hasattr(module, "experts")
        needs_weight = getattr(module, "lora_variant", None)  # as DoRA does, in every call
        if not (_KEPT.search(name) or name in kept or is_router or needs_weight):
            yield from _below(child, f"{path}.{name}" if path else name, kept + internals.float32_modules(module))


def repeated_modules(denoiser: nn.Module, path: str) -> list[tuple[str, Any]]:
    """All that may take 8 bits, by path: what is in the entries of its lists that attend, or else in a lone block."""
    every = dict(_below(denoiser, path, internals.float32_modules(denoiser)))
    of_diffusers = any(cls.__module__.startswith("diffusers.") for x in every.values() for cls in type(x).__mro__)
    if not (of_diffusers and any(map(_attends, every.values()))):
        return []
    listed = (at for at, x in every.items() if at.rpartition(".")[2].isdecimal() and any(map(_attends, x.modules())))
    blocks = tuple(f"{at}." for at in listed) or ("",)
    return [(at, x) for at, x in every.items() if f"{at}.".startswith(blocks)]


def check_quant(quant: str, denoisers: list[nn.Module], modules: dict[str, Any]) -> None:
    groups = (internals.offload_group(module) for denoiser in denoisers for module in denoiser.modules())
    if any(group and group.offload_to_disk_path for group in groups):
        raise PatchError("quant cannot follow offloading to disk, which holds the 16-bit weights: patch first")
    for path, layer in modules.items():
        if not isinstance(layer, nn.Linear):
            continue
        if isinstance(weight := layer.weight, HeldWeight):
            if weight.values.dtype is not eight_bits_of(quant, weight.device, weight.dtype):
                refuse(f"changing to {quant}")
        elif type(weight) is not nn.Parameter or weight.itemsize == 1:
            raise PatchError(f"quant needs plain weights, but {path} is quantised, cast to 8 bits or sharded already")
        elif weight.is_meta and hasattr(layer, "_hf_hook"):
            raise PatchError("quant cannot follow sequential offloading, which holds the 16-bit weights: patch first")
        else:
            eight_bits_of(quant, weight.device, weight.dtype)


@torch.inference_mode(False)  # or the model could never be moved or cast outside it
def quantize_products(quant: str, denoisers: list[Any], modules: dict[str, Any]) -> dict[str, PatchedMethod | None]:
    """A tensor at a time, where it lies."""
    layers: dict[str, Any] = {path: layer for path, layer in modules.items() if type(layer) is nn.Linear}
    methods, eight_bits = {path: install(x, _PRODUCT) for path, x in layers.items()}, EIGHT_BITS_BY_NAME[quant]
    for layer in layers.values():
        if PATCH in vars(layer) and isinstance(plain := layer.weight, Tensor):
            held = HeldWeight(plain, eight_bits)
            del layer.weight
            layer.weight = held
            layer.register_state_dict_post_hook(_mark_freed)
            layer.register_load_state_dict_pre_hook(_refuse_16_bits)
    for module in (module for denoiser in denoisers for module in denoiser.modules()):
        if PATCH in vars(module):
            patch_on(module).eight_bits = eight_bits
        if group := internals.offload_group(module):
            internals.renew_host_copies(group)
        vars(module).update({name: partial(refuse, name) for name in _NEED_WEIGHTS if hasattr(type(module), name)})
    return methods


def quantize_attention(quant: str, modules: dict[str, Any]) -> dict[str, PatchedMethod | None]:
    methods = {}
    for path, module in modules.items():
        if _attends(module) and not any(map(_attends, list(module.modules())[1:])):
            step = Step("8-bit attention", type(module), _as_it_was, always=True)
            if method := install(module, patch_on(module).step if PATCH in vars(module) else step):
                method.quant = quant
            methods[path] = method
    return methods
