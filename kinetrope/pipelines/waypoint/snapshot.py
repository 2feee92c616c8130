"""A world at rest: its file format, and telling whether it belongs to a model."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

import torch
from msgspec import Meta
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from kinetrope._checks import check_seed
from kinetrope._files import check_writable, write_tensors
from kinetrope.models.configs import validate
from kinetrope.pipelines.waypoint.pipeline import Pipeline

FORMAT, VERSION = "kinetrope-waypoint-world", "3"
_IGNORED_SETTINGS = ("ae_uri", "n_frames", "auto_aspect_ratio")  # they do not change what rings and histories mean
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A copy of all that a world is. `WorldPool.snapshot` takes one, and `WorldPool.restore` takes it back."""

    seed: int
    clock: Annotated[int, Meta(ge=0, le=2**53)]
    decoded: bool  # whether the decoder has had its first latent
    model: dict[str, Any] = field(repr=False)
    tensors: dict[str, Tensor] = field(repr=False)

    def __post_init__(self) -> None:
        check_seed(self.seed)
        validate(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. Whatever happens meanwhile, `path` holds its old content or the new."""
        check_writable(Path(path), overwrite=True)
        world = json.dumps({"seed": self.seed, "clock": self.clock, "decoded": self.decoded, "model": self.model})
        metadata = {"format": FORMAT, "version": VERSION, "world": world, "sha256": _file_checksum(world, self.tensors)}
        write_tensors(Path(path), self.tensors, metadata)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Snapshot":
        if not Path(path).is_file():
            raise FileNotFoundError(f"there is no snapshot file at {path}")
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != FORMAT:
                    raise ValueError(f"{path} is not a snapshot of a Waypoint world")
                if (version := metadata.get("version")) not in ("1", "2", VERSION):
                    raise ValueError(f"{path} is a snapshot of version {version}, but this Kinetrope reads 1 to 3")
                # Copied, or they would follow the mapped file if something wrote over it.
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}
            has_checksum = version != "1" or "sha256" in metadata
            if has_checksum and metadata["sha256"] != _file_checksum(metadata["world"], tensors):
                raise ValueError(f"{path} is damaged: its content does not match its checksum")
            return cls(**json.loads(metadata["world"]), tensors=tensors)
        except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged, or not a snapshot: {error}") from error


def _file_checksum(world: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(world.encode())
    for name, x in sorted(tensors.items()):
        digest.update(f"{name} {x.dtype} {list(x.shape)}".encode())
        digest.update(x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def take_snapshot(pipeline: Pipeline, stream: int, seed: int, clock: int, decoded: bool) -> Snapshot:
    tensors = pipeline.state.read(stream) | pipeline.histories.read(stream)
    return Snapshot(seed, clock, decoded, identity_of(pipeline), tensors | {"modulation": _modulation_sample(pipeline)})


def check_belongs(snapshot: Snapshot, pipeline: Pipeline) -> None:
    plain = snapshot.model.get("storage") is None  # which a ring of any storage can take
    for key, ours in identity_of(pipeline).items():
        if (theirs := snapshot.model.get(key)) != ours and not (key == "storage" and plain):
            raise ValueError(f"the snapshot is from another model: its {key} is {theirs}, and this one's is {ours}")
    sample = _modulation_sample(pipeline)
    expected = pipeline.state.layout(plain) | pipeline.histories.layout() | {"modulation": (sample.shape, sample.dtype)}
    found = {name: (x.shape, x.dtype) for name, x in snapshot.tensors.items() if isinstance(x, Tensor)}
    for name in sorted(expected.keys() | found.keys()):
        if found.get(name) != expected.get(name) and (name in found or not name.endswith("key_offsets")):
            raise ValueError(f"the snapshot is damaged: {name} must be {expected.get(name)}, got {found.get(name)}")
    if not torch.allclose(snapshot.tensors["modulation"].cpu(), sample, rtol=2**-6, atol=1e-4):
        raise ValueError("the snapshot is from another model: the weights that embed the noise level differ")


def identity_of(pipeline: Pipeline) -> dict[str, Any]:
    """As JSON gives it back. It takes a read of every weight."""
    if pipeline.identity is not None:
        return pipeline.identity
    identity = {key: value for key, value in asdict(pipeline.model.config).items() if key not in _IGNORED_SETTINGS}
    storage = pipeline.state.rings[0].storage
    identity |= {"quant": pipeline.model.quant, "storage": storage and str(storage)}
    for name, module in (("transformer", pipeline.model), ("autoencoder", pipeline.taehv)):
        identity[f"{name} dtype"] = str(module.dtype)
        identity[f"{name} checksum"] = _checksum(module)
    return json.loads(json.dumps(identity))


def _checksum(module: nn.Module) -> str:
    """Of every weight. Rows are summed where they lie, as integers, which is exact on every device."""
    digest = hashlib.sha256()
    for _, weight in sorted(module.named_parameters(), key=lambda entry: entry[0]):
        bits = torch.atleast_2d(weight.detach().view(_BITS[weight.element_size()]))
        digest.update(bits.flatten(1).sum(1).cpu().numpy().astype("<i8").tobytes())
    return digest.hexdigest()[:16]


def _modulation_sample(pipeline: Pipeline) -> Tensor:
    """The tables are computed at load, so their last bit may depend on the machine and no checksum will do."""
    tables = (pipeline.model.modulation, pipeline.model.head_modulation)
    return torch.cat([table[..., :4].flatten() for table in tables]).float().cpu()
