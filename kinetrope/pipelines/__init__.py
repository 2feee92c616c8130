"""What drives a network: pools of worlds, sampling loops, preprocessing, offload and CUDA graphs."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
