"""Where the routed experts are held. With TIDE offload the most used stay on the GPU, and the others run on the CPU."""

import math
import mmap
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from kinetrope.models.building import check_fits
from kinetrope.models.llada2.config import LLaDA2Config, expert_size, sparse_layers
from kinetrope.models.quantized import QuantizedWeight
from kinetrope.ops import Quantized, expert_mlp

CPU = torch.device("cpu")


@dataclass(frozen=True)
class TideOffloadStats:
    """Sums over layers. "gpu" is the resident store and "cpu" the host's, even when the model is on a CPU.

    Tokens are pairs of a token and an expert, and calls are experts with at least one. Times are the host's seconds,
    with no wait for the GPU added, so work that was only queued is counted where something next waits for it.
    """

    gpu_tokens: int = 0
    cpu_tokens: int = 0
    gpu_calls: int = 0
    cpu_calls: int = 0
    promotions: int = 0
    demotions: int = 0
    gpu_compute_time: float = 0.0
    cpu_compute_time: float = 0.0
    gpu_tokens_move_time: float = 0.0
    cpu_tokens_move_time: float = 0.0
    experts_move_time: float = 0.0


@dataclass(frozen=True)
class TideOffload:
    """How a model's experts were placed, and its counters."""

    enabled: bool
    gpu_expert_budget_per_layer: int
    expert_param_bytes: int
    _counts: Any = field(default_factory=Counter, repr=False, compare=False)

    def take_stats(self) -> TideOffloadStats:
        """The counters since the last call."""
        stats = TideOffloadStats(**self._counts)
        self._counts.clear()
        return stats


