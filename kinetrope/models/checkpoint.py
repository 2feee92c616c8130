"""Reading published checkpoints as they are, from a folder or the Hugging Face hub."""

import json
import os
import pickle
import struct
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch
import yaml
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from kinetrope.models.quantized import fill, named_weights
from kinetrope.models.scales import dequantised, find_scales, marker_of
from kinetrope.ops import Quantized

MAX_CONFIG_BYTES = 1 << 20
MAX_INDEX_BYTES = 64 << 20  # an index has a line per tensor, and a mixture of experts has some 100,000
_PICKLES = (".pth", ".pt")

Source = str | os.PathLike[str]  # a name on the hub, or a folder


class Checkpoint:
    """The files of one model. `revision` is a branch, tag or commit on the hub; a folder has none."""

    def __init__(self, hub_name_or_folder: Source, revision: str | None = None) -> None:
        self.name = os.fspath(hub_name_or_folder)
        self.revision = revision
        folder = Path(os.path.expanduser(self.name))
        self._folder, self.is_folder = folder, bool(self.name) and folder.is_dir()
        if folder.is_file():
            raise NotADirectoryError(f"{self.name} is a file: name the folder that holds it")
        has_an_owner = self.name.count("/") == 1 and self.name[0].isalnum() and not self.name.endswith("/")
        if not self.is_folder and not (isinstance(hub_name_or_folder, str) and has_an_owner):
            raise FileNotFoundError(f"there is no folder {self.name!r} (a name on the hub looks like owner/model)")

    def holds(self, filename: str) -> bool:
        """Whether it is a folder with this file."""
        return self.is_folder and (self._folder / filename).is_file()

    def config(self, filename: str) -> dict[str, Any]:
        """The mapping in a JSON or YAML file of at most `MAX_CONFIG_BYTES`."""
        return _read_mapping(self.path(filename), MAX_CONFIG_BYTES)

    def tensors(self, *filenames: str, keys: Sequence[str] = ()) -> "Tensors":
        """The tensors of the first of these files that exists, by default `model.safetensors`.

        That is a safetensors file, the shards that its `.index.json` lists, or a file of `torch.save`. A shard is
        downloaded and opened when one of its tensors is first asked for. If a saved dict has any of `keys`, the tensors
        are those under the first. An FP8 weight comes multiplied by its scale, which is not listed.
        """
        errors = []
        for filename in filenames or ["model.safetensors"]:
            for stored in [filename] if filename.endswith(_PICKLES) else [filename, f"{filename}.index.json"]:
                try:
                    return self._open(stored, keys)
                except (FileNotFoundError, ConnectionError) as error:  # a later one may be in the hub's cache
                    errors.append(error)
        errors.sort(key=lambda error: isinstance(error, FileNotFoundError))
        if filenames[1:] and str(errors[0]).endswith(f"has no {filenames[0]}"):
            raise FileNotFoundError(f"{errors[0]}, nor {' or '.join(filenames[1:])}")
        raise errors[0]

    def first_folder(self, *folders: str) -> str:
        """The first of these that has a `config.json`, or else the top, which is "". The others end in a slash."""
        for folder in folders:
            with suppress(FileNotFoundError):
                self.path(f"{folder}config.json")
                return folder
        return ""

    def path(self, filename: str) -> Path:
        """Where one of the files is on disk, after downloading it if need be."""
        # Judged by name, since the hub's cache is made of links that do lead elsewhere. Windows' rules cover POSIX's.
        relative = PureWindowsPath(filename)
        if relative.anchor or ".." in relative.parts:
            raise ValueError(f"{self.name} refers to {filename}, which is outside the checkpoint's folder")
        if not self.is_folder:
            return _download(self.name, filename, self.revision)
        if not self.holds(filename):
            raise FileNotFoundError(f"{self.name} has no {filename}")
        return self._folder / filename

    def _open(self, filename: str, keys: Sequence[str]) -> "Tensors":
        path = self.path(filename)
        if not filename.endswith(".index.json"):
            file = _Pickle(path, keys) if filename.endswith(_PICKLES) else _Safetensors(path)
            return Tensors(file.shapes, lambda name: file)
        shard_of = _read_mapping(path, MAX_INDEX_BYTES).get("weight_map")
        if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
            raise ValueError(f"{path} has no weight_map from tensor names to file names")
        opened = cache(lambda shard: _Safetensors(self.path((Path(filename).parent / shard).as_posix())))

        def file_of(name: str) -> _Safetensors:
            file = opened(shard_of[name])
            if name not in file.shapes:
                raise ValueError(f"{path} puts {name} in {shard_of[name]}, which does not hold it")
            return file

        return Tensors(shard_of, file_of)


