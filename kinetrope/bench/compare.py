"""Comparing two runs of the benchmarks."""

from dataclasses import dataclass

from kinetrope.bench.results import OURS, CaseResult, Results

# Runs differ by more than the rounds of one run do.
LEAST_NOISE = 0.05


@dataclass(frozen=True)
class Change:
    old: CaseResult
    new: CaseResult

    def ratio(self, implementation: str = OURS) -> float | None:
        """New time ÷ old time. Plain PyTorch's shows how much the machine itself changed."""
        if implementation not in self.old.timings or implementation not in self.new.timings:
            return None
        return self.new.timings[implementation].median_us / self.old.timings[implementation].median_us

    @property
    def noise(self) -> float:
        return max(LEAST_NOISE, sum(case.timings[OURS].spread for case in (self.old, self.new) if OURS in case.timings))

    @property
    def verdict(self) -> str:
        ratio = self.ratio()
        if ratio is None:
            return "fixed" if OURS in self.new.timings else "fails"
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
    before, after = ({case.key: case for case in run.cases} for run in (old, new))
    changes = [Change(before[key], case) for key, case in after.items() if key in before]
    if not changes:
        raise ValueError("the two runs have no case with the same name, dtype and sizes")
    dropped = [case for key, case in before.items() if key not in after]
    return changes, dropped, [case for key, case in after.items() if key not in before]
