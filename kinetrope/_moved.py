"""Import paths of earlier releases, which keep working. The package's own code uses none of them."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

_WORLDS = "QUANTS CtrlInput Snapshot World WorldEngine WorldPool"
_DENOISING = "BlockDenoiseConfig BlockDenoiseLoop BlockDenoiseStepStats BlockForward TideOffloadStats"

# The old home, the new one, and what moved. A home that ends in a dot holds modules, and one in a colon other names.
_MOVES = (
    ("kernels", "kernels.runtime.", "launch targets tiles tuning watch"),
    ("kernels", "kernels.offline.", "binary harness tracer"),
    ("models", "integrations.", "adaln_cache patching"),
    ("models", "integrations:", "AdaLNCache AdaLNSchedule AdaLNSidecar"),
    ("models", "pipelines.", "graphs"),
    ("models", "pipelines.waypoint.", "controls rollout"),
    ("models", "pipelines:", f"{_WORLDS} {_DENOISING} CausalWanLoop LLaDA2 NaViTPreprocessor"),
    ("models.causal_wan", "pipelines.causal_wan.", "loop solver"),
    ("models.causal_wan", "pipelines:", "CausalWanLoop"),
    ("models.llada2", "pipelines.llada2.", "loop offload passes sampling settings text"),
    ("models.llada2", "pipelines:", f"{_DENOISING} LLaDA2"),
    ("models.llada2.transformer", "pipelines:", "LLaDA2"),
    ("models.navit", "pipelines.navit.", "encoding preprocessing"),
    ("models.navit", "pipelines:", "NaViTPreprocessor"),
    ("models.waypoint", "pipelines.waypoint.", "engine inputs pipeline pool snapshot"),
    ("models.waypoint", "pipelines:", _WORLDS),
)
# A module that was folded into another, or renamed.
_RENAMES = {
    "bench.workloads.causal_wan": "bench.model_cases.causal_wan",
    "bench.workloads.diffusers_blocks": "bench.model_cases.diffusers",
    "bench.workloads.llada2": "bench.model_cases.llada2",
    "bench.workloads.navit": "bench.model_cases.navit",
    "bench.workloads.waypoint": "bench.model_cases.waypoint",
    "kernels.softmax": "kernels.attention_loop",
    "models.adaln_cache.attaching": "integrations.adaln_cache.cache",
    "models.adaln_cache.building": "integrations.adaln_cache.tables",
    "models.adaln_cache.digests": "integrations.adaln_cache.tables",
    "models.adaln_cache.loading": "integrations.adaln_cache.cache",
    "models.adaln_cache.manifest": "integrations.adaln_cache.sidecar",
    "models.adaln_cache.numerics": "integrations.adaln_cache.tables",
    "models.adaln_cache.runs": "integrations.adaln_cache.schedule",
    "models.adaln_cache.signature": "integrations.adaln_cache.memo",
    "models.adaln_cache.sources": "integrations.adaln_cache.layout",
    "models.adaln_cache.storage": "integrations.adaln_cache.sidecar",
    "models.adaln_cache.watching": "integrations.adaln_cache.memo",
    "models.navit.packing.Plan": "models.navit.packing:Packing",
    "models.llada2.experts.run_experts": "ops:expert_mlp",
    "models.waypoint.activation": "ops._activation",
}

MOVED = {f"kinetrope.{old}.{name}": f"kinetrope.{new}{name}" for old, new, names in _MOVES for name in names.split()}
MOVED |= {f"kinetrope.{old}": f"kinetrope.{new}" for old, new in _RENAMES.items()}


def moved_out_of(package: str) -> list[str]:
    """The names, other than modules, that `from package import *` must still give."""
    return [old.rpartition(".")[2] for old, new in MOVED.items() if ":" in new and old.rpartition(".")[0] == package]


def follow(module: str, name: str) -> Any:
    """For a module's `__getattr__`."""
    if f"{module}.{name}" not in MOVED:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return resolve_name(MOVED[f"{module}.{name}"])


class _Finder(MetaPathFinder, Loader):
    """Gives the very module under its old name, so that its classes and its state exist once."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.rpartition(".")
        # A package takes its modules along.
        new = MOVED.get(name) or (package in MOVED and f"{MOVED[package]}.{module}")
        return ModuleSpec(name, self, loader_state=new) if new and ":" not in new else None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = import_module(module.__spec__.loader_state)


sys.meta_path.insert(0, _Finder())
