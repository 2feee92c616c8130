"""NaViT, the vision encoder of Muse Spark and Muse Glimmer."""

from kinetrope.models.navit.config import NaViTConfig
from kinetrope.models.navit.encoder import NaViT
from kinetrope.models.navit.preprocessing import NaViTPreprocessor

__all__ = ["NaViT", "NaViTConfig", "NaViTPreprocessor"]
