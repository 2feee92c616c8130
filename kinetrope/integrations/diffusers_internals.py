"""The private names of diffusers that the package reads. It does not import diffusers."""

from typing import Any


def hook_links(module: Any) -> list[Any]:
    """The links of a module's chain of hooks. Each holds the `forward` that it wraps."""
    return getattr(vars(module).get("_diffusers_hook"), "_fn_refs", [])


def offload_group(module: Any) -> Any:
    """The group whose tensors a call of this module brings to the GPU, or None."""
    hook = hasattr(module, "_diffusers_hook") and module._diffusers_hook.get_hook("group_offloading")
    return hook.group if hook else None


def renew_host_copies(group: Any) -> None:
    """A group that uses a stream keeps a pinned copy of each parameter."""
    group.cpu_param_dict = group._init_cpu_param_dict()


def execution_device(pipeline: object) -> Any:
    """Where a pipeline runs its models, wherever they are kept between calls. None if it does not say."""
    return getattr(pipeline, "_execution_device", None)


def float32_modules(model: Any) -> list[str]:
    """The layers that `from_pretrained` keeps in float32, whatever the dtype."""
    return getattr(model, "_keep_in_fp32_modules", None) or []


def parallel_config(processor: Any) -> Any:
    return getattr(processor, "_parallel_config", None)


def is_chunked(block: Any) -> bool:
    """Whether `enable_forward_chunking` cuts its MLP's input."""
    return block._chunk_size is not None


def attention_backend(processor: Any) -> Any:
    return getattr(processor, "_attention_backend", None)


def default_backend_is_sdpa(dispatch: Any) -> bool:
    """`dispatch` is the module `attention_dispatch`."""
    return dispatch._AttentionBackendRegistry.get_active_backend()[1] is dispatch._native_attention


def set_attention_backend(processor: Any, backend: Any) -> None:
    """For this processor alone. A model's `set_attention_backend` also sets the process's default."""
    processor._attention_backend = backend
