"""DreamZero's CausalWan, which denoises a robot's next actions together with the video of their outcome."""

from kinetrope.models.causal_wan.config import CausalWanConfig
from kinetrope.models.causal_wan.transformer import CausalWan

__all__ = ["CausalWan", "CausalWanConfig"]
