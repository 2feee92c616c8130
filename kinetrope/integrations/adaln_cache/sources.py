"""Finding a transformer in a checkpoint, and reading the cache's inputs from it one at a time."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from kinetrope.integrations.adaln_cache.layout import Architecture, native_name, some
from kinetrope.models.checkpoint import Checkpoint, Tensors
from kinetrope.models.configs import Config, read_config

FilePath = str | os.PathLike[str]
Stream = Iterable[tuple[str, Tensor]]
Weights = FilePath | Mapping[str, Tensor] | Stream

# Where the published repository keeps each variant: diffusers' layout, and then the native one.
_FOLDERS = {"fl2va": ("transformer/", "FL2VA/transformer/"), "ref2va": ("transformer_ref/", "Ref2VA/transformer/")}
_FILES = ("model.safetensors", "diffusion_pytorch_model.safetensors")


class Transformer:
    """One variant's files. `name` is its own folder, or a folder or hub repository that holds both variants."""

    def __init__(self, name: FilePath, variant: str, revision: str | None = None) -> None:
        checkpoint = Checkpoint(name, revision)
        if (named := _variant_by_name(Path(name).expanduser())) not in (None, variant):
            raise ValueError(f"{checkpoint.name} holds the {named} variant of the model, but {variant} is needed")
        folder = _find_folder(checkpoint, variant)
        self.name = checkpoint.name
        self._checkpoint, self._config_file = checkpoint, f"{folder}config.json"
        self.architecture = self.config(Architecture.from_config)
        self.tensors = _open_tensors(checkpoint, folder)

    def config(self, parse: Callable[[Mapping[str, Any]], Config]) -> Config:
        return read_config(self._checkpoint, parse, self._config_file)

    def inputs(self) -> Iterator[tuple[str, Tensor]]:
        """Names, shapes and shards are all checked before the first tensor is read."""
        stored, expected = _stored_names(self.tensors), self.architecture.inputs()
        if missing := [name for name in expected if name not in stored]:
            raise ValueError(f"{self.name} has no {some(missing)}: is it MiniMax H3's transformer, and unpruned?")
        if extra := [stored[name] for name in stored if name not in expected]:
            raise ValueError(f"{self.name} has {some(extra)}, but its config has {self.architecture.num_layers} layers")
        for name, entry in expected.items():
            if (shape := self.tensors.shape(stored[name])) != entry.shape:
                raise ValueError(f"{stored[name]} is {list(shape)} in {self.name}, but its config needs {entry}")
        return as_stream(self.tensors)


def as_stream(weights: Mapping[str, Tensor] | Stream) -> Iterator[tuple[str, Tensor]]:
    """Of a mapping, only the cache's inputs are read: the time embedder first, and each bias beside its weight."""
    if not isinstance(weights, Iterable):
        raise TypeError(
            f"weights must be a checkpoint, a state dict or pairs of name and tensor, got {type(weights).__name__}"
        )
    if not isinstance(weights, Mapping):
        return iter(weights)
    stored = _stored_names(weights)
    order = sorted(stored, key=lambda name: (not name.startswith("time_embedder"), name))
    return ((name, weights[stored[name]]) for name in order)


def _stored_names(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in tensors:
        if (native := native_name(name)) and found.setdefault(native, name) != name:
            raise ValueError(f"{native} came twice, as {found[native]} and as {name}")
    return found


def _variant_by_name(folder: Path) -> str | None:
    """The two variants have the same config and tensor names, so only the folder can tell them apart."""
    if not folder.is_dir():
        return None
    folder = Path(os.path.abspath(folder))
    if folder.name == "transformer_ref":
        return "ref2va"
    for name in (folder.name.lower(), folder.parent.name.lower() if folder.name == "transformer" else ""):
        if name in _FOLDERS:
            return name
    return "fl2va" if folder.name == "transformer" and folder.with_name("transformer_ref").is_dir() else None


def _find_folder(checkpoint: Checkpoint, variant: str) -> str:
    local = Path(checkpoint.name).expanduser()
    own = ("transformer/",) if _variant_by_name(local) == variant else ()
    for folder in (*_FOLDERS[variant], *own, ""):
        try:
            checkpoint.path(f"{folder}config.json")
            return folder
        except FileNotFoundError as error:
            cause = error
    raise FileNotFoundError(
        f"found no {variant} transformer, in {' or '.join(_FOLDERS[variant])} or at the top: {cause}"
    )


def _open_tensors(checkpoint: Checkpoint, folder: str) -> Tensors:
    for filename in _FILES:
        try:
            return checkpoint.tensors(folder + filename)
        except FileNotFoundError:
            continue
    raise FileNotFoundError(f"{checkpoint.name} has no {folder}{' or '.join(_FILES)}, and no index of shards")
