"""The ops, in a folder for each family. What a family's `__all__` lists is public here, and may hide its folder's name.

Each op runs by one of its routes, a kernel or its plain PyTorch twin, as `kinetrope.backend` chooses. A family's
`formula.py` is its specification: the op in plain PyTorch, in its inputs' dtype, sharing no code with what it judges.
"""

import sys
from importlib import import_module
from pkgutil import iter_modules

_FAMILIES = [import_module(f"{__name__}.{each.name}") for each in iter_modules(__path__) if each.name != "compat"]
_PUBLIC = {name: getattr(family, name) for family in _FAMILIES for name in family.__all__}
globals().update(_PUBLIC)
__all__ = sorted(_PUBLIC)

# Stored pickles of our classes name these modules.
_EARLIER = "_ring _modules _grids _quantize adaln.module rope.module rope.tables shuffle.module shuffle.grids"
for _name in _EARLIER.split():
    sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
