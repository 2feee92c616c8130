"""DreamZero's CausalWan, which denoises a robot's next actions together with the video of their outcome."""

from typing import TYPE_CHECKING

from kinetrope._lazy import exports

if TYPE_CHECKING:
    from kinetrope.models.causal_wan.config import CausalWanConfig as CausalWanConfig
    from kinetrope.models.causal_wan.transformer import CausalWan as CausalWan

__getattr__, __dir__, __all__ = exports(__name__, {"config": "CausalWanConfig", "transformer": "CausalWan"})
