"""Computing the projections' results, and telling whether the same weights and timesteps still give the same bits.

One projection is in memory at a time. A product's rounding can change with its row count, so each plan goes through
each layer by itself, as in a forward.
"""

import hashlib
import json
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kinetrope.integrations.adaln_cache.layout import EMBEDDER, FINAL, Architecture, input_reader
from kinetrope.integrations.adaln_cache.schedule import Timesteps
from kinetrope.models.building import check_fits

# Takes the name of what has just been finished, and how many there are in all.
Progress = Callable[[str, int], None]
# A projection's weight and bias, by its native name.
GetProjection = Callable[[str], tuple[Tensor, Tensor]]
Payload = dict[str, Tensor]  # a sidecar's five tensors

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

    def __init__(self, architecture: Architecture, plans: Sequence[Timesteps], payload: Mapping[str, Tensor]) -> None:
        blocks, final = payload["block_params"], payload["final_params"]
        by_layer = blocks.view(len(plans), architecture.num_layers, blocks.shape[1], -1)
        for stored, reordered in zip(blocks, by_layer, strict=True):
            reordered.copy_(stored.clone().transpose(0, 1))
        self._results = dict(zip(architecture.projections(), [*by_layer.unbind(1), final], strict=True))
        self.plans = list(plans)
        self.dtype, self.device = final.dtype, final.device
        embeddings = [rows[: len(plan)] for rows, plan in zip(payload["time_embeddings"], plans, strict=True)]
        self.by_digest = {tensor_digest(rows): place for place, rows in reversed(list(enumerate(embeddings)))}
        self._inputs = [F.silu(embedding).to(self.dtype).cpu() for embedding in embeddings]
        self._math = full_environment(self.device, self.dtype)

    def find_input(self, activated: Tensor) -> int | None:
        """The plan for which the projections receive exactly this. It waits for the device."""
        activated = activated.cpu()
        return next((place for place, known in enumerate(self._inputs) if known.equal(activated)), None)

    def rows(self, place: int, name: str) -> Tensor:
        """A view of what the projection of that name returns."""
        return self._results[name][place, : len(self.plans[place])]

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
    timesteps = pad_sequence([torch.tensor(plan, dtype=torch.float32, device=_CPU) for plan in plans], batch_first=True)
    return {"plan_timesteps": timesteps, "plan_lengths": torch.tensor([len(plan) for plan in plans], device=_CPU)}


def check_payload_fits(entries: Mapping[str, Tensor], device: torch.device) -> None:
    size = sum(entry.nbytes for entry in entries.values())
    check_fits(f"the tables of {len(entries['plan_lengths']):,} plans", size, device)


def empty_results(entries: Mapping[str, Tensor], plans: Sequence[Timesteps], device: torch.device) -> Payload:
    check_payload_fits(entries, device)
    zeros = {name: torch.zeros(entry.shape, dtype=entry.dtype, device=device) for name, entry in entries.items()}
    return zeros | plan_tensors(plans)


def compute(
    payload: Payload, names: Iterable[str], embeddings: list[Tensor], fetch: GetProjection, progress: Progress | None
) -> Payload:
    """Fill in the plans' embeddings and these projections' results, which are computed where the embeddings are."""
    payload["time_embeddings"] = pad_sequence(embeddings, batch_first=True).to(payload["final_params"].device)
    tables = *payload["block_params"].unbind(2), payload["final_params"]
    for name, table in zip(names, tables, strict=True):
        weight, bias = (tensor.to(embeddings[0].device) for tensor in fetch(name))
        for rows, embedding in zip(table, embeddings, strict=True):
            rows[: len(embedding)] = finite(project(embedding, weight, bias), f"{name} gives")
        del weight  # or it would outlive the reading of the next one
        if progress:
            progress(name, len(tables))
    return payload


def build_payload(
    weights: Mapping[str, Tensor],
    architecture: Architecture,
    plans: Sequence[Timesteps],
    device: torch.device,
    progress: Progress | None,
) -> tuple[Payload, dict[str, str]]:
    """A sidecar's five tensors, on the host, and the digest of each input."""
    check_payload_fits(architecture.payload(plans), _CPU)
    unchecked, digests = input_reader(weights, architecture), {}

    def read(name: str) -> Tensor:
        tensor = finite(unchecked(name), f"{name} holds")
        digests[name] = tensor_digest(tensor)
        return tensor

    def fetch(name: str) -> tuple[Tensor, Tensor]:
        return read(f"{name}.weight"), read(f"{name}.bias")

    with plain_maths(device):
        # Copied, since a float32 product on a CPU can round differently when its operands are not aligned.
        names = (name for name in architecture.inputs() if name.startswith(EMBEDDER))
        embedder = {name: read(name).to(device, copy=True) for name in names}
        timesteps = (torch.tensor(plan, dtype=torch.float32, device=device) for plan in plans)
        embeddings = [finite(embed(each, embedder), "the time embedder gives") for each in timesteps]
        del embedder
        read(f"{FINAL}.bias")  # which confirms the last of the sizes, before anything is allocated by them
        payload = empty_results(architecture.payload(plans), plans, _CPU)
        return compute(payload, architecture.projections(), embeddings, fetch, progress), digests


def canonical_json(content: Any) -> str:
    return json.dumps(content, sort_keys=True, separators=(",", ":"), allow_nan=False)


def start_digest(tensor: Tensor) -> "hashlib._Hash":
    """To be followed by the tensor's bytes, in row-major order."""
    return hashlib.sha256(canonical_json([str(tensor.dtype), list(tensor.shape)]).encode())


def tensor_digest(tensor: Tensor) -> str:
    """Format 4's SHA-256. A tensor on a GPU is never copied to the host whole."""
    digest, flat = start_digest(tensor), tensor.detach().contiguous().view(-1)
    for chunk in flat.as_strided(flat.shape, (1,)).split(CHUNK_BYTES // tensor.itemsize):
        digest.update(chunk.cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def finite(tensor: Tensor, subject: str) -> Tensor:
    """`tensor`, or else an error that begins with `subject`."""
    # The extremes carry any NaN, and need no mask as large as the tensor.
    if not torch.stack(tensor.detach().aminmax()).isfinite().all():
        raise ValueError(f"{subject} values that are not finite")
    return tensor


def environment(device: torch.device) -> dict[str, Any]:
    """A manifest's `math`. It is compared as a whole, here and by vllm-omni, so it can take no other key."""
    # As `torch.get_float32_matmul_precision()`, which raises once a program has set an `fp32_precision`.
    precision = "medium" if "bf16" in _precisions() else "high" if "tf32" in _precisions() else "highest"
    found: dict[str, Any] = {"torch": str(torch.__version__), "device_type": device.type}
    found["float32_matmul_precision"] = precision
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
