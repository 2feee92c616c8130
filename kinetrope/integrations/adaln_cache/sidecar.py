"""The file of precomputed modulation: vllm-omni's format 4."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kinetrope._checks import check_choice
from kinetrope.integrations.adaln_cache import storage
from kinetrope.integrations.adaln_cache.building import (
    Progress,
    build_payload,
    check_payload_fits,
    empty_results,
    plain_maths,
)
from kinetrope.integrations.adaln_cache.digests import file_digest, tensor_digest
from kinetrope.integrations.adaln_cache.layout import (
    BLOCK_VECTORS,
    FINAL_VECTORS,
    Architecture,
    Entry,
    native_name,
    some,
)
from kinetrope.integrations.adaln_cache.manifest import Manifest, check_architecture
from kinetrope.integrations.adaln_cache.numerics import differences, environment
from kinetrope.integrations.adaln_cache.schedule import VARIANTS, AdaLNSchedule
from kinetrope.integrations.adaln_cache.sources import FilePath, Transformer, Weights, as_stream
from kinetrope.integrations.adaln_cache.tables import Tables
from kinetrope.models.building import Device, placement


class AdaLNSidecar:
    """Every projection's results for one schedule, one set of weights and one numerical environment.

    Opening checks the whole file but keeps none of it. `load` checks the weights and the machine, and then `lookup`
    works. A refusal is a ValueError that names the cause.

    Args:
        config: the model's, under native keys or diffusers'. With it, a file of other sizes is refused at once.
        variant: the model's, "fl2va" or "ref2va", likewise.
    """

    def __init__(self, path: FilePath, *, config: Mapping[str, Any] | None = None, variant: str | None = None) -> None:
        check_choice("variant", variant, (None, *VARIANTS))
        architecture = None if config is None else Architecture.from_config(config)
        self.path = Path(path).expanduser()
        with self._refusing():
            self._manifest = storage.check_file(self.path, architecture, variant)
        self._tables: Tables | None = None

    def __fspath__(self) -> str:
        """So that it can be passed wherever its path can."""
        return os.fspath(self.path)

    @property
    def schedule(self) -> AdaLNSchedule:
        return self._manifest.schedule

    @property
    def manifest(self) -> dict[str, Any]:
        """A copy of what the file says of itself."""
        return asdict(self._manifest)

    @classmethod
    def build(
        cls,
        weights: Weights,
        out: FilePath,
        schedule: AdaLNSchedule,
        *,
        device: Device = None,
        adapter: FilePath | None = None,
        config: Mapping[str, Any] | None = None,
        revision: str | None = None,
        progress: Progress | None = None,
    ) -> "AdaLNSidecar":
        """Write `out`, which must not exist, holding one projection in memory at a time.

        Args:
            weights: a folder or hub name; or, with `config`, a state dict or pairs of name and tensor. Pairs hold only
                the cache's inputs: the time embedder's first, and each bias beside its weight.
            device: the kind that will run the model. Another rounds differently, and refuses the file.
            adapter: the file of an adapter that is already fused into `weights`. Only its digest is taken.
            progress: called with each finished projection's name, and the number of projections.
        """
        _check_is_schedule(schedule)
        device, out = _device(device), Path(out).expanduser()
        storage.check_publishable(out)
        adapter_digest, math, plans = file_digest(adapter), environment(device), schedule.plans()
        if isinstance(weights, str | os.PathLike):
            transformer = Transformer(weights, schedule.variant, revision)
            architecture, stream = transformer.architecture, transformer.inputs()
        else:
            architecture, stream = Architecture.from_config({} if config is None else config), as_stream(weights)
        payload, digests = build_payload(stream, architecture, plans, device, progress)
        if file_digest(adapter) != adapter_digest:
            raise ValueError(f"{adapter} changed during the build, so nothing was written")
        if changed := differences(math, environment(device), "now"):
            raise ValueError(f"torch's settings changed during the build, so nothing was written: {changed}")
        results = {name: tensor_digest(tensor) for name, tensor in payload.items()}
        manifest = Manifest(architecture, schedule.variant, schedule, adapter_digest, digests, results, math)
        storage.publish(out, payload, manifest)
        return cls(out)

    def load(
        self, weights: Weights, *, device: Device = None, adapter: FilePath | None = None, revision: str | None = None
    ) -> "AdaLNSidecar":
        """Check the adapter, the device and every input weight, and then put the tables on the device.

        `weights` is as for `build`, but in any order, and other names are ignored.
        """
        with self._refusing():
            if self._tables is not None:
                raise ValueError("weights came after loading had finished: open it again to check others")
            device = _device(device)
            self._check_adapter(adapter)
            self._check_machine(device)  # first, since the weights take a minute to hash
            self._check_weights(weights, revision)
            self._tables = self._read_tables(device)
        return self

    def check_request(self, schedule: AdaLNSchedule) -> None:
        """Refuse a request whose contract differs in any field, even if its plans are the same."""
        _check_is_schedule(schedule)
        with self._refusing():
            if changed := differences(asdict(self.schedule), asdict(schedule), "in the request"):
                raise ValueError(f"it is for another schedule: {changed}")

    def lookup(self, timesteps: Tensor) -> tuple[list[tuple[Tensor, ...]], tuple[Tensor, ...]]:
        """The tables for one forward's M distinct float32 timesteps, ascending. They are views: do not write to them.

        Returns:
            For each block, shift, scale and gate for attention and then for the MLP, each `[3M,H]` with row
            `3 * timestep + modality`; and the final layer's shift and scale, each `[M,H]`.
        """
        if self._tables is None:
            raise RuntimeError(f"{self.path} has not been checked against the weights: call load() before lookup()")
        if not isinstance(timesteps, Tensor):
            raise TypeError(f"timesteps must be a tensor, got {type(timesteps).__name__}")
        if timesteps.dtype != torch.float32 or not timesteps.numel():
            found = Entry(timesteps.dtype, tuple(timesteps.shape))
            raise ValueError(f"timesteps must be float32 and not empty, got {found}")
        plan = tuple(timesteps.flatten().tolist())
        if plan not in self._tables.plans:
            raise ValueError(
                f"timesteps {list(plan)!s:.200} are not a plan of {self.path}: it takes all of one step's distinct "
                f"timesteps, ascending, as `schedule.plans()` gives them for {self.schedule}"
            )
        place, architecture = self._tables.plans.index(plan), self._manifest.architecture
        *blocks, final = (self._tables.rows(place, name) for name in architecture.projections())
        width = architecture.hidden_size
        return [rows.view(-1, BLOCK_VECTORS, width).unbind(1) for rows in blocks], final.chunk(FINAL_VECTORS, -1)

    def _check_adapter(self, adapter: FilePath | None) -> None:
        stored, active = self._manifest.adapter_sha256, file_digest(adapter)
        if stored == active:
            return
        if active is None:
            raise ValueError(f"it was built with the adapter of SHA-256 {stored}, and no adapter file was given")
        built = "without an adapter" if stored is None else f"with the adapter of SHA-256 {stored}"
        raise ValueError(f"it was built {built}, and {adapter} has SHA-256 {active}")

    def _check_machine(self, device: torch.device) -> None:
        if changed := differences(self._manifest.math, environment(device), "here"):
            raise ValueError(f"it was built in another numerical environment, so build it again here: {changed}")

    def _check_weights(
        self, weights: Weights | Transformer, revision: str | None, progress: Progress | None = None
    ) -> None:
        manifest, seen = self._manifest, set()
        if isinstance(weights, str | os.PathLike):
            weights = Transformer(weights, manifest.model_variant, revision)
        if isinstance(weights, Transformer):
            architecture, weights = weights.architecture, weights.inputs()  # which refuses another model first
            check_architecture(manifest.architecture, architecture)
        expected = manifest.architecture.inputs()
        for given, tensor in as_stream(weights):
            if name := native_name(given):
                if name not in expected:
                    raise ValueError(f"it is for another architecture: it has no {given}")
                if name in seen:
                    raise ValueError(f"{given} came twice")
                if (found := Entry(tensor.dtype, tuple(tensor.shape))) != expected[name]:
                    raise ValueError(f"it was built from other weights: {given} is {found}, not {expected[name]}")
                if tensor_digest(tensor) != manifest.weights[name]:
                    raise ValueError(f"it was built from other weights: {given} has another digest")
                seen.add(name)
                if progress:
                    progress(name, len(expected))
            del tensor  # or it would outlive the reading of the next one
        if missing := [name for name in expected if name not in seen]:
            raise ValueError(f"the weights lack {some(missing)}")

    def _read_tables(self, device: torch.device) -> Tables:
        architecture, plans = self._manifest.architecture, self.schedule.plans()
        entries = architecture.payload(plans)
        check_payload_fits(entries, device)
        with plain_maths(device):
            payload = empty_results(entries, device)
            storage.read_payload(self.path, self._manifest, payload)  # checked again: the file may have changed
            embeddings = [rows[: len(plan)] for rows, plan in zip(payload["time_embeddings"], plans, strict=True)]
            return Tables(architecture, plans, embeddings, payload["block_params"], payload["final_params"])

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"cannot use the sidecar {self.path}: {error}") from error.__cause__


def misfits(
    sidecar: AdaLNSidecar,
    device: torch.device,
    checkpoint: FilePath | None,
    adapter: FilePath | None,
    revision: str | None,
    progress: Progress,
) -> dict[str, str | None]:
    """What `load` would object to, for the machine and for whichever of the others is given. None where it fits."""
    checks = {"machine": lambda: sidecar._check_machine(device)}
    if checkpoint is not None or adapter is not None:
        checks["adapter"] = lambda: sidecar._check_adapter(adapter)
    if checkpoint is not None:
        transformer = Transformer(checkpoint, sidecar._manifest.model_variant, revision)
        transformer.inputs()  # a damaged or foreign checkpoint is an error, and no verdict on the sidecar
        checks["weights"] = lambda: sidecar._check_weights(transformer, revision, progress)
    found: dict[str, str | None] = dict.fromkeys(checks)
    for subject, check in checks.items():
        try:
            check()
        except ValueError as error:
            found[subject] = str(error)
    return found


def _check_is_schedule(schedule: object) -> None:
    if not isinstance(schedule, AdaLNSchedule):
        raise TypeError(f"schedule must be an AdaLNSchedule, got {type(schedule).__name__}")


def _device(device: Device) -> torch.device:
    device, _ = placement(device, None)
    check_choice("the type of device", device.type, ("cpu", "cuda"))
    return device
