"""Computing the tables, with one projection in memory at a time.

A product's rounding can change with its row count. So each plan goes through each layer by itself, as in a forward.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope.integrations.adaln_cache.digests import is_finite, tensor_digest
from kinetrope.integrations.adaln_cache.layout import EMBEDDER, FINAL, Architecture, Entry, native_name, some
from kinetrope.integrations.adaln_cache.schedule import Plan
from kinetrope.integrations.adaln_cache.sources import Stream
from kinetrope.models.building import check_fits

# Takes the name of what has just been finished, and how many there are in all.
Progress = Callable[[str, int], None]

_CPU = torch.device("cpu")


@contextmanager
def plain_maths(device: torch.device) -> Iterator[None]:
    """Also leaves inference mode, so that the results can be used outside it."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def embed(timesteps: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    """The time embedder, in float32: `[M]` to `[M,E]`."""
    first, second = ((weights[f"{name}.weight"], weights[f"{name}.bias"]) for name in EMBEDDER)
    half, odd = divmod(first[0].shape[1], 2)
    steps = torch.arange(half, dtype=torch.float32, device=timesteps.device)
    angles = timesteps[:, None] * torch.exp(-math.log(10000) * steps / half)
    features = F.pad(torch.cat([angles.cos(), angles.sin()], -1), (0, odd))
    return F.linear(F.silu(F.linear(features, *first)), *second)


def project(embedding: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(F.silu(embedding).to(weight.dtype), weight, bias)


def plan_tensors(plans: Sequence[Plan]) -> dict[str, Tensor]:
    width = max(map(len, plans))
    padded = [[*plan, *[0.0] * (width - len(plan))] for plan in plans]
    return {
        "plan_timesteps": torch.tensor(padded, dtype=torch.float32, device=_CPU),
        "plan_lengths": torch.tensor([len(plan) for plan in plans], device=_CPU),
    }


def check_payload_fits(entries: Mapping[str, Entry], device: torch.device) -> None:
    size = sum(entry.nbytes for entry in entries.values())
    check_fits(f"the tables of {entries['plan_lengths'].shape[0]:,} plans", size, device)


def empty_results(entries: Mapping[str, Entry], device: torch.device) -> dict[str, Tensor]:
    names = "time_embeddings", "block_params", "final_params"
    return {name: torch.zeros(entries[name].shape, dtype=entries[name].dtype, device=device) for name in names}


def fill(payload: Mapping[str, Tensor], name: str, weight: Tensor, bias: Tensor, embeddings: Sequence[Tensor]) -> None:
    """Write one projection's results for every plan."""
    table = payload["final_params"] if name == FINAL else payload["block_params"][:, :, int(name.split(".")[1])]
    weight, bias = weight.to(embeddings[0].device), bias.to(embeddings[0].device)
    for rows, embedding in zip(table, embeddings, strict=True):
        result = project(embedding, weight, bias)
        if not is_finite(result):
            raise ValueError(f"{name} gives values that are not finite")
        rows[: len(result)] = result


def build_payload(
    weights: Stream, architecture: Architecture, plans: Sequence[Plan], device: torch.device, progress: Progress | None
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A sidecar's five tensors, on the host, and the digest of each input."""
    expected, entries = architecture.inputs(), architecture.payload(plans)
    check_payload_fits(entries, _CPU)
    digests: dict[str, str] = {}
    held: dict[str, Tensor] = {}
    payload: dict[str, Tensor] = {}
    embeddings: list[Tensor] = []
    with plain_maths(device):
        for given, tensor in weights:
            name = _checked_name(given, tensor, expected, digests)
            module = name.rpartition(".")[0]
            if module not in EMBEDDER and not embeddings:
                raise ValueError(f"{given} came before the time embedder's four tensors, which must come first")
            if embeddings and (waiting := [other for other in held if not other.startswith(f"{module}.")]):
                raise ValueError(f"{given} came after {waiting[0]}: a projection's weight and bias must come together")
            digests[name], held[name] = tensor_digest(tensor), tensor
            del tensor  # or it would outlive the reading of the next one
            if not embeddings and len(held) == 2 * len(EMBEDDER):
                embeddings = _embed_plans(plans, held, device)
                held.clear()
            elif embeddings and len(held) == 2:
                payload = payload or empty_results(entries, _CPU)  # only now have tensors confirmed every size
                fill(payload, module, held.pop(f"{module}.weight"), held.pop(f"{module}.bias"), embeddings)
                if progress:
                    progress(module, architecture.num_layers + 1)
        if missing := [name for name in expected if name not in digests]:
            raise ValueError(f"the weights lack {some(missing)}")
        for rows, embedding in zip(payload["time_embeddings"], embeddings, strict=True):
            rows[: len(embedding)] = embedding
        return payload | plan_tensors(plans), digests


def _embed_plans(plans: Sequence[Plan], weights: Mapping[str, Tensor], device: torch.device) -> list[Tensor]:
    # Copied, since a float32 product on a CPU can round differently when its operands are not aligned.
    weights = {name: tensor.to(device, copy=True) for name, tensor in weights.items()}
    embeddings = [embed(torch.tensor(plan, dtype=torch.float32, device=device), weights) for plan in plans]
    if not all(map(is_finite, embeddings)):
        raise ValueError("the time embedder gives values that are not finite")
    return embeddings


def _checked_name(given: str, tensor: Tensor, expected: Mapping[str, Entry], seen: Mapping[str, str]) -> str:
    name = native_name(given)
    if name is None or name not in expected:
        raise ValueError(f"{given} is not a weight of the time embedder or of a projection that the config has")
    if name in seen:
        raise ValueError(f"{given} came twice")
    if (found := Entry(tensor.dtype, tuple(tensor.shape))) != expected[name]:
        raise ValueError(f"{given} must be {expected[name]}, got {found}")
    if not is_finite(tensor):
        raise ValueError(f"{given} holds values that are not finite")
    return name
