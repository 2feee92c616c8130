"""Telling, without reading its weights, that a module still computes what it did."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

Signature = tuple[Any, ...]

OURS = "_kinetrope"  # the start of every attribute that this package puts on a module

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers"}


class _Untrackable(Exception):
    pass


class _Identity:
    """Equal only for the same living object. An `id` or an address passes to another once the first is freed."""

    def __init__(self, thing: object) -> None:
        try:
            self._get: Callable[[], object] = weakref.ref(thing)
        except TypeError:
            self._get = lambda: thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._get() is other._get() is not None


def signature(module: nn.Module) -> Signature | None:
    """Of it and its children: their identities, tensors and plain attributes, such as an adapter's scale.

    None if a change could go unseen, or if skipping the call would skip a hook.
    """
    parts = dict(module.named_modules())
    # PEFT's layers merge and unmerge adapters through `.data`, which no version counter sees.
    if is_hooked(module) or any(hasattr(part, "merged_adapters") for part in parts.values()):
        return None
    try:
        return tuple((path, _Identity(part), _describe(_attributes(part))) for path, part in parts.items())
    except (_Untrackable, RecursionError):
        return None


def is_hooked(module: nn.Module) -> bool:
    """By torch's hooks, or by those of accelerate and diffusers, which wrap `forward`."""
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        return True
    return any(part._forward_hooks or part._forward_pre_hooks or _is_wrapped(part) for part in module.modules())


def version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _is_wrapped(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    if (site := vars(module).get(f"{OURS}_site")) and forward == site.forward:
        forward = site.previous
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _BOOKKEEPING and name not in ("forward", "_apply") and not name.startswith(OURS)
    }


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        # A subclass, such as a sharded or quantised tensor, keeps its values where these fields do not show them.
        plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
        if not plain or value.is_meta or value.is_inference():
            raise _Untrackable
        storage = _Identity(value.untyped_storage())
        return id(value), storage, value.data_ptr(), value._version, value.shape, value.stride(), value.dtype
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return [(key, _describe(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        return [_describe(item) for item in value]
    return _Identity(value)
