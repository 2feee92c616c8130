from . import ops as ops
from .integrations.patching import patch as patch, unpatch as unpatch
from .runtime.context import backend as backend
from .verify.recording import record as record

__version__: str
