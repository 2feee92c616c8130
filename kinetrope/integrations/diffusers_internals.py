"""The private names of diffusers that the package reads. It does not import diffusers."""

from typing import Any


def hook_links(module: Any) -> list[Any]:
    """The links of a module's chain of hooks. Each holds the `forward` that it wraps."""
    return getattr(vars(module).get("_diffusers_hook"), "_fn_refs", [])


def is_group_offloaded(module: Any) -> bool:
    return hasattr(module, "_diffusers_hook") and module._diffusers_hook.get_hook("group_offloading") is not None


def execution_device(pipeline: object) -> Any:
    """Where a pipeline runs its models, wherever they are kept between calls. None if it does not say."""
    return getattr(pipeline, "_execution_device", None)


def float32_modules(model: Any) -> list[str]:
    """The layers that `from_pretrained` keeps in float32, whatever the dtype."""
    return model._keep_in_fp32_modules


def is_context_parallel(processor: Any) -> bool:
    return getattr(processor, "_parallel_config", None) is not None


def is_chunked(block: Any) -> bool:
    """Whether `enable_forward_chunking` cuts its MLP's input."""
    return block._chunk_size is not None


def attention_backend(processor: Any) -> Any:
    return processor._attention_backend


def set_attention_backend(processor: Any, backend: Any) -> None:
    """For this processor alone. A model's `set_attention_backend` also sets the process's default."""
    processor._attention_backend = backend
