"""The file of precomputed modulation: vllm-omni's format 4. It is checked a little at a time, and never overwritten."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from kinetrope._checks import check_choice, check_type
from kinetrope._files import check_writable, replacing
from kinetrope.integrations.adaln_cache import layout, tables
from kinetrope.integrations.adaln_cache.layout import Architecture, FilePath, StoredTransformer, WeightSource, form_of
from kinetrope.integrations.adaln_cache.schedule import VARIANTS, AdaLNSchedule, Variant
from kinetrope.integrations.adaln_cache.tables import CHUNK_BYTES, Progress, Tables, differences, tensor_digest
from kinetrope.models.building import Device, placement

FORMAT_VERSION = "4"

_DTYPE_CODES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int64: "I64"}

_Digest = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Manifest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a sidecar says of itself. `weights` and `payload` hold a digest for each tensor."""

    architecture: Architecture
    model_variant: Variant
    schedule: AdaLNSchedule
    adapter_sha256: _Digest | None
    weights: dict[str, _Digest]
    payload: dict[str, _Digest]
    math: dict[str, Any]

    def check_architecture(self, wanted: Architecture) -> None:
        if changed := differences(asdict(self.architecture), asdict(wanted), "in the model"):
            raise ValueError(f"it is for another architecture: {changed}")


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
        self.path = Path(os.path.expanduser(path))
        with self._refusing():
            self._manifest = _check_file(self.path, architecture, variant)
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
        return msgspec.to_builtins(self._manifest)

    @classmethod
    def build(
        cls,
        weights: WeightSource,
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
            weights: a folder or hub name; or, with `config`, a state dict, which may read each tensor on demand.
            device: the kind that will run the model. Another rounds differently, and refuses the file.
            adapter: the file of an adapter that is already fused into `weights`. Only its digest is taken.
            progress: called with each finished projection's name, and the number of projections.
        """
        check_type("schedule", schedule, AdaLNSchedule, "be an AdaLNSchedule")
        device, out = _device(device), Path(os.path.expanduser(out))
        if os.path.lexists(out):  # to fail before a long build rather than after it
            raise _taken(out)
        check_writable(out, overwrite=False)
        adapter_digest, math, plans = _file_digest(adapter), tables.environment(device), schedule.plans()
        if isinstance(weights, str | os.PathLike):
            transformer = StoredTransformer(weights, schedule.variant, revision)
            architecture, weights = transformer.architecture, transformer.tensors
        else:
            architecture = Architecture.from_config({} if config is None else config)
        payload, digests = tables.build_payload(weights, architecture, plans, device, progress)
        if _file_digest(adapter) != adapter_digest:
            raise ValueError(f"{adapter} changed during the build, so nothing was written")
        if changed := differences(math, tables.environment(device), "now"):
            raise ValueError(f"torch's settings changed during the build, so nothing was written: {changed}")
        results = {name: tensor_digest(tensor) for name, tensor in payload.items()}
        manifest = Manifest(architecture, schedule.variant, schedule, adapter_digest, digests, results, math)
        _publish(out, payload, manifest)
        return cls(out)

    def load(
        self,
        weights: WeightSource | StoredTransformer,
        *,
        device: Device = None,
        adapter: FilePath | None = None,
        revision: str | None = None,
    ) -> "AdaLNSidecar":
        """Check the adapter, the device and every input weight, and then put the tables on the device.

        `weights` is a folder or hub name, or a state dict.
        """
        with self._refusing():
            if self._tables is not None:
                raise ValueError("weights came after loading had finished: open it again to check others")
            device = _device(device)
            self._check_adapter(adapter)
            self._check_machine(device)  # first, since the weights take a minute to hash
            self._check_weights(weights, revision)
            architecture, plans = self._manifest.architecture, self.schedule.plans()
            with tables.plain_maths(device):
                payload = tables.empty_results(architecture.payload(plans), plans, device)
                _read_payload(self.path, self._manifest, payload)  # checked again: the file may have changed
                self._tables = Tables(architecture, plans, payload)
        return self

    def check_request(self, schedule: AdaLNSchedule) -> None:
        """Refuse a request whose contract differs in any field, even if its plans are the same."""
        check_type("schedule", schedule, AdaLNSchedule, "be an AdaLNSchedule")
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
        check_type("timesteps", timesteps, Tensor, "be a tensor")
        if timesteps.dtype != torch.float32 or not timesteps.numel():
            raise ValueError(f"timesteps must be float32 and not empty, got {form_of(timesteps)}")
        plan = tuple(timesteps.flatten().tolist())
        if plan not in self._tables.plans:
            raise ValueError(
                f"timesteps {list(plan)!s:.200} are not a plan of {self.path}: it takes all of one step's distinct "
                f"timesteps, ascending, as `schedule.plans()` gives them for {self.schedule}"
            )
        place, architecture = self._tables.plans.index(plan), self._manifest.architecture
        *blocks, final = (self._tables.rows(place, name) for name in architecture.projections())
        vectors = [rows.view(-1, layout.BLOCK_VECTORS, architecture.hidden_size).unbind(1) for rows in blocks]
        return vectors, final.chunk(layout.FINAL_VECTORS, -1)

    def _check_adapter(self, adapter: FilePath | None) -> None:
        stored, active = self._manifest.adapter_sha256, _file_digest(adapter)
        if stored == active:
            return
        if active is None:
            raise ValueError(f"it was built with the adapter of SHA-256 {stored}, and no adapter file was given")
        built = "without an adapter" if stored is None else f"with the adapter of SHA-256 {stored}"
        raise ValueError(f"it was built {built}, and {adapter} has SHA-256 {active}")

    def _check_machine(self, device: torch.device) -> None:
        if changed := differences(self._manifest.math, tables.environment(device), "here"):
            raise ValueError(f"it was built in another numerical environment, so build it again here: {changed}")

    def _check_weights(
        self, weights: WeightSource | StoredTransformer, revision: str | None, progress: Progress | None = None
    ) -> None:
        manifest = self._manifest
        if isinstance(weights, str | os.PathLike):
            weights = StoredTransformer(weights, manifest.model_variant, revision)
        if isinstance(weights, StoredTransformer):
            manifest.check_architecture(weights.architecture)
            weights = weights.tensors
        read = layout.input_reader(weights, manifest.architecture)
        for name, digest in sorted(manifest.weights.items()):
            if tensor_digest(read(name)) != digest:
                raise ValueError(f"it was built from other weights: {name} has another digest")
            if progress:
                progress(name, len(manifest.weights))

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
        # Opened here, since a damaged or foreign checkpoint is an error, and no verdict on the sidecar.
        transformer = StoredTransformer(checkpoint, sidecar._manifest.model_variant, revision)
        checks["weights"] = lambda: sidecar._check_weights(transformer, revision, progress)
    found: dict[str, str | None] = dict.fromkeys(checks)
    for subject, check in checks.items():
        try:
            check()
        except ValueError as error:
            found[subject] = str(error)
    return found


def _device(device: Device) -> torch.device:
    device, _ = placement(device, None)
    check_choice("the type of device", device.type, ("cpu", "cuda"))
    return device


def _file_digest(path: FilePath | None) -> str | None:
    if path is None:
        return None
    with Path(os.path.expanduser(path)).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _check_file(path: Path, architecture: Architecture | None, variant: str | None) -> Manifest:
    """Every check that needs no weights, in the format's order. The last two arguments are the model's."""
    with _opened(path) as file:
        manifest = _decode_manifest(file.metadata() or {})
    if architecture is not None:
        manifest.check_architecture(architecture)
    if variant not in (None, manifest.model_variant):
        raise ValueError(f"it is for the {manifest.model_variant} variant, and the model is {variant}")
    if manifest.schedule.variant != manifest.model_variant:
        raise ValueError(f"its mode {manifest.schedule.mode} does not belong to its variant {manifest.model_variant}")

    _check_keys("its list of weights", manifest.weights, manifest.architecture.inputs())
    plans = manifest.schedule.plans()
    _read_payload(path, manifest, manifest.architecture.payload(plans))
    for name, expected in tables.plan_tensors(plans).items():
        if tensor_digest(expected) != manifest.payload[name]:
            raise ValueError(f"its {name} is not what its schedule gives")
    return manifest


def _decode_manifest(metadata: Mapping[str, str]) -> Manifest:
    if "format_version" not in metadata:
        raise ValueError("it has no format_version, so it is not an AdaLN sidecar")
    if metadata["format_version"] != FORMAT_VERSION:
        raise ValueError(f"its format_version is {metadata['format_version']!r:.40}, and only '4' can be read")
    if "manifest" not in metadata:
        raise ValueError("it has no manifest")
    try:
        values = json.loads(metadata["manifest"])  # msgspec's own parser refuses NaN, which Python's writers allow
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its manifest is not JSON: {error}") from None
    try:
        manifest = msgspec.convert(values, Manifest)
    except msgspec.ValidationError as error:
        raise ValueError(f"its manifest is invalid: {error!s:.200}") from None
    # msgspec gives a dataclass its defaults and skips unknown keys. The format allows neither.
    _check_keys("its architecture", values["architecture"], asdict(manifest.architecture))
    _check_keys("its schedule", values["schedule"], asdict(manifest.schedule))
    return manifest


def _check_keys(what: str, found: Collection[str], expected: Collection[str]) -> None:
    if missing := [key for key in expected if key not in found]:
        raise ValueError(f"{what} lacks {layout.some(missing)}")
    if extra := [f"{key!r:.80}" for key in found if key not in expected]:
        raise ValueError(f"{what} has an unexpected {layout.some(extra)}")


def _read_payload(path: Path, manifest: Manifest, payload: Mapping[str, Tensor]) -> None:
    """Check the five tensors against the manifest, and copy them into `payload`, which may be on the meta device."""
    _check_keys("its manifest's payload", manifest.payload, payload)
    with _opened(path) as file:
        order = file.offset_keys()
        _check_keys("its list of tensors", order, payload)
        for name, tensor in payload.items():
            code, shape = file.get_slice(name).get_dtype(), file.get_slice(name).get_shape()
            if (code, shape) != (_DTYPE_CODES[tensor.dtype], list(tensor.shape)):
                raise ValueError(f"its {name} must be {form_of(tensor)} for its schedule and sizes, got {code} {shape}")

    # safetensors would read a tensor whole, even for a slice, or map it, and crash if the file then shrank.
    buffer = memoryview(bytearray(CHUNK_BYTES))
    with path.open("rb") as file:
        # It has checked that the tensors adjoin, and end with the file.
        file.seek(-sum(tensor.nbytes for tensor in payload.values()), os.SEEK_END)
        for name in order:
            digest = tables.start_digest(payload[name])
            for part in payload[name].view(-1).split(CHUNK_BYTES // payload[name].itemsize):
                chunk = buffer[: part.nbytes]
                if file.readinto(chunk) != len(chunk):
                    raise ValueError("it is cut short")
                digest.update(chunk)
                part.copy_(tables.finite(torch.frombuffer(chunk, dtype=part.dtype), f"its {name} holds"))
            if digest.hexdigest() != manifest.payload[name]:
                raise ValueError(f"its {name} does not match its digest, so the file was damaged or altered")


def _opened(path: Path) -> safe_open:
    if path.exists() and not path.is_file():
        raise ValueError("it is not an ordinary file")
    path.open("rb").close()  # for the system's own words, if it is missing or private
    try:
        return safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise ValueError("it is cut short, or is not a safetensors file") from error


def _publish(path: Path, payload: dict[str, Tensor], manifest: Manifest) -> None:
    """`path` appears whole and checked, or not at all."""
    metadata = {"format_version": FORMAT_VERSION, "manifest": tables.canonical_json(msgspec.to_builtins(manifest))}
    try:
        with replacing(path, overwrite=False) as temporary:
            save_file(payload, temporary, metadata)
            _check_file(temporary, manifest.architecture, manifest.model_variant)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    except FileExistsError:
        raise _taken(path) from None


def _taken(path: Path) -> FileExistsError:
    return FileExistsError(
        f"{path} already exists, and a sidecar is never overwritten: choose another name, or delete it"
    )
