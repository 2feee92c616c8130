# For type checkers, which cannot follow the search for families.
# ruff: noqa: F403
from .activation import *
from .adaln import *
from .attention import *
from .confidence import *
from .experts import *
from .quantize import *
from .ring import *
from .rope import *
from .shuffle import *
