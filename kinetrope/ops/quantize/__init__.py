"""Rows in 8 bits, and their products."""

from kinetrope.ops.quantize.op import Quantized, quantize, quantized_linear

__all__ = ["Quantized", "quantize", "quantized_linear"]
