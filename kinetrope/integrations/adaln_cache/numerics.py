"""The settings under which the same weights and timesteps give the same bits."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch

# cuBLAS's switches that change a product's rounding, by the dtype that they apply to.
_CUDA_FLAGS = {
    torch.bfloat16: ("allow_bf16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction_split_k"),
    torch.float16: (
        "allow_fp16_reduced_precision_reduction",
        "allow_fp16_reduced_precision_reduction_split_k",
        "allow_fp16_accumulation",
    ),
}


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
