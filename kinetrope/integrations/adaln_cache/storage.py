"""A sidecar's bytes: checking them a little at a time, and publishing them without overwriting."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from kinetrope._files import check_writable
from kinetrope.integrations.adaln_cache.building import plan_tensors
from kinetrope.integrations.adaln_cache.digests import CHUNK_BYTES, is_finite, start_digest, tensor_digest
from kinetrope.integrations.adaln_cache.layout import Architecture, Entry
from kinetrope.integrations.adaln_cache.manifest import Manifest, parse_manifest

_DTYPE_CODES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int64: "I64"}


def check_file(path: Path, architecture: Architecture | None, variant: str | None) -> Manifest:
    """Every check that needs no weights. It holds `CHUNK_BYTES` of the file at a time."""
    with _opened(path) as file:
        manifest = parse_manifest(file.metadata() or {}, file.keys(), architecture, variant)
    read_payload(path, manifest, {})
    for name, expected in plan_tensors(manifest.schedule.plans()).items():
        if tensor_digest(expected) != manifest.payload[name]:
            raise ValueError(f"its {name} is not what its schedule gives")
    return manifest


def read_payload(path: Path, manifest: Manifest, into: Mapping[str, Tensor]) -> None:
    """Check all five tensors against the manifest, and copy those named in `into`."""
    entries = manifest.architecture.payload(manifest.schedule.plans())
    with _opened(path) as file:
        stored = {name: file.get_slice(name) for name in file.keys()}
        for name, entry in entries.items():
            found = (stored[name].get_dtype(), stored[name].get_shape()) if name in stored else ("absent", [])
            if found != (_DTYPE_CODES[entry.dtype], list(entry.shape)):
                raise ValueError(f"its {name} must be {entry} for its schedule and sizes, got {found[0]} {found[1]}")
    for name, entry in entries.items():
        digest, finite, done = start_digest(entry), True, 0
        for chunk in _read_chunks(path, name, entry):
            digest.update(chunk)
            values = torch.frombuffer(chunk, dtype=entry.dtype)
            finite = finite and is_finite(values)
            if name in into:
                into[name].view(-1)[done : done + len(values)] = values
            done += len(values)
        if not finite:
            raise ValueError(f"its {name} holds values that are not finite")
        if digest.hexdigest() != manifest.payload[name]:
            raise ValueError(f"its {name} does not match its digest, so the file was damaged or altered")


def check_publishable(path: Path) -> None:
    """To fail before a long build rather than after it."""
    if os.path.lexists(path):
        raise FileExistsError(_taken(path))
    check_writable(path, overwrite=False)
    with _temporary(path) as first, _temporary(path) as second:
        first.touch()
        try:
            os.link(first, second)
        except OSError as error:
            raise OSError(f"cannot write {path}: its folder takes no hard links. Build elsewhere, and copy") from error


def publish(path: Path, payload: dict[str, Tensor], manifest: Manifest) -> None:
    """`path` appears whole and checked, or not at all. A link, unlike a rename, fails if the name is taken."""
    with _temporary(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # the umask's: safetensors makes its files private
        try:
            save_file(payload, temporary, manifest.metadata())
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        temporary.chmod(mode)
        with temporary.open("r+b") as written:
            os.fsync(written)
        check_file(temporary, manifest.architecture, manifest.model_variant)
        try:
            os.link(temporary, path)
        except FileExistsError:
            raise FileExistsError(_taken(path)) from None


def _taken(path: Path) -> str:
    return f"{path} already exists, and a sidecar is never overwritten: choose another name, or delete it"


@contextmanager
def _temporary(path: Path) -> Iterator[Path]:
    temporary = path.with_name(f".adaln-{secrets.token_hex(8)}.tmp")
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _opened(path: Path) -> safe_open:
    if path.exists() and not path.is_file():
        raise ValueError("it is not an ordinary file")
    path.open("rb").close()  # for the system's own words, if it is missing or private
    try:
        return safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise ValueError("it is cut short, or is not a safetensors file") from error


def _read_chunks(path: Path, name: str, entry: Entry) -> Iterator[memoryview]:
    """safetensors has checked the offsets, but reads a tensor whole."""
    buffer = memoryview(bytearray(min(CHUNK_BYTES, entry.nbytes)))
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        file.seek(header[name]["data_offsets"][0], os.SEEK_CUR)
        for done in range(0, entry.nbytes, CHUNK_BYTES):
            chunk = buffer[: entry.nbytes - done]
            if file.readinto(chunk) != len(chunk):
                raise ValueError("it is cut short")
            yield chunk
