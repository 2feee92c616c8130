"""Send one instance of another library's model through the ops, and undo that.

`_families.py` lists the models. Each family has a file that names its steps, and that alone imports its library.
"""

from kinetrope.models.patching._patch import patch, unpatch
from kinetrope.models.patching._step import PatchError
from kinetrope.models.patching._summary import Fallback, PatchSummary

__all__ = ["Fallback", "PatchError", "PatchSummary", "patch", "unpatch"]