class Share(NamedTuple):
    """One rank's part of a tensor whose axis `dim` stacks `blocks` of `size`: from `start` to `stop` in each."""

    dim: int
    size: int
    start: int
    stop: int
    blocks: int = 1

    def of(self, whole: Tensor) -> Tensor:
        """A copy, which does not keep the whole alive."""
        blocks = whole.split(self.size, self.dim)
        return torch.cat([block.narrow(self.dim, self.start, self.stop - self.start) for block in blocks], self.dim)


class Tensors(Mapping[str, Tensor]):
    """CPU tensors by name, each read when asked for. `in`, `len` and iteration read none."""

    def __init__(self, stored: Collection[str], file_of: Callable[[str], "_Safetensors | _Pickle"]) -> None:
        self._stored, self._file_of, self._scales = stored, file_of, find_scales(stored)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._file_of(name).shapes[name]

    def read(self, name: str, share: Share | None = None) -> Tensor:
        """A tensor, or a share of it. Of a safetensors file, only the pages that hold the share are touched."""
        scale, shape = self._scales[name], self.shape(name)
        if share is not None and shape[share.dim : share.dim + 1] != (share.blocks * share.size,):
            needed = share.blocks * share.size
            raise ValueError(
                f"{name} is {list(shape)} in the checkpoint, but the config needs {needed} along axis {share.dim}"
            )
        if scale is None:
            return self._file_of(name).read(name, share)
        parts = (part for part in (name, scale, marker_of(name)) if part in self._stored)
        whole = dequantised(name, *(self._file_of(part).read(part) for part in parts))
        return whole if share is None else share.of(whole)

    def stacked(self, names: Sequence[str], share: Share | None = None) -> Tensor:
        """The rows of tensors of one shape, or of this share of each, as one tensor."""
        parts = [self.read(name, share) for name in names]
        if len({part.shape for part in parts}) > 1:
            raise ValueError(f"{', '.join(names)} must have one shape, got {[list(part.shape) for part in parts]}")
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def __getitem__(self, name: str) -> Tensor:
        return self.read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._scales)

    def __len__(self) -> int:
        return len(self._scales)

    def __contains__(self, name: object) -> bool:
        return name in self._scales


class _Safetensors:
    def __init__(self, path: Path) -> None:
        try:
            # Read, not mapped: mapped pages count as a second copy, and change when the file does.
            self._file = safe_open(path, "pt", backend="pread")
        except SafetensorError as error:
            raise ValueError(f"{path} is cut short or is not a safetensors file: download it again") from error
        self._path = path
        self.shapes = {name: tuple(self._file.get_slice(name).get_shape()) for name in self._file.keys()}

    def read(self, name: str, share: Share | None = None) -> Tensor:
        if share is None:
            return self._file.get_tensor(name)
        # Mapped for this one copy, since the other backend reads a whole tensor to slice it.
        with safe_open(self._path, "pt", backend="mmap") as mapped:
            return share.of(mapped.get_tensor(name))


class _Pickle:
    def __init__(self, path: Path, keys: Sequence[str]) -> None:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, LookupError, struct.error) as error:
            if "GLOBAL" in str(error):  # the pickle instruction that names a function or a class
                raise ValueError(f"{path} holds more than tensors, and is not loaded: it could run code") from error
            raise ValueError(f"{path} is cut short or is not a file of torch.save: download it again") from error
        if isinstance(state, dict):
            state = next((state[key] for key in keys if key in state), state)
        if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
            wanted = f", and has none under {' or '.join(keys)}" * bool(keys)
            raise ValueError(f"{path} is not a flat mapping from names to tensors{wanted}")
        self._state, self.shapes = state, {name: tuple(tensor.shape) for name, tensor in state.items()}

    def read(self, name: str, share: Share | None = None) -> Tensor:
        return self._state[name].clone() if share is None else share.of(self._state[name])


