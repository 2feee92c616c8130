"""Rows in 8 bits, and their products."""

from kinetrope.ops.quantize.linear import quantized_linear
from kinetrope.ops.quantize.op import Quantized, quantize

__all__ = ["Quantized", "quantize", "quantized_linear"]
