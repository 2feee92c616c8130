"""Triton builds its launcher from C source when it first runs, which a slim image cannot do."""

import os
import shutil
import sys
import sysconfig
from functools import cache
from importlib import import_module
from pathlib import Path

from kinetrope.runtime.context import TRITON_LOCK


@cache
def launcher_obstacle() -> str | None:
    """Why Triton cannot launch kernels on this machine's GPUs, if it cannot."""
    try:
        with TRITON_LOCK:
            driver = import_module("triton.runtime").driver.active
    except Exception as error:  # whatever the compiler, the linker or the loader made of it
        return _missing_tool() or f"Triton cannot build its launcher ({type(error).__name__}: {str(error)[:200]})"
    # It may have come from the cache. That is enough, unless this Triton builds another for each kernel.
    return _missing_tool() if hasattr(sys.modules[type(driver).__module__], "make_launcher") else None


def _missing_tool() -> str | None:
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler: install gcc or clang, or name one in CC"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return "Triton needs Python.h: install Python's development package, such as python3-dev"
    return None
