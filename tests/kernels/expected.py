"""What the tests expect of an op's kernels, at any size. Each family's `expectations.py` fills it in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Expected:
    backward: bool = False  # it has kernels for that
    streams: bool = True  # it reads each input once and writes each output once, in one launch
    tensor_cores: bool = False
    attention: bool = False  # it has attention's main loop
    most_launches: int = 1
    issue_share: float | None = None  # the most of an H100's issue slots that it may take, if it has no loop
    scalar_bits: tuple[int, ...] = ()  # the widths of the single numbers that it reads or writes for a whole row
    scalar_kernels: tuple[str, ...] = ()  # those that load and store single numbers, not 128 bits at a time
    scalar_stores: tuple[str, ...] = ()  # those that only store so
