"""The ops that only stream memory, compiled for CPUs by Numba. They have no backward.

A kernel takes a range of rows and the call's arguments. `vectors` has what it computes with, and `launch` compiles
it and shares its rows among torch's threads. Modules load on first use, since Numba is optional and slow to import.
"""

from typing import TYPE_CHECKING

from kinetrope._lazy import exports

if TYPE_CHECKING:
    from kinetrope.kernels.cpu import (
        activation as activation,
        adaln as adaln,
        attention as attention,
        confidence as confidence,
        experts as experts,
        grouped as grouped,
        quantize as quantize,
        ring as ring,
        rope as rope,
        shuffle as shuffle,
    )

_MODULES = "activation adaln attention confidence experts grouped quantize ring rope shuffle"
__getattr__, __dir__, __all__ = exports(__name__, {name: name for name in _MODULES.split()})
