"""Computing the projections' results, and telling whether the same weights and timesteps still give the same bits.

One projection is in memory at a time. A product's rounding can change with its row count, so each plan goes through
each layer by itself, as in a forward.
"""

import hashlib
import json
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope.integrations.adaln_cache.layout import EMBEDDER, FINAL, Architecture, Entry, NamedTensors, checked_inputs
from kinetrope.integrations.adaln_cache.schedule import Timesteps
from kinetrope.models.building import check_fits

# Takes the name of what has just been finished, and how many there are in all.
Progress = Callable[[str, int], None]

CHUNK_BYTES = 4 << 20
_CPU = torch.device("cpu")

# cuBLAS's switches that change a product's rounding, by the dtype that they apply to.
_CUDA_FLAGS = {
    torch.bfloat16: ("allow_bf16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction_split_k"),
    torch.float16: (
        "allow_fp16_reduced_precision_reduction",
        "allow_fp16_reduced_precision_reduction_split_k",
        "allow_fp16_accumulation",
    ),
}


class Tables:
    """Each projection's result for each plan, valid in the numerical environment in which this was made.

    It takes the payload's blocks `[P,W,L,18H]` over, and reorders them in place to `[P,L,W,18H]`. Only so are a layer's
    rows adjacent, and its six tables views with one stride.
    """

    def __init__(
        self,
        architecture: Architecture,
        plans: Sequence[Timesteps],
        embeddings: Sequence[Tensor],
        payload: Mapping[str, Tensor],
    ) -> None:
        blocks, final = payload["block_params"], payload["final_params"]
        count, width, layers, _ = blocks.shape
        self._blocks, self._final = blocks.view(count, layers, width, -1), final
        for stored, reordered in zip(blocks, self._blocks, strict=True):
            reordered.copy_(stored.clone().transpose(0, 1))
        self.plans = list(plans)
        self.dtype, self.device = final.dtype, final.device
        self._layers = {name: layer for layer, name in enumerate(architecture.projections())}
        self._by_digest = {tensor_digest(rows): place for place, rows in reversed(list(enumerate(embeddings)))}
        self._inputs = [F.silu(embedding).to(self.dtype).cpu() for embedding in embeddings]
        self._math = full_environment(self.device, self.dtype)

    def find(self, embedding_digest: str) -> int | None:
        return self._by_digest.get(embedding_digest)

    def find_input(self, activated: Tensor) -> int | None:
        """The plan for which the projections receive exactly this. It waits for the device."""
        activated = activated.cpu()
        return next((place for place, known in enumerate(self._inputs) if known.equal(activated)), None)

    def rows(self, place: int, name: str) -> Tensor:
        """A view of what the projection of that name returns."""
        layer, length = self._layers[name], len(self.plans[place])
        return self._blocks[place, layer, :length] if layer < self._blocks.shape[1] else self._final[place, :length]

    def environment_change(self, device: torch.device) -> str:
        """Empty if `device` still computes as when the tables were made."""
        return differences(self._math, full_environment(device, self.dtype), "now")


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


def plan_tensors(plans: Sequence[Timesteps]) -> dict[str, Tensor]:
    width = max(map(len, plans))
    padded = [[*plan, *[0.0] * (width - len(plan))] for plan in plans]
    timesteps = torch.tensor(padded, dtype=torch.float32, device=_CPU)
    return {"plan_timesteps": timesteps, "plan_lengths": torch.tensor([len(plan) for plan in plans], device=_CPU)}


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
    weights: NamedTensors,
    architecture: Architecture,
    plans: Sequence[Timesteps],
    device: torch.device,
    progress: Progress | None,
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A sidecar's five tensors, on the host, and the digest of each input."""
    entries = architecture.payload(plans)
    check_payload_fits(entries, _CPU)
    digests: dict[str, str] = {}
    held: dict[str, Tensor] = {}
    payload: dict[str, Tensor] = {}
    embeddings: list[Tensor] = []
    with plain_maths(device):
        for name, tensor in checked_inputs(weights, architecture, skip_others=False):
            if not is_finite(tensor):
                raise ValueError(f"{name} holds values that are not finite")
            module = name.rpartition(".")[0]
            if module not in EMBEDDER and not embeddings:
                raise ValueError(f"{name} came before the time embedder's four tensors, which must come first")
            if embeddings and (waiting := [other for other in held if not other.startswith(f"{module}.")]):
                raise ValueError(f"{name} came after {waiting[0]}: a projection's weight and bias must come together")
            digests[name], held[name] = tensor_digest(tensor), tensor
            del tensor
            if not embeddings and len(held) == 2 * len(EMBEDDER):
                embeddings = _embed_plans(plans, held, device)
                held.clear()
            elif embeddings and len(held) == 2:
                payload = payload or empty_results(entries, _CPU)  # only now have tensors confirmed every size
                fill(payload, module, held.pop(f"{module}.weight"), held.pop(f"{module}.bias"), embeddings)
                if progress:
                    progress(module, architecture.num_layers + 1)
        for rows, embedding in zip(payload["time_embeddings"], embeddings, strict=True):
            rows[: len(embedding)] = embedding
        return payload | plan_tensors(plans), digests


