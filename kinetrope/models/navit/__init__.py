"""NaViT, the vision encoder of Muse Spark and Muse Glimmer."""

from typing import TYPE_CHECKING

from kinetrope._lazy import exports

if TYPE_CHECKING:
    from kinetrope.models.navit.config import NaViTConfig as NaViTConfig
    from kinetrope.models.navit.encoder import NaViT as NaViT

__getattr__, __dir__, __all__ = exports(__name__, {"config": "NaViTConfig", "encoder": "NaViT"})