def check_names(model: str, missing: Collection[str], extra: Collection[str]) -> None:
    """Refuse a checkpoint that lacks tensors, or has some that nothing would read."""
    faults = [
        f"{fault} {', '.join(sorted(names)[:4])}" + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        for fault, names in (("it lacks", missing), ("there is no place for", extra))
        if names
    ]
    if faults:
        raise ValueError(f"the checkpoint does not fit {model}: {'; '.join(faults)}")


@torch.no_grad()
def load_into(module: nn.Module, fetch: Callable[[str], Tensor], *, device: torch.device | str) -> None:
    """Fill a module built on the meta device with copies of `fetch(name)`, one `state_dict` entry at a time.

    Dtypes, memory formats and `requires_grad` stay as they were built. A `QuantizedWeight` is fetched by its own name,
    and quantised.
    """
    for name, empty in named_weights(module).items():
        stored = fetch_like(empty, name, fetch)  # first, so that a config's wrong size is never allocated
        if isinstance(empty, Quantized):
            owner: Any = module.get_submodule(name)
            fill(owner.to_empty(device=device).rows, stored)
        else:
            value = torch.empty_like(empty, device=device).copy_(stored)
            value = nn.Parameter(value, empty.requires_grad) if isinstance(empty, nn.Parameter) else value
            path, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(path), attribute, value)
        del stored


def fetch_like(empty: Tensor | Quantized, name: str, fetch: Callable[[str], Tensor]) -> Tensor:
    try:
        stored = fetch(name)
    except KeyError as error:
        raise ValueError(f"the checkpoint has no tensor {error}: is it of another model?") from None
    if stored.shape != empty.shape:
        raise ValueError(f"{name} is {list(stored.shape)} in the checkpoint, but the config needs {list(empty.shape)}")
    dtype = torch.float32 if isinstance(empty, Quantized) else empty.dtype  # which is quantised from floats
    if stored.is_floating_point() != dtype.is_floating_point:
        raise ValueError(f"{name} is {stored.dtype} in the checkpoint, which cannot stand for {dtype}")
    return stored


def _download(name: str, filename: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        with hub_errors(name, filename, revision):
            return Path(hf_hub_download(name, filename, revision=revision))
    except RuntimeError as error:  # what Xet, the hub's transfer library, raises
        raise _failed(name, filename, error) from error


@contextmanager
def hub_errors(name: str, filename: str, revision: str | None = None) -> Iterator[None]:
    """A FileNotFoundError only if the file is known to be absent, since callers then do without it."""
    from huggingface_hub import _CACHED_NO_EXIST, errors, try_to_load_from_cache

    try:
        yield
    except errors.EntryNotFoundError as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        if isinstance(cause, errors.OfflineModeIsEnabled):
            raise FileNotFoundError(
                f"{name} is not a folder, the hub cannot be reached, and its {filename} was not downloaded before"
            ) from error
        if cause is not None and try_to_load_from_cache(name, filename, revision=revision) is not _CACHED_NO_EXIST:
            raise _failed(name, filename, cause) from error
        raise FileNotFoundError(f"{name} has no {filename}") from error
    except errors.GatedRepoError as error:
        raise PermissionError(f"{name} is gated: accept its terms on the hub, then run `hf auth login`") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise FileNotFoundError(
            f"{name} is neither a folder nor a model on the hub (a private one needs `hf auth login`)"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(f"{name} has no revision {revision}") from error
    except (errors.HTTPError, OSError) as error:
        cause = error
        while not isinstance(cause, errors.HTTPError):  # which transformers and diffusers hide under a guess
            if (cause := cause.__cause__) is None:
                raise
        raise _failed(name, filename, cause) from error


def _failed(name: str, filename: str, cause: BaseException) -> ConnectionError:
    return ConnectionError(
        f"cannot download {filename} of {name}: {' '.join(str(cause).split()).rstrip('.')}. "
        "Try again, or set HF_HUB_OFFLINE=1 to use only the files that you have"
    )


def _read_mapping(path: Path, limit: int) -> dict[str, Any]:
    if path.stat().st_size > limit:
        raise ValueError(f"{path} is larger than the limit of {limit >> 20} MiB")
    kind, parse = ("JSON", json.loads) if path.suffix == ".json" else ("YAML", yaml.safe_load)
    try:
        content = parse(path.read_bytes())
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid {kind}: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a mapping of names to values")
    return content
