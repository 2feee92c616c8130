"""The memo: each projection's result for each timestep embedding, kept for as long as the projection is unchanged."""

import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakTensorKeyDictionary

from kinetrope import _torch
from kinetrope._checks import check_int, check_type
from kinetrope._tensors import is_capturing
from kinetrope._torch import write_count
from kinetrope.integrations._methods import OURS, Replacement, is_hooked
from kinetrope.integrations.adaln_cache.layout import EMBEDDER, FilePath, native_module
from kinetrope.integrations.adaln_cache.schedule import AdaLNSchedule
from kinetrope.integrations.adaln_cache.sidecar import AdaLNSidecar
from kinetrope.integrations.adaln_cache.tables import Tables, settings, tensor_digest

Signature = tuple[Any, ...]

DEFAULT_BYTES = 256 << 20

_HOOKS = f"{OURS}_model_hooks"
_NOT_STATE = _torch.MODULE_BOOKKEEPING | {"forward", _torch.CONVERT_METHOD}
_OPTIMISER_STEPS = WeakTensorKeyDictionary()  # of each weight in a signature: a fused step moves no version counter
_SAMPLES = WeakTensorKeyDictionary()  # a digest of some of its values: nor does a write through `.data`
_SAMPLE_SIZE = 509
_LISTENERS: "weakref.WeakSet[Memo]" = weakref.WeakSet()  # those that need torch's process-wide hooks
_PROCESS_HOOKS: list[RemovableHandle] = []


class _Stored(NamedTuple):
    signature: Signature
    value: Tensor
    version: int | None


class _Prepared(NamedTuple):
    embedding: Tensor
    version: int | None
    digest: str


class _Precomputed(NamedTuple):
    tables: Tables
    signatures: dict[str, Signature | None]
    sidecar: AdaLNSidecar | None


