from . import ops as ops
from .bench.recording import record as record
from .integrations.patching import patch as patch, unpatch as unpatch
from .ops._routes import backend as backend

__version__: str
