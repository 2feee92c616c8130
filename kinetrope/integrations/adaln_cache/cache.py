"""The memo: each projection's result for each timestep embedding, kept across requests."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kinetrope._checks import check_int
from kinetrope.integrations.adaln_cache.digests import tensor_digest
from kinetrope.integrations.adaln_cache.layout import EMBEDDER, native_module
from kinetrope.integrations.adaln_cache.numerics import is_capturing, settings
from kinetrope.integrations.adaln_cache.schedule import AdaLNSchedule
from kinetrope.integrations.adaln_cache.sidecar import AdaLNSidecar
from kinetrope.integrations.adaln_cache.signature import Signature, signature, version
from kinetrope.integrations.adaln_cache.sources import FilePath
from kinetrope.integrations.adaln_cache.tables import Tables
from kinetrope.integrations.adaln_cache.watching import Watcher
from kinetrope.models.building import Device

if TYPE_CHECKING:
    from kinetrope.integrations.adaln_cache.attachment import Attachment

DEFAULT_BYTES = 256 << 20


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


class AdaLNCache:
    """Reuses projections of a timestep embedding, bit for bit. One serves one model, one forward at a time.

    For diffusers' MiniMax H3, call `attach` or `load_transformer`. In your own model, call `watch` once, and in each
    forward `prepare` and then `project`.

    Args:
        max_bytes: the most that stored results may take; 0 turns the memo off. Nothing is evicted, since a schedule
            longer than the budget would then never hit.
        group: the ranks of a tensor-parallel model. They vote, so that all skip a collective or none does.

    Attributes:
        hits, misses: projections that were, and were not, found among the stored results.
        table_hits: projections read from a sidecar, or from the tables built on attaching.
        nbytes: what the stored results take.
    """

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
        self._watcher: Watcher | None = None
        self._attachment: Attachment | None = None

    @classmethod
    def attach(
        cls,
        target: object,
        *,
        sidecar: FilePath | None = None,
        adapter: FilePath | None = None,
        mode: str | Sequence[str] | None = None,
        num_inference_steps: int | None = None,
        sigmas: Sequence[float] | None = None,
        schedulers: Sequence[Any] | None = None,
        release: bool = False,
        device: Device = None,
        max_bytes: int = DEFAULT_BYTES,
    ) -> "AdaLNCache":
        """Give diffusers' `MiniMaxH3Transformer3DModel`, or its pipeline, a cache. If this raises, nothing changed.

        With only `target`, this is the memo, or returns the cache that it already has. With a run and no sidecar, the
        tables are built from the schedulers. With both, the sidecar must cover the run.

        Args:
            adapter: the file of the adapter that is fused into the weights, if the sidecar was built with one.
            mode: the run's mode, or several of one transformer. By default the sidecar's.
            num_inference_steps, sigmas: the run, as diffusers' `set_timesteps` takes it. By default the sidecar's.
            schedulers: for video and for audio. By default the pipeline's. They are not changed.
            release: free the projections' weights. From then on only the tables' timesteps can be run.
            device: where the model will run, if it is elsewhere now. By default the pipeline's or the model's.
        """
        _require_diffusers("attach")
        from kinetrope.integrations.adaln_cache.attaching import attach

        run = mode, num_inference_steps, sigmas, schedulers
        return attach(cls(max_bytes), target, sidecar, adapter, run, release, device)

    @classmethod
    def load_transformer(
        cls,
        hub_name_or_folder: FilePath,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        revision: str | None = None,
        sidecar: FilePath | None = None,
        adapter: FilePath | None = None,
        mode: str | Sequence[str] | None = None,
        num_inference_steps: int | None = None,
        sigmas: Sequence[float] | None = None,
        schedulers: Sequence[Any] | None = None,
    ) -> nn.Module:
        """diffusers' `MiniMaxH3Transformer3DModel`, as `attach(release=True)` leaves it, without ever holding more.

        With a sidecar, the projections are only hashed, on the host. Without one, they pass through the device one at a
        time. `device` is where the model will run. `dtype` is bfloat16 by default; the layers that diffusers keeps in
        float32 stay so.
        """
        _require_diffusers("load_transformer")
        from kinetrope.integrations.adaln_cache.loading import load_transformer

        run = mode, num_inference_steps, sigmas, schedulers
        return load_transformer(cls(), hub_name_or_folder, sidecar, adapter, run, device, dtype, revision)

    def detach(self) -> None:
        """Undo `attach` or `watch`, and clear. A model whose projections were released cannot do without its cache."""
        if self._attachment is not None:
            self._attachment.remove()
        if self._watcher is not None:
            self._watcher.stop()
        self._attachment = self._watcher = None
        self.clear()

    def watch(self, model: nn.Module) -> None:
        """Clear whenever `model` is moved or cast, has weights loaded, or has a layer replaced, as by an adapter."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        if self._watcher is None:
            self._watcher = Watcher(model, self.clear)
        elif self._watcher.model is not model:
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
        if not isinstance(embedding, Tensor):
            raise TypeError(f"embedding must be a tensor, got {type(embedding).__name__}")
        self._prepared = None
        if self._is_bypassed(embedding):
            return
        self._prepared = _Prepared(embedding, version(embedding), tensor_digest(embedding))
        if self._precomputed and (changed := self._precomputed.tables.environment_change(embedding.device)):
            self._precomputed = None
            warnings.warn(f"the AdaLN tables are dropped, and the projections are computed: {changed}", stacklevel=2)

    def project(
        self, name: str, module: nn.Module, embedding: Tensor, compute: Callable[[], Tensor] | None = None
    ) -> Tensor:
        """`compute()`, by default `module(embedding)`, or what it gave before. Do not write to the result.

        `compute` may depend only on `name`, `module` and `embedding`. Writes to a weight's `.data` are not seen, so
        call `clear` after them.
        """
        compute = compute or (lambda: module(embedding))
        if torch.compiler.is_compiling() or self._is_bypassed(embedding):
            return compute()
        prepared = self._prepared
        if prepared is None or embedding is not prepared.embedding or version(embedding) != prepared.version:
            return compute()

        key, current = (prepared.digest, name, settings(embedding.device)), signature(module)
        stored = self._stored.get(key)
        fresh = stored is not None and stored.signature == current and version(stored.value) == stored.version
        if self._all_ranks(fresh, embedding.device):
            self.hits += 1
            return self._stored[key].value

        self.misses += 1
        if stored is not None:
            self.nbytes -= self._stored.pop(key).value.nbytes
        if current is None:
            return compute()
        value = self._read_tables(prepared, name, current)
        value = compute() if value is None else value
        if not isinstance(value, Tensor):
            raise TypeError(f"the projection {name} must return one tensor, got {type(value).__name__}")
        if self.nbytes + value.nbytes <= self._max_bytes:
            with torch.inference_mode(False):  # for a version counter, which shows a caller's write
                copy = value.detach().clone()
            self._stored[key] = _Stored(current, copy, version(copy))
            self.nbytes += copy.nbytes
        return value

    def clear(self) -> None:
        """Drop every result and the sidecar. The counts stay, and so do the tables of released projections."""
        self._stored, self.nbytes, self._prepared, self._precomputed = {}, 0, None, None

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts cleared, since signatures speak of the first model's tensors."""
        return vars(self) | {"_stored": {}, "nbytes": 0, "_prepared": None, "_precomputed": None}

    def _use(self, tables: Tables, model: nn.Module, sidecar: AdaLNSidecar | None) -> None:
        self.watch(model)
        self.clear()
        named = ((native_module(path), module) for path, module in model.named_modules())
        signatures = {name: signature(module) for name, module in named if name and name not in EMBEDDER}
        self._precomputed = _Precomputed(tables, signatures, sidecar)

    def _is_bypassed(self, embedding: Tensor) -> bool:
        if torch.is_grad_enabled() or not self._max_bytes or type(embedding) is not Tensor or embedding.is_meta:
            return True
        return is_capturing(embedding.device)

    def _all_ranks(self, agree: bool, device: torch.device) -> bool:
        if self._group is None:
            return agree
        votes = torch.tensor([int(agree)], device=device)
        dist.all_reduce(votes, dist.ReduceOp.MIN, self._group)
        return bool(votes)

    def _read_tables(self, prepared: _Prepared, name: str, current: Signature) -> Tensor | None:
        if self._precomputed is None or self._precomputed.signatures.get(name) != current:
            return None
        tables, device = self._precomputed.tables, prepared.embedding.device
        place = tables.find(prepared.digest)
        if place is None or torch.is_autocast_enabled(device.type) or tables.environment_change(device):
            return None
        self.table_hits += 1
        return tables.rows(place, name).to(device, copy=True)


def _require_diffusers(method: str) -> None:
    try:
        from diffusers import MiniMaxH3Transformer3DModel  # noqa: F401
    except ImportError as error:
        raise ImportError(f"AdaLNCache.{method} needs diffusers 0.43 or later: pip install -U diffusers") from error
