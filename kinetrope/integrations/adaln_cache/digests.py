"""The SHA-256 digests of format 4."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kinetrope.integrations.adaln_cache.layout import Entry

CHUNK_BYTES = 4 << 20


def canonical_json(content: Any) -> str:
    return json.dumps(content, sort_keys=True, separators=(",", ":"), allow_nan=False)


def start_digest(entry: Entry) -> "hashlib._Hash":
    """To be followed by the tensor's bytes, in row-major order."""
    return hashlib.sha256(canonical_json([str(entry.dtype), list(entry.shape)]).encode())


def tensor_digest(tensor: Tensor) -> str:
    digest = start_digest(Entry(tensor.dtype, tuple(tensor.shape)))
    for chunk in _chunks(tensor):
        digest.update(chunk.cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def file_digest(path: str | os.PathLike[str] | None) -> str | None:
    if path is None:
        return None
    with Path(path).expanduser().open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_finite(tensor: Tensor) -> bool:
    # The extremes carry any NaN, and need no mask as large as the tensor.
    return bool(torch.stack(tensor.detach().aminmax()).isfinite().all())


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """So that a tensor on a GPU is never copied to the host whole."""
    flat = tensor.detach().contiguous().view(-1)
    return iter(flat.as_strided(flat.shape, (1,)).split(CHUNK_BYTES // tensor.itemsize))
