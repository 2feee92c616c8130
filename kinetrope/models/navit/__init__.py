"""NaViT, the vision encoder of Muse Spark and Muse Glimmer."""

from kinetrope.models.navit.config import NaViTConfig
from kinetrope.models.navit.encoder import NaViT

__all__ = ["NaViT", "NaViTConfig"]