class Memo:
    """The part of `AdaLNCache` that serves any model."""

    hits: int
    misses: int
    table_hits: int
    nbytes: int

    def __init__(self, max_bytes: int = DEFAULT_BYTES, *, group: "dist.ProcessGroup | None" = None) -> None:
        check_int("max_bytes", max_bytes, 0, 2**63)
        self._max_bytes = max_bytes
        self._group = group if group is not None and dist.get_world_size(group) > 1 else None
        self.hits = self.misses = self.table_hits = self.nbytes = 0
        self._stored: dict[Hashable, _Stored] = {}
        self._prepared: _Prepared | None = None
        self._precomputed: _Precomputed | None = None
        self._adapter: Hashable = None
        self._model_hooks: _ModelHooks | None = None

    def detach(self) -> None:
        """Undo `watch`, and clear."""
        if self._model_hooks is not None:
            self._model_hooks.remove()
            self._model_hooks = None
        # Not in a finalizer: the collector may run while torch loops over its hooks, or compiles them.
        _LISTENERS.discard(self)
        while _PROCESS_HOOKS and not _LISTENERS:
            _PROCESS_HOOKS.pop().remove()
        self.clear()

    def watch(self, model: nn.Module) -> None:
        """Clear whenever `model` is moved or cast, has weights loaded, or has a layer replaced, as by an adapter."""
        check_type("model", model, nn.Module, "be a torch.nn.Module")
        if self._model_hooks is None:
            self._model_hooks = _ModelHooks(model, self.clear)
            _listen(self)
        elif self._model_hooks.module is not model:
            raise ValueError("this cache already serves another model: make one for each")

    def use_sidecar(self, path: FilePath, model: nn.Module, *, adapter: FilePath | None = None) -> None:
        """Serve misses from a sidecar, once it is checked against `model`, which has H3's native or diffusers names."""
        if self._group is not None:
            raise ValueError("a sidecar cannot serve a tensor-parallel model, whose sums round differently")
        sidecar = AdaLNSidecar(path).load(model.state_dict(), device=next(model.parameters()).device, adapter=adapter)
        assert sidecar._tables is not None
        self._use(sidecar._tables, model, sidecar)

    def begin_request(self, *, schedule: AdaLNSchedule | None = None, adapter: Hashable = None) -> None:
        """Clear if `adapter`, such as (id, path, scale), is not the last request's, or `schedule` not the sidecar's."""
        if adapter != self._adapter:
            self._adapter = adapter
            self.clear()
        if schedule is not None and self._precomputed and self._precomputed.sidecar:
            try:
                self._precomputed.sidecar.check_request(schedule)
            except ValueError as error:
                self.clear()
                warnings.warn(f"{error}. It is dropped, and the projections are computed", stacklevel=2)

    def prepare(self, embedding: Tensor) -> None:
        """Name this forward's timestep embedding. It is hashed on the host, so this waits for the device.

        Do not write to it afterwards: in inference mode, that cannot be seen.
        """
        if torch.compiler.is_compiling():
            return
        check_type("embedding", embedding, Tensor, "be a tensor")
        self._prepared = None
        if self._is_bypassed(embedding):
            return
        _sample_again()
        self._prepared = _Prepared(embedding, write_count(embedding), tensor_digest(embedding))
        if self._precomputed and (changed := self._precomputed.tables.environment_change(embedding.device)):
            self._precomputed = None
            warnings.warn(f"the AdaLN tables are dropped, and the projections are computed: {changed}", stacklevel=2)

    def project(
        self, name: str, module: nn.Module, embedding: Tensor, compute: Callable[[], Tensor] | None = None
    ) -> Tensor:
        """`compute()`, by default `module(embedding)`, or what it gave before. Do not write to the result.

        `compute` may depend only on `name`, `module` and `embedding`. After a write to only a few of a weight's values
        through its `.data`, call `clear`.
        """
        compute = compute or (lambda: module(embedding))
        if torch.compiler.is_compiling() or self._is_bypassed(embedding):
            return compute()
        prepared = self._prepared
        if prepared is None or embedding is not prepared.embedding or write_count(embedding) != prepared.version:
            return compute()

        key, current = (prepared.digest, name, settings(embedding.device)), signature(module)
        stored = self._stored.get(key)
        fresh = stored is not None and stored.signature == current and write_count(stored.value) == stored.version
        if self._group is not None:  # all ranks must skip a collective, or none
            votes = torch.tensor([int(fresh)], device=embedding.device)
            dist.all_reduce(votes, dist.ReduceOp.MIN, self._group)
            fresh = bool(votes)
        if fresh:
            self.hits += 1
            return self._stored[key].value

        self.misses += 1
        if stored is not None:
            self.nbytes -= self._stored.pop(key).value.nbytes
        if current is None:
            return compute()
        value = self._read_tables(prepared, name, current)
        value = compute() if value is None else value
        check_type(f"the projection {name}", value, Tensor, "return one tensor")
        if self.nbytes + value.nbytes <= self._max_bytes:
            with torch.inference_mode(False):  # for a version counter, which shows a caller's write
                copy = value.detach().clone()
            self._stored[key] = _Stored(current, copy, write_count(copy))
            self.nbytes += copy.nbytes
            _listen(self)
        return value

    def clear(self) -> None:
        """Drop every result and the sidecar. The counts stay, and so do the tables of released projections."""
        self._stored, self.nbytes, self._prepared, self._precomputed = {}, 0, None, None

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts cleared, since signatures speak of the first model's tensors."""
        return vars(self) | {"_stored": {}, "nbytes": 0, "_prepared": None, "_precomputed": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._model_hooks is not None:
            _listen(self)

    def _use(self, tables: Tables, model: nn.Module, sidecar: AdaLNSidecar | None) -> None:
        self.watch(model)
        self.clear()
        _sample_again()
        named = ((native_module(path), module) for path, module in model.named_modules())
        signatures = {name: signature(module) for name, module in named if name and name not in EMBEDDER}
        self._precomputed = _Precomputed(tables, signatures, sidecar)

    def _is_bypassed(self, embedding: Tensor) -> bool:
        if torch.is_grad_enabled() or not self._max_bytes or type(embedding) is not Tensor or embedding.is_meta:
            return True
        return is_capturing(embedding.device)  # a graph would replay one step's result for all

    def _read_tables(self, prepared: _Prepared, name: str, current: Signature) -> Tensor | None:
        if self._precomputed is None or self._precomputed.signatures.get(name) != current:
            return None
        tables, device = self._precomputed.tables, prepared.embedding.device
        place = tables.by_digest.get(prepared.digest)
        if place is None or torch.is_autocast_enabled(device.type) or tables.environment_change(device):
            return None
        self.table_hits += 1
        return tables.rows(place, name).to(device, copy=True)


class _ModelHooks(Replacement):
    """Calls `changed` after a model is moved, cast, loaded into or given an adapter.

    Its hooks are bound methods, so that they follow a deep copy.
    """

    def __init__(self, model: nn.Module, changed: Callable[[], None]) -> None:
        if any(_HOOKS in vars(module) for module in model.modules()):
            raise ValueError("model already has an AdaLN cache, and takes only one: detach that first")
        super().__init__(model, _torch.CONVERT_METHOD)
        self.changed = changed
        self._loaded = model.register_load_state_dict_post_hook(self._after_loading)
        self.install()
        for module in model.modules():
            vars(module)[_HOOKS] = self

    def run(self, *args: Any, **kwargs: Any) -> nn.Module:
        before = self._placement()
        try:
            return self.original(*args, **kwargs)
        finally:
            if self._placement() != before:
                self.changed()

    def remove(self) -> None:
        super().remove()
        self._loaded.remove()
        for module in self.module.modules():
            vars(module).pop(_HOOKS, None)

    def _after_loading(self, *_: object) -> None:
        self.changed()

    def _placement(self) -> list[object]:
        return [(parameter.device, parameter.dtype) for parameter in self.module.parameters()]


def _listen(memo: Memo) -> None:
    """Hear of replaced layers and of optimisers' steps, through two hooks that all memos share.

    An adapter can be loaded, fused through `.data` and unloaded between two forwards, and leave no other trace.
    """
    _LISTENERS.add(memo)
    if not _PROCESS_HOOKS:
        _PROCESS_HOOKS.append(register_module_module_registration_hook(_on_replacement))
        _PROCESS_HOOKS.append(register_optimizer_step_post_hook(_on_step))


def _on_replacement(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if (hooks := vars(parent).get(_HOOKS)) and _torch.child_slots(parent).get(name) is not child:
        hooks.changed()


def _on_step(optimiser: torch.optim.Optimizer, *_: object) -> None:
    for group in () if torch.compiler.is_compiling() else optimiser.param_groups:
        for weight in group["params"]:
            if weight in _OPTIMISER_STEPS:
                _OPTIMISER_STEPS[weight] += 1


def signature(module: nn.Module) -> Signature | None:
    """Tells, without reading its weights, that a module still computes what it did.

    It covers the module and its children: their identities, tensors and plain attributes, such as an adapter's scale.
    None if a change could go unseen, or if skipping the call would skip a hook.
    """
    parts = dict(module.named_modules())
    # PEFT's layers merge and unmerge adapters through `.data`, which no version counter sees.
    if is_hooked(module) or any(hasattr(part, "merged_adapters") for part in parts.values()):
        return None
    try:
        return tuple((path, _identity(part), _describe(_attributes(part))) for path, part in parts.items())
    except (_Untrackable, RecursionError):
        return None


class _Untrackable(Exception):
    pass


def _identity(thing: object) -> tuple[int, object]:
    """Equal only for the same living object. An `id` alone passes to another once the first is freed."""
    try:
        return id(thing), weakref.ref(thing)
    except TypeError:
        return id(thing), thing


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        # A subclass, such as a sharded or quantised tensor, keeps its values where these fields do not show them.
        plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
        if not plain or value.is_meta or value.is_inference():
            raise _Untrackable
        storage = _identity(value.untyped_storage())
        if value not in _SAMPLES:
            _SAMPLES[value] = _sample(value)
        writes = write_count(value), _OPTIMISER_STEPS.setdefault(value, 0), _SAMPLES[value]
        return id(value), storage, value.data_ptr(), writes, value.shape, value.stride(), value.dtype
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return [(key, _describe(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        return [_describe(item) for item in value]
    return _identity(value)


def _sample(weight: Tensor) -> str | None:
    """Merging a LoRA or loading an average changes every value, and to read them all is what the cache saves."""
    values = weight.detach().flatten()
    stride = len(values) // _SAMPLE_SIZE | 1  # odd, so that it does not keep to one column
    return None if weight.is_meta else tensor_digest(values[::stride])


def _sample_again() -> None:
    """Once for a forward, whose embedding has to wait for the device anyway."""
    for weight in list(_SAMPLES):
        _SAMPLES[weight] = _sample(weight)


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _NOT_STATE and not name.startswith(OURS)}
