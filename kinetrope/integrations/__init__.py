"""Kinetrope inside other libraries' models: patches, and MiniMax H3's AdaLN cache."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
