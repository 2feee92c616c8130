"""Hearing that a model was moved, cast, loaded into or given an adapter."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from kinetrope.integrations.adaln_cache.signature import OURS

_WATCHER = f"{OURS}_watcher"


class Watcher:
    """Calls `changed` after each such event. Its hooks are bound methods, so that they follow a deep copy."""

    def __init__(self, model: nn.Module, changed: Callable[[], None]) -> None:
        if any(_WATCHER in vars(module) for module in model.modules()):
            raise ValueError("model already has an AdaLN cache, and takes only one: detach that first")
        _listen_for_replacements()
        self.model, self.changed = model, changed
        self._loaded = model.register_load_state_dict_post_hook(self._after_loading)
        vars(model)["_apply"] = self._apply  # behind `to`, `cuda` and `half`, for which torch has no hook
        for module in model.modules():
            vars(module)[_WATCHER] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        _listen_for_replacements()
        vars(self).update(state)

    def stop(self) -> None:
        self._loaded.remove()
        del vars(self.model)["_apply"]
        for module in self.model.modules():
            vars(module).pop(_WATCHER, None)

    def _after_loading(self, *_: object) -> None:
        self.changed()

    def _apply(self, *args: Any, **kwargs: Any) -> nn.Module:
        before = self._placement()
        try:
            return type(self.model)._apply(self.model, *args, **kwargs)
        finally:
            if self._placement() != before:
                self.changed()

    def _placement(self) -> list[object]:
        return [(parameter.device, parameter.dtype) for parameter in self.model.parameters()]


@cache
def _listen_for_replacements() -> None:
    """An adapter can be loaded, fused through `.data` and unloaded between two forwards, and leave no other trace."""
    register_module_module_registration_hook(_on_replacement)


def _on_replacement(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if (watcher := vars(parent).get(_WATCHER)) and parent._modules.get(name) is not child:
        watcher.changed()
