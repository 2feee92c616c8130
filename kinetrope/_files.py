"""Writing files so that a crash or Ctrl-C leaves the old one or the new one, never a part."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def replacing(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """A temporary name to write to, which takes the place of `path` if the block ends well.

    Without `overwrite`, a name that is taken by then is a FileExistsError.
    """
    target = path.resolve() if overwrite else path  # through a link, not over it
    temporary = target.with_name(f".{target.name[:32]}.{secrets.token_hex(8)}.tmp")  # a name has a greatest length
    try:
        temporary.touch()
        # The old file's permissions, or the umask's. Some writers would make the file private.
        mode = (target if target.exists() else temporary).stat().st_mode
        yield temporary
        with temporary.open("r+b") as written:
            os.fsync(written)  # or a power cut could keep the new name and lose its content
        temporary.chmod(mode)
        if overwrite:
            temporary.replace(target)
        else:
            _move_to_free_name(temporary, target)
    except OSError as error:
        if error.filename == str(temporary):  # a name that the user never gave
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, *, overwrite: bool = True) -> None:
    with replacing(path, overwrite=overwrite) as temporary:
        temporary.write_bytes(content)


def write_tensors(path: Path, tensors: dict[str, Any], metadata: dict[str, str] | None = None) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    with replacing(path) as temporary:
        try:
            save_file(tensors, temporary, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error


def to_json(content: Any) -> str:
    return json.dumps(content, indent=1, allow_nan=False) + "\n"


def read_versioned(path: Path, kind: str, version: int, what: str, largest: int = 16 * 2**20) -> dict[str, Any]:
    """One of our JSON files. `what` says what such a file holds."""
    with path.open("rb") as file:
        content = file.read(largest + 1)
    if len(content) > largest:
        raise ValueError(f"{path} is larger than {largest // 2**20} MiB, so it does not hold {what}")
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict) or parsed.get("format") != kind:
        raise ValueError(f"{path} does not hold {what}: its format is not {kind!r}")
    if parsed.get("version") != version:
        raise ValueError(f"{path} has format version {parsed.get('version')!r}, and this Kinetrope reads {version}")
    return parsed


def check_writable(path: Path, overwrite: bool) -> None:
    """To fail before a long run rather than after it."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not an ordinary file: name a file to write")
    if os.path.lexists(path) and not overwrite:
        raise ValueError(f"{path} already exists: choose another name, or pass --force to replace it")
    folder = path.resolve().parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"cannot write {path}: {folder} is not a folder that you can write to")


def _move_to_free_name(source: Path, target: Path) -> None:
    try:
        os.link(source, target)  # which, unlike a rename, fails if the name is taken
    except OSError:  # FAT and some network folders have no links, so there the name is claimed first
        target.touch(exist_ok=False)
        source.replace(target)
