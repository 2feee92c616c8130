"""Send one instance of another library's model through the ops, and undo that.

`known.py` lists the classes. Models of one design share a file of *recipes*, which alone imports their library.
"""

from kinetrope.integrations.patching._patch import Fallback, PatchSummary, patch, unpatch
from kinetrope.integrations.patching._register import register
from kinetrope.integrations.patching._step import PatchError

__all__ = ["Fallback", "PatchError", "PatchSummary", "patch", "register", "unpatch"]
