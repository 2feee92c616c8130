"""Benchmark results, the versioned JSON that holds them, and what changed between two runs."""

import math
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from kinetrope._files import read_versioned, write_atomically
from kinetrope.bench.peers import PEERS
from kinetrope.verify.machine import Machine

FORMAT, VERSION = "kinetrope-bench", 1
OURS = "kinetrope"  # our name beside the peers'
NOT_ASKED = "not asked for (see --peers)"
LARGEST_FILE = 16 * 2**20
LEAST_NOISE = 0.05  # runs differ by more than the rounds of one run do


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
    """The roofs of a roofline: the same run's large copy (bytes read plus written) and large matrix product."""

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
    parts: dict[str, Timing] | None = None  # of a whole model's step, each timed by itself
    route: str | None = None  # that `auto` took, for one op on a GPU
    function: str | None = None  # a user's, which is then the subject

    @property
    def subject(self) -> str:
        return self.function or OURS

    @property
    def timing(self) -> Timing:
        return self.timings[self.subject]

    @property
    def key(self) -> tuple[str, ...]:
        return self.id, self.dtype, self.sizes, self.subject

    @property
    def op(self) -> str:
        return self.id.partition(":")[0]

    @property
    def name(self) -> str:
        return self.id.partition(":")[2]

    @property
    def gb_per_s(self) -> float:
        return self.least_bytes / self.timing.median_us / 1e3

    @property
    def tflop_per_s(self) -> float:
        return self.flops / self.timing.median_us / 1e6

    @property
    def bound_by_compute(self) -> bool:
        return self.ceiling_share > self.copy_share

    @property
    def copy_share(self) -> float:
        return self.gb_per_s / self.ceilings.gb_per_s if self.ceilings else 0.0

    @property
    def ceiling_share(self) -> float:
        """Of whichever ceiling binds."""
        return max(self.copy_share, self.tflop_per_s / self.ceilings.tflop_per_s) if self.ceilings else 0.0

    def tried(self, peer: str) -> bool:
        return self.absent.get(peer) != NOT_ASKED and peer in (*PEERS, *self.timings, *self.absent)

    def speed_up(self, peer: str) -> float | None:
        if self.subject not in self.timings or peer not in self.timings:
            return None
        return self.timings[peer].median_us / self.timing.median_us


@dataclass(frozen=True)
class Results:
    machine: Machine
    cases: list[CaseResult] = field(default_factory=list)

    @property
    def timed(self) -> list[CaseResult]:
        return [case for case in self.cases if case.subject in case.timings]

    @property
    def peers(self) -> list[str]:
        """Those that were timed: the known ones, and then ours beside a user's, and other routes."""
        timed = [name for case in self.cases for name in case.timings if name != case.subject]
        return list(dict.fromkeys([*(name for name in PEERS if name in timed), *timed]))

    def add(self, result: CaseResult) -> None:
        """In place of an earlier try at the same case."""
        self.cases[:] = [*(case for case in self.cases if case.key != result.key), result]

    def has(self, key: tuple[str, ...], peers: Collection[str] = ()) -> bool:
        """Whether it was timed, and each of these peers that it could have was tried."""
        return any(case.key == key and all(map(case.tried, peers)) for case in self.timed)

    def to_json(self) -> str:
        return self.machine.report("bench", VERSION, cases=[asdict(case) for case in self.cases])

    def save(self, path: Path) -> None:
        write_atomically(path, self.to_json().encode())


def load(path: Path) -> Results:
    import msgspec  # only here, so that a machine without it can still run and save

    parsed = read_versioned(path, FORMAT, VERSION, "results of `kinetrope bench`", LARGEST_FILE)
    if isinstance(parsed.get("machine"), dict):
        parsed["machine"] = {"commit": None, "triton": None, **parsed["machine"]}
    try:
        results = msgspec.convert(parsed, Results)
        _check_values(asdict(results), parsed, "")
    except msgspec.ValidationError as error:
        why, _, place = str(error).partition(" - at `$.")
        where = ".".join(filter(None, [place.rstrip("`"), *re.findall(r"required field `(\w+)`", why)]))
        raise ValueError(f"{path} is damaged: {where} is missing or of the wrong type: {why}") from None
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return results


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


def _check_values(read: Any, stored: Any, where: str) -> None:
    """What the types cannot say: a file may leave out only a null, and its times and rates are positive."""
    if stored is None and read is not None:
        raise ValueError(f"{where} is missing")
    if isinstance(read, float) and not 0 < read < math.inf:
        raise ValueError(f"{where} must be a positive number, got {stored}")
    for place, item in enumerate(read) if isinstance(read, list) else ():
        _check_values(item, stored[place], f"{where}[{place}]")
    for name, item in read.items() if isinstance(read, dict) else ():
        _check_values(item, stored.get(name), f"{where}.{name}".lstrip("."))


@dataclass(frozen=True)
class Change:
    old: CaseResult
    new: CaseResult

    def ratio(self, peer: str | None = None) -> float | None:
        """New time ÷ old time, of the subject or a peer. Plain PyTorch's shows how much the machine itself changed."""
        old, new = (case.timings.get(peer or case.subject) for case in (self.old, self.new))
        return new.median_us / old.median_us if old and new else None

    @property
    def noise(self) -> float:
        return max(
            LEAST_NOISE, sum(case.timing.spread for case in (self.old, self.new) if case.subject in case.timings)
        )

    @property
    def verdict(self) -> str:
        ratio = self.ratio()
        if ratio is None:
            was_timed, is_timed = (case.subject in case.timings for case in (self.old, self.new))
            return "fixed" if is_timed else "fails" if was_timed or self.new.failure else "absent"
        return "slower" if ratio > 1 + self.noise else "faster" if ratio < 1 / (1 + self.noise) else "same"

    @property
    def is_regression(self) -> bool:
        return self.verdict in ("slower", "fails")


def compare_runs(old: Results, new: Results) -> tuple[list[Change], list[CaseResult], list[CaseResult]]:
    """The cases that both have, those only in the old run, and those only in the new one."""
    if old.machine.device != new.machine.device:
        raise ValueError(
            f"times from different devices cannot be compared: {old.machine.device} and {new.machine.device}"
        )
    # If each run has one subject, it may have been renamed, or be a user's in place of ours.
    by_name = any(len({case.subject for case in run.cases}) > 1 for run in (old, new))
    before, after = ({case.key[: 3 + by_name]: case for case in run.cases} for run in (old, new))
    changes = []
    for key, case in after.items():
        if was := before.get(key):  # where a user's function was timed as a peer, that is its old time
            changes.append(Change(replace(was, function=case.function) if case.function in was.timings else was, case))
    if not changes:
        raise ValueError("the two runs have no case with the same name, dtype and sizes")
    dropped = [case for key, case in before.items() if key not in after]
    return changes, dropped, [case for key, case in after.items() if key not in before]
