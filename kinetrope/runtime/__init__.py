"""From an op's call to a launch: routes, plans, targets and tiles. It all loads where Triton is not installed."""

# What kernels, ops and tools are written with.
# ruff: noqa: F401, F403
from .context import CPU, CPU_DECODE, HOPPER, TRITON, TWIN, architecture, current_target, targeting, watching
from .dispatch import Gradients, Op, Routing, fresh_like, is_intercepted, named, note_recent, public, uses_tf32
from .launch import *
from .routes import *
from .targets import INTERPRETER, TARGETS, Target, UnsupportedError, target_of
from .tiles import *
