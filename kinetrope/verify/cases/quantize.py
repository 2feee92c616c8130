"""Rounding rows to 8 bits, and multiplying such rows."""

from typing import Any

from kinetrope.models.quantized import EIGHT_BITS_BY_NAME
from kinetrope.ops.quantize import formula
from kinetrope.verify import builder
from kinetrope.verify.builder import INFOS, Arguments, New, OpInfo, OpWorkload, dtype_of_bits, linear_weight
from kinetrope.verify.hard import ROW_EDGES

# As for any op that quantises, it is judged by what it rounds.
INFOS["quantize"] = OpInfo(lambda x: x, variations=ROW_EDGES)
_NO_BIAS = {"dtype": lambda call: call["bias"].dtype, "bias": None}
INFOS["quantized_linear"] = OpInfo(
    formula.quantized_linear,
    draws={"weight": linear_weight},
    variations={
        "past-a-tile": {"tokens": 129, "inputs": 257, "outputs": 129},
        "one-token": {"tokens": 1},
        "no-bias": _NO_BIAS,
    },
    flops=builder.product_flops,
)


class Quantize(OpWorkload):
    tokens: int
    width: int
    bits: str

    op, pattern, length_fields = "quantize", "{tokens}×{width}", ("tokens",)

    def call(self, new: New) -> Arguments:
        return {"x": new(self.tokens, self.width), "dtype": dtype_of_bits(self)}


class QuantizedLinear(OpWorkload):
    tokens: int
    inputs: int
    outputs: int
    bits: str

    op, pattern, length_fields = "quantized_linear", "{tokens}×{inputs}→{outputs}", ("tokens", "outputs")

    def call(self, new: New) -> Arguments:
        x, weight = (new(rows, self.inputs, dtype=dtype_of_bits(self)) for rows in (self.tokens, self.outputs))
        return {"x": x, "weight": weight, "bias": new(self.outputs)}


_MEDIUM = {"tokens": 128, "outputs": 1024}
ROWS: list[Any] = []
for bits in EIGHT_BITS_BY_NAME:
    ROWS += [
        (f"waypoint/{bits}", Quantize(512, 2048, bits), {}, {"tokens": 3}),
        (f"waypoint/{bits}", QuantizedLinear(512, 2048, 8192, bits), _MEDIUM, {"tokens": 5, "outputs": 80}),
        (f"dreamzero/{bits}", QuantizedLinear(1785, 5120, 13824, bits), _MEDIUM, {"tokens": 70, "outputs": 80}),
    ]
