"""The ops that only stream memory, compiled for CPUs by Numba. They have no backward.

A kernel takes a range of rows and the call's arguments. `vectors` has what it computes with, and `launch` compiles
it and shares its rows among torch's threads. Modules load on first use, since Numba is optional and slow to import.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
