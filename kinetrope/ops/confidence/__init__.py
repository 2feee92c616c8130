"""Each row's most likely token."""

from kinetrope.ops.confidence.op import token_confidence

__all__ = ["token_confidence"]
