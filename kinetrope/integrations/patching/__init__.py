"""Send one instance of another library's model through the ops, and undo that.

`_known.py` lists the classes. Each family has a file that gives its *recipe*, and that alone imports its library.
"""

from kinetrope.integrations.patching._patch import Fallback, PatchSummary, patch, unpatch
from kinetrope.integrations.patching._register import register
from kinetrope.integrations.patching._step import PatchError

__all__ = ["Fallback", "PatchError", "PatchSummary", "patch", "register", "unpatch"]
