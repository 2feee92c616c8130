"""The architectures that kernels are tiled for."""

from dataclasses import dataclass, replace

import torch


class UnsupportedError(ValueError):
    """The GPU lacks the hardware for a call."""


@dataclass(frozen=True)
class Target:
    name: str
    processors: int  # SMs or compute units
    shared_bytes: int  # the most that one program may use
    warp_size: int = 32
    gpu: str | None = None  # the card's name, where there is a real one
    most_warps: int = 64  # on one processor
    has_fp8: bool = True
    arch: str | None = None  # to compile for, if it only takes the tiles of `name`

    def require(self, dtype: torch.dtype | None) -> None:
        if dtype is torch.float8_e4m3fn and not self.has_fp8:
            card = self.gpu or self.arch or self.name
            raise UnsupportedError(f"FP8 needs an NVIDIA GPU of sm_89 (an RTX 4090) or later, got {card}. Use INT8.")

    def resident(self, warps: int, registers: int, shared_bytes: int) -> int:
        """How many programs fit an NVIDIA SM. Registers come in eights, and each program takes 1 KiB more memory."""
        warps_of_a_scheduler = 2**14 // (-(-registers // 8) * 8 * self.warp_size)  # each of 4 has its own registers
        by_memory = (self.shared_bytes + 1024) // (shared_bytes + 1024)
        return min(4 * warps_of_a_scheduler // warps, self.most_warps // warps, by_memory)


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 108, 163 * 1024, has_fp8=False),  # A100
        Target("sm_89", 128, 99 * 1024, most_warps=48),  # RTX 4090
        Target("sm_90", 132, 227 * 1024),  # H100 SXM
        Target("sm_100", 148, 227 * 1024),  # B200
        Target("sm_120", 170, 99 * 1024, most_warps=48),  # RTX 5090
        Target("gfx942", 304, 64 * 1024, warp_size=64, has_fp8=False),  # MI300X, whose FP8 is another format
    )
}
INTERPRETER = Target("interpreter", processors=1, shared_bytes=0)

_SAME_TILES = {(8, 0): "sm_80", (9, 0): "sm_90", (10, 0): "sm_100", (10, 3): "sm_100"}


def target_of(device: torch.device) -> Target:
    """The nearest known architecture, with the device's own processor count."""
    if device.type != "cuda":
        return INTERPRETER
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        known = replace(TARGETS["gfx942"], warp_size=gpu.warp_size)
    else:
        # Any other card gets the tiles of one with the least shared memory.
        known = TARGETS[_SAME_TILES.get((gpu.major, gpu.minor), "sm_120" if gpu.major >= 10 else "sm_89")]
        known = replace(known, has_fp8=(gpu.major, gpu.minor) >= (8, 9))
    return replace(known, processors=gpu.multi_processor_count, gpu=gpu.name)
