"""Benchmark results, and the versioned JSON that holds them."""

import json
import math
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from kinetrope._files import to_json, write_atomically
from kinetrope.bench.machine import Machine

FORMAT, VERSION = "kinetrope-bench", 1
OURS, EAGER, COPY = "kinetrope", "eager", "copy"
OURS_COMPILED = "patched-compile"  # a patched block under torch.compile
LARGEST_FILE = 16 * 2**20


@dataclass(frozen=True)
class Timing:
    """Microseconds for one call: the median and quartiles on the device and, for a GPU, the host's share apart."""

    median_us: float
    low_us: float
    high_us: float
    host_us: float | None = None
    peak_bytes: int | None = None  # allocated by the call, on top of its inputs

    @property
    def spread(self) -> float:
        return (self.high_us - self.low_us) / self.median_us


@dataclass(frozen=True)
class Ceilings:
    """What the device did, in the same run, on a large copy (bytes read plus written) and a large matrix product."""

    gb_per_s: float
    tflop_per_s: float


@dataclass(frozen=True)
class CaseResult:
    id: str
    dtype: str
    shape: str
    sizes: str = ""  # all that describes the workload
    least_bytes: int = 0
    flops: int = 0
    ceilings: Ceilings | None = None
    timings: dict[str, Timing] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # peers that were not timed, and why
    failure: str | None = None

    @property
    def key(self) -> tuple[str, str, str]:
        return self.id, self.dtype, self.sizes

    @property
    def op(self) -> str:
        return self.id.partition(":")[0]

    @property
    def name(self) -> str:
        return self.id.partition(":")[2]

    @property
    def gb_per_s(self) -> float:
        return self.least_bytes / self.timings[OURS].median_us / 1e3

    @property
    def tflop_per_s(self) -> float:
        return self.flops / self.timings[OURS].median_us / 1e6

    @property
    def bound_by_compute(self) -> bool:
        return self.ceilings is not None and self.tflop_per_s / self.ceilings.tflop_per_s > self.copy_share

    @property
    def copy_share(self) -> float:
        return self.gb_per_s / self.ceilings.gb_per_s if self.ceilings else 0.0

    @property
    def ceiling_share(self) -> float:
        """Of whichever ceiling binds."""
        return (
            self.tflop_per_s / self.ceilings.tflop_per_s if self.ceilings and self.bound_by_compute else self.copy_share
        )

    def speed_up(self, peer: str, ours: str = OURS) -> float | None:
        if ours not in self.timings or peer not in self.timings:
            return None
        return self.timings[peer].median_us / self.timings[ours].median_us


@dataclass(frozen=True)
class Results:
    machine: Machine
    cases: list[CaseResult] = field(default_factory=list)

    @property
    def timed(self) -> list[CaseResult]:
        return [case for case in self.cases if OURS in case.timings]

    def add(self, result: CaseResult) -> None:
        """In place of an earlier try at the same case."""
        self.cases[:] = [*(case for case in self.cases if case.key != result.key), result]

    def has(self, key: tuple[str, str, str]) -> bool:
        return any(case.key == key for case in self.timed)

    def to_json(self) -> str:
        return to_json({"format": FORMAT, "version": VERSION, **asdict(self)})

    def save(self, path: Path) -> None:
        write_atomically(path, self.to_json().encode())


def load(path: Path) -> Results:
    with path.open("rb") as file:
        content = file.read(LARGEST_FILE + 1)
    if len(content) > LARGEST_FILE:
        raise ValueError(f"{path} is larger than {LARGEST_FILE // 2**20} MiB, so it is not a file of results")
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict) or parsed.get("format") != FORMAT:
        raise ValueError(f"{path} does not hold results of `kinetrope bench`: its format is not {FORMAT!r}")
    if parsed.get("version") != VERSION:
        raise ValueError(f"{path} has format version {parsed.get('version')!r}, and this Kinetrope reads {VERSION}")
    try:
        return _decode(Results, parsed, "")
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def resume(path: Path, machine: Machine) -> Results:
    """The results at `path`, if any, to be added to."""
    earlier = load(path) if path.exists() else Results(machine)
    check_resumable(path, asdict(earlier.machine), machine)
    return earlier


def check_resumable(path: Path, earlier: dict[str, Any], machine: Machine) -> None:
    """One file holds one code's results on one machine. A new commit of the same code is no change."""
    for name, now in asdict(machine).items():
        if name != "commit" and earlier.get(name) != now:
            raise ValueError(f"cannot resume {path}: its {name} was {earlier.get(name)!r}, and is now {now!r}")


def _decode(kind: Any, value: Any, where: str) -> Any:
    """Parsed JSON as the type that the dataclasses above declare."""
    if isinstance(kind, UnionType):
        return None if value is None else _decode(get_args(kind)[0], value, where)
    stored: Any = dict if is_dataclass(kind) else (int, float) if kind is float else get_origin(kind) or kind
    if not isinstance(value, stored) or (isinstance(value, bool) and kind is not bool):
        raise ValueError(f"{where.lstrip('.')} is missing or of the wrong type: {value!r:.40}")
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{f.name: _decode(f.type, value.get(f.name), f"{where}.{f.name}") for f in fields(kind)})
    if stored is list:
        return [_decode(get_args(kind)[0], item, f"{where}[{place}]") for place, item in enumerate(value)]
    if stored is dict:
        return {name: _decode(get_args(kind)[1], item, f"{where}.{name}") for name, item in value.items()}
    if kind is float and not 0 < value < math.inf:
        raise ValueError(f"{where.lstrip('.')} must be a positive number, got {value}")
    return value