def budget_offload(
    config: LLaDA2Config, device: torch.device, dtype: torch.dtype, gpu_experts: int | None, reserve_vram_gb: float
) -> TideOffload:
    """The budget, from the memory that is free once all other weights are placed."""
    expert_bytes, layers = expert_size(config) * dtype.itemsize, len(sparse_layers(config))
    budget = config.num_experts if gpu_experts is None or not layers else min(gpu_experts, config.num_experts)
    if gpu_experts is not None and layers and device.type == "cuda":
        torch.cuda.empty_cache()  # or what torch holds but does not use would count as taken
        free, total = torch.cuda.mem_get_info(device)
        reserve = max(int(reserve_vram_gb * 2**30), total // 10)
        budget = min(budget, max(0, free - reserve) // (expert_bytes * layers))
    if budget < config.num_experts:
        check_fits("the offloaded experts", (config.num_experts - budget + 1) * expert_bytes * layers, CPU)
    return TideOffload(budget < config.num_experts, budget, expert_bytes)


def empty_experts(
    config: LLaDA2Config, offload: TideOffload, device: torch.device, dtype: torch.dtype, eight_bits: torch.dtype | None
) -> "Experts | QuantizedExperts | OffloadedExperts":
    """One layer's experts, placed as budgeted, for the caller to fill through `weights_of`."""
    width, hidden, budget = config.hidden_size, config.moe_intermediate_size, offload.gpu_expert_budget_per_layer
    shapes = (2 * hidden, width), (width, hidden)
    if eight_bits is not None:
        return QuantizedExperts(*(QuantizedWeight((budget, *shape), eight_bits, device) for shape in shapes))
    resident = Experts(*(torch.empty(budget, *shape, dtype=dtype, device=device) for shape in shapes))
    return OffloadedExperts(resident, config.num_experts, offload._counts) if offload.enabled else resident


class Experts(nn.Module):
    """`gate_up_proj` is `[E, 2F, D]`, each expert's gate above its up projection, and `down_proj` is `[E, D, F]`."""

    def __init__(self, gate_up_proj: Tensor, down_proj: Tensor) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(gate_up_proj, requires_grad=False)
        self.down_proj = nn.Parameter(down_proj, requires_grad=False)

    def weights_of(self, expert: int) -> tuple[Tensor, Tensor]:
        """Views of one expert's two matrices."""
        return self.gate_up_proj[expert], self.down_proj[expert]

    def forward(self, x: Tensor, chosen: Tensor, refresh: bool = False) -> Tensor:
        return expert_mlp(x, chosen, self.gate_up_proj, self.down_proj)


class QuantizedExperts(nn.Module):
    """The same in 8 bits. A few tokens meet each expert, so reading it is the cost, and x stays as it is."""

    def __init__(self, gate_up_proj: QuantizedWeight, down_proj: QuantizedWeight) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = gate_up_proj, down_proj

    def weights_of(self, expert: int) -> list[Quantized]:
        return [Quantized(stack.values[expert], stack.scales[expert]) for stack in (self.gate_up_proj, self.down_proj)]

    def forward(self, x: Tensor, chosen: Tensor, refresh: bool = False) -> Tensor:
        return expert_mlp(x, chosen, self.gate_up_proj.rows, self.down_proj.rows)


class OffloadedExperts(nn.Module):
    """E experts in E + 1 slots: the first C on the model's device, and the others in host memory.

    A move copies an expert into the one free slot and only then notes it, so that Ctrl-C can never lose a weight.
    """

    def __init__(self, resident: Experts, experts: int, counts: Any) -> None:
        super().__init__()
        self.resident, self.budget, self._counts = resident, len(resident.down_proj), counts
        self.host = [
            _host_store(self, (experts + 1 - self.budget, *store.shape[1:]), store.dtype, pinned=store.is_cuda)
            for store in (resident.gate_up_proj, resident.down_proj)
        ]
        self.slots = list(range(experts))

    def state_dict(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError("a model with offloaded experts has no state_dict, since it would leave out those on the host")

    def weights_of(self, expert: int) -> tuple[Tensor, Tensor]:
        return self._in_slot(self.slots[expert])

    def forward(self, x: Tensor, chosen: Tensor, refresh: bool = False) -> Tensor:
        chosen = chosen.cpu()
        if refresh:
            with self._timing("experts_move_time"):
                self._refresh(chosen.flatten().bincount(minlength=len(self.slots)).tolist())
        slots = torch.tensor(self.slots, device=CPU)[chosen]
        is_away = slots >= self.budget
        for side, used in (("gpu", slots[~is_away]), ("cpu", slots[is_away])):
            self._counts.update({f"{side}_tokens": len(used), f"{side}_calls": len(used.unique())})

        # The host's rows leave before the device's work is queued, so that the two sides compute at once.
        # Waiting for those rows also waits for the refresh's copies, which the host is about to read.
        with self._timing("cpu_tokens_move_time"):
            token, choice = is_away.nonzero().T.to(x.device)
            rows = x[token].cpu()
        with self._timing("gpu_tokens_move_time"):
            slots_on_device = slots.to(x.device)
        with self._timing("gpu_compute_time"):
            outputs = self.resident(x, slots_on_device) if self.budget else x.new_empty(*slots.shape, x.shape[1])
        if len(rows):
            with self._timing("cpu_compute_time"):
                computed = expert_mlp(rows, slots[is_away][:, None] - self.budget, *self.host)
            with self._timing("cpu_tokens_move_time"):
                outputs[token, choice] = computed[:, 0].to(x.device)
        return outputs

    def _refresh(self, hits: list[int]) -> None:
        """Make the most hit experts resident. Ties go to the lower id, and the lowest ids outside them make room."""
        experts = range(len(hits))
        target = {e for e in sorted(experts, key=lambda e: -hits[e])[: self.budget] if hits[e]}
        leaving = iter([e for e in experts if self.slots[e] < self.budget and e not in target])
        for expert in sorted(target):
            if self.slots[expert] >= self.budget:
                if self._free_slot() >= self.budget:  # it always is, unless a swap was interrupted
                    self._move(next(leaving), "demotions")
                self._move(expert, "promotions")

    @torch.inference_mode()  # the only mode that can write to weights made in any mode
    def _move(self, expert: int, counter: str) -> None:
        free = self._free_slot()
        for destination, source in zip(self._in_slot(free), self.weights_of(expert), strict=True):
            destination.copy_(source, non_blocking=True)
        self.slots[expert] = free
        self._counts[counter] += 1

    def _free_slot(self) -> int:
        return math.comb(len(self.slots) + 1, 2) - sum(self.slots)  # the one of 0…E that the sum lacks

    def _in_slot(self, slot: int) -> tuple[Tensor, Tensor]:
        if slot < self.budget:
            return self.resident.weights_of(slot)
        gate_up, down = self.host
        return gate_up[slot - self.budget], down[slot - self.budget]

    @contextmanager
    def _timing(self, counter: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._counts[counter] += time.perf_counter() - began


def _host_store(owner: object, shape: tuple[int, ...], dtype: torch.dtype, pinned: bool) -> Tensor:
    """Pinned in place for as long as `owner` lives: `pin_memory=True` would round tens of GiB up to powers of two."""
    if not pinned:
        return torch.empty(shape, dtype=dtype, device=CPU)
    size = math.prod(shape) * dtype.itemsize
    # Whole pages, which no other store shares, in a storage that starts on the first of them.
    pages = torch.frombuffer(mmap.mmap(-1, size + -size % mmap.PAGESIZE, access=mmap.ACCESS_COPY), dtype=torch.uint8)
    runtime, for_every_gpu = torch.cuda.cudart(), 1
    torch.cuda.check_error(runtime.cudaHostRegister(pages.data_ptr(), pages.nbytes, for_every_gpu))
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(pages.data_ptr())).atexit = False
    return pages[:size].view(dtype).view(shape)
