"""Linear layers whose weights are held in 8 bits, and which multiply in them."""

import torch
from torch import Tensor, nn

from kinetrope._checks import check_choice
from kinetrope._torch import FollowsCasts, KeepsPrecision
from kinetrope.ops import Quantized, quantize, quantized_linear

EIGHT_BITS_BY_NAME = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


def eight_bits_of(quant: str | None, device: torch.device, dtype: torch.dtype) -> torch.dtype | None:
    """What a model's `quant` names, if this device and dtype can have it."""
    check_choice("quant", quant, (None, *EIGHT_BITS_BY_NAME))
    if quant is None:
        return None
    check_choice("with quant, dtype", dtype, (torch.float32, torch.float16, torch.bfloat16))
    quantize(torch.empty(0, 16, device=device), EIGHT_BITS_BY_NAME[quant])  # which an older card refuses for FP8
    return EIGHT_BITS_BY_NAME[quant]


class QuantizedWeight(KeepsPrecision):
    """Stands where a weight of this shape would, with a scale for each row."""

    def __init__(self, shape: tuple[int, ...], eight_bits: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.values = nn.Parameter(torch.empty(shape, dtype=eight_bits, device=device), False)
        self.scales = nn.Parameter(torch.empty(*shape[:-1], 1, dtype=torch.float32, device=device), False)
        self.register_load_state_dict_pre_hook(_refuse_another_format)

    @property
    def rows(self) -> Quantized:
        return Quantized(self.values, self.scales)


def _refuse_another_format(weight: QuantizedWeight, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """torch would cast the values, which then no longer match their scales."""
    if (found := state.get(f"{prefix}values", weight.values).dtype) != weight.values.dtype:
        raise ValueError(f"{prefix}values is {found}, and this model's is {weight.values.dtype}: use the same quant")


def fill(weight: Tensor | Quantized, source: Tensor) -> None:
    """`weight.copy_(source)`, for a weight that may be in 8 bits."""
    if isinstance(weight, Tensor):
        weight.copy_(source)
        return
    for part, value in zip(
        weight, quantize(source.detach().to(weight.values.device), weight.values.dtype), strict=True
    ):
        part.copy_(value)


def named_weights(module: nn.Module) -> dict[str, Tensor | Quantized]:
    """The `state_dict`, except that a `QuantizedWeight` is one entry, under the name of the weight it stands for."""
    weights: dict[str, Tensor | Quantized] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        path = name.rpartition(".")[0]
        if isinstance(owner := module.get_submodule(path), QuantizedWeight):
            weights[path] = owner.rows
        else:
            weights[name] = tensor
    return weights


class QuantizedLinear(FollowsCasts):
    """In place of this `nn.Linear`, whose bias it keeps. Its weight is left to be filled."""

    def __init__(self, plain: nn.Linear, eight_bits: torch.dtype) -> None:
        super().__init__()
        self.eight_bits, self.dtype, self.bias = eight_bits, plain.weight.dtype, plain.bias
        self.weight = QuantizedWeight(plain.weight.shape, eight_bits, plain.weight.device)

    def forward(self, x: Tensor | Quantized) -> Tensor:
        rows = quantize(x, self.eight_bits) if isinstance(x, Tensor) else x
        return quantized_linear(rows, self.weight.rows, self.bias, dtype=self.dtype)


def takes(layer: nn.Module) -> torch.dtype | None:
    """The `quantize` argument for the op that makes this layer's input."""
    return layer.eight_bits if isinstance(layer, QuantizedLinear) else None


def quantize_layers(blocks: nn.Module, eight_bits: torch.dtype | None) -> None:
    """Swaps every linear layer below `blocks`, which are on the meta device."""
    for parent in list(blocks.modules()):
        for name, child in parent.named_children():
            if eight_bits is not None and isinstance(child, nn.Linear):
                setattr(parent, name, QuantizedLinear(child, eight_bits))
