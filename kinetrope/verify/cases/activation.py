"""An MLP's activation."""

from operator import itemgetter

from kinetrope.ops.activation import formula
from kinetrope.verify.builder import INFOS, Arguments, EightBits, New, OpInfo, OpWorkload, dtype_of_bits, normal
from kinetrope.verify.hard import ROW_EDGES

_like_x = itemgetter("x")

INFOS["activation"] = OpInfo(
    formula.activation,
    draws=dict.fromkeys(("x", "up"), normal(std=2)),
    variations={
        "samples": {"batch": 3, "bias": lambda call: call["x"][:, 0]},
        "all-options": {"up": _like_x, "residual": _like_x, "bias": lambda call: call["x"][0, 0]},
        **ROW_EDGES,
    },
    token_axes=lambda call: dict.fromkeys(("x", "up", "residual"), -2),
)


class Activation(OpWorkload):
    tokens: int
    width: int
    function: str
    batch: int = 1
    gated: bool = False

    op, pattern, length_fields = "activation", "{batch}×{tokens}×{width}", ("batch", "tokens")

    def call(self, new: New) -> Arguments:
        x, *up = new(self.batch, self.tokens, 1 + self.gated, self.width).unbind(2)
        return {"x": x, "function": self.function, "up": up[0] if up else None, "quantize": dtype_of_bits(self)}


class AfterConvolution(Activation):
    def call(self, new: New) -> Arguments:
        x, residual = new(2, self.batch, self.tokens, self.width)
        return {"x": x, "function": self.function, "bias": new(self.width), "residual": residual}


class QuantizingActivation(EightBits, Activation):
    pass


_MEDIUM, _SMALL = {"batch": 1}, {"tokens": 3, "batch": 2}
ROWS = [
    ("waypoint", Activation(512, 8192, "silu"), _MEDIUM, _SMALL),
    ("smolvlm", Activation(1024, 3072, "gelu_tanh", batch=17), _MEDIUM, _SMALL),
    ("llada2", Activation(32, 5120, "silu", gated=True), _MEDIUM, _SMALL),
    ("waypoint/decoder", AfterConvolution(16384, 64, "relu", batch=4), _MEDIUM, _SMALL),
    ("waypoint/int8", QuantizingActivation(512, 8192, "silu"), {}, {"tokens": 3}),
    ("waypoint/fp8", QuantizingActivation(512, 8192, "silu", bits="fp8"), {}, {"tokens": 3}),
]