def _embed_plans(plans: Sequence[Timesteps], weights: Mapping[str, Tensor], device: torch.device) -> list[Tensor]:
    # Copied, since a float32 product on a CPU can round differently when its operands are not aligned.
    weights = {name: tensor.to(device, copy=True) for name, tensor in weights.items()}
    embeddings = [embed(torch.tensor(plan, dtype=torch.float32, device=device), weights) for plan in plans]
    if not all(map(is_finite, embeddings)):
        raise ValueError("the time embedder gives values that are not finite")
    return embeddings


def canonical_json(content: Any) -> str:
    return json.dumps(content, sort_keys=True, separators=(",", ":"), allow_nan=False)


def start_digest(entry: Entry) -> "hashlib._Hash":
    """To be followed by the tensor's bytes, in row-major order."""
    return hashlib.sha256(canonical_json([str(entry.dtype), list(entry.shape)]).encode())


def tensor_digest(tensor: Tensor) -> str:
    """Format 4's SHA-256. A tensor on a GPU is never copied to the host whole."""
    digest, flat = start_digest(Entry.of(tensor)), tensor.detach().contiguous().view(-1)
    for chunk in flat.as_strided(flat.shape, (1,)).split(CHUNK_BYTES // tensor.itemsize):
        digest.update(chunk.cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def is_finite(tensor: Tensor) -> bool:
    # The extremes carry any NaN, and need no mask as large as the tensor.
    return bool(torch.stack(tensor.detach().aminmax()).isfinite().all())


def environment(device: torch.device) -> dict[str, Any]:
    """A manifest's `math`. It is compared as a whole, here and by vllm-omni, so it can take no other key."""
    found: dict[str, Any] = {
        "torch": str(torch.__version__),
        "device_type": device.type,
        "float32_matmul_precision": _matmul_precision(),
    }
    if device.type == "cuda":
        matmul = torch.backends.cuda.matmul
        found |= {
            "cuda": torch.version.cuda,
            "capability": list(torch.cuda.get_device_capability(device)),
            "allow_tf32": matmul.fp32_precision == "tf32",
            "allow_bf16_reduced_precision_reduction": matmul.allow_bf16_reduced_precision_reduction,
        }
    return found


def full_environment(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """With the switches for products in `dtype` that a manifest has no key for."""
    flags = _CUDA_FLAGS.get(dtype, ()) if device.type == "cuda" else ()
    return environment(device) | {flag: getattr(torch.backends.cuda.matmul, flag) for flag in flags}


def settings(device: torch.device) -> Hashable:
    """What can change a product from one call to the next."""
    return (
        device,
        _precisions(),
        torch.is_autocast_enabled(device.type),
        torch.get_autocast_dtype(device.type),
        *(getattr(torch.backends.cuda.matmul, flag) for flags in _CUDA_FLAGS.values() for flag in flags),
    )


def is_capturing(device: torch.device) -> bool:
    """A CUDA graph would keep one step's result, and replay it for all."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any], place: str) -> str:
    """Empty if they are equal."""
    return "; ".join(
        f"{key} is {_show(stored, key)} in the cache and {_show(wanted, key)} {place}"
        for key in {**wanted, **stored}
        if key not in stored or key not in wanted or stored[key] != wanted[key]
    )


def _show(values: Mapping[str, Any], key: str) -> str:
    return f"{values[key]!r:.80}" if key in values else "absent"


def _precisions() -> tuple[str, str]:
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]


def _matmul_precision() -> str:
    """`torch.get_float32_matmul_precision()`, which raises once a program has set an `fp32_precision`."""
    return "medium" if "bf16" in _precisions() else "high" if "tf32" in _precisions() else "highest"
