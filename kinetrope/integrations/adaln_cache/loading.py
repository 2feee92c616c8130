"""`AdaLNCache.load_transformer`: diffusers' model, without its projections from the start."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from diffusers import MiniMaxH3Transformer3DModel
from torch import Tensor, nn

from kinetrope._checks import check_int, check_number
from kinetrope.integrations.adaln_cache.attaching import build_tables, install, load_tables, open_run
from kinetrope.integrations.adaln_cache.layout import native_module, native_name
from kinetrope.integrations.adaln_cache.manifest import check_architecture
from kinetrope.integrations.adaln_cache.runs import RunArguments
from kinetrope.integrations.adaln_cache.sources import FilePath, Transformer
from kinetrope.models.building import Device, check_fits, placement
from kinetrope.models.checkpoint import load_into
from kinetrope.models.configs import MAX_LAYERS, MAX_SIZE

if TYPE_CHECKING:
    from kinetrope.integrations.adaln_cache.cache import AdaLNCache


def load_transformer(
    cache: "AdaLNCache",
    name: FilePath,
    path: FilePath | None,
    adapter: FilePath | None,
    arguments: RunArguments,
    device: Device,
    dtype: torch.dtype | None,
    revision: str | None,
) -> nn.Module:
    device, dtype = placement(device, dtype or torch.bfloat16)
    if path is not None and dtype != torch.bfloat16:
        raise ValueError(f"dtype must be torch.bfloat16 with a sidecar, got {dtype}")
    sidecar, run, _ = open_run(path, adapter, arguments, None, release=True)
    assert run is not None
    source = Transformer(name, run.variant, revision)
    inputs, tensors = source.inputs(), source.tensors
    model = _lay_out(source, dtype, device)
    stored_as = {native_module(module): module for module, _ in model.named_modules()}

    def fetch(projection: str) -> tuple[Tensor, Tensor]:
        return tensors[f"{stored_as[projection]}.weight"].to(dtype), tensors[f"{stored_as[projection]}.bias"].to(dtype)

    # The tables come first, so that a sidecar that does not fit is refused before the model is read.
    load_into(model.time_embedder, lambda key: tensors[f"time_embedder.{key}"], device=device, dtype=None)
    if sidecar is None:
        tables = build_tables(model, fetch, run, dtype, device)
    else:
        with sidecar._refusing():
            check_architecture(sidecar._manifest.architecture, source.architecture)
        tables = load_tables(sidecar, model, inputs, adapter, run, device)
    install(cache, model).release(tables, run)
    load_into(model, tensors.__getitem__, device=device, dtype=None)
    return model.eval()


def _lay_out(source: Transformer, dtype: torch.dtype, device: torch.device) -> MiniMaxH3Transformer3DModel:
    """On the meta device, each weight in the dtype that diffusers' `from_pretrained` would give it."""
    if "norm_out.linear.weight" not in source.tensors:
        raise ValueError(f"{source.name} has the native layout, and diffusers' model needs diffusers' own")
    with torch.device("meta"):
        model = MiniMaxH3Transformer3DModel.from_config(source.config(_checked_config))
    layers = model.config.num_refiner_layers
    if any(name.startswith(f"token_refiner.refiner_blocks.{layers}.") for name in source.tensors):
        raise ValueError(f"{source.name} has more refiner layers than the {layers} of its config")
    for name, parameter in model.named_parameters():
        wide = any(part in model._keep_in_fp32_modules for part in name.split("."))
        parameter.data = parameter.data.to(torch.float32 if wide else dtype)
    kept = (parameter.nbytes for name, parameter in model.named_parameters() if not native_name(name))
    check_fits("the weights", sum(kept), device)
    with torch.device("cpu"):  # its frequencies are computed, not stored
        model.rope = type(model.rope)(model.config.rope_freq_dim, model.config.rope_theta).to(device)
    return model


def _checked_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Each value against the kind of its default, since diffusers checks none."""
    if config.get("quantization_config"):
        raise ValueError("the model is quantised: load it with diffusers, and then attach")
    for name, parameter in inspect.signature(MiniMaxH3Transformer3DModel).parameters.items():
        default = parameter.default
        value = config.get(name, default)
        if type(default) is float:
            check_number(name, value, 0)
        elif type(default) is int:
            least, most = (0, MAX_LAYERS) if name.endswith("layers") else (1, MAX_SIZE)
            check_int(name, value, least, most)
        elif type(default) is tuple:
            if not isinstance(value, list | tuple) or len(value) != len(default):
                raise TypeError(f"{name} must be a list of {len(default)} ints, got {value!r:.40}")
            for size in value:
                check_int(f"each entry of {name}", size, 1, MAX_SIZE)
    return config
