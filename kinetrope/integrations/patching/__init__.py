"""Send one instance of another library's model through the ops, and undo that.

`_patch.py` lists the models. Each family has a file that names its steps, and that alone imports its library.
"""

from kinetrope.integrations.patching._patch import Fallback, PatchSummary, patch, unpatch
from kinetrope.integrations.patching._step import PatchError

__all__ = ["Fallback", "PatchError", "PatchSummary", "patch", "unpatch"]
