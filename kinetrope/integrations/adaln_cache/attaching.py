"""`AdaLNCache.attach`: everything is checked and computed first, and only then is the model changed."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from diffusers import MiniMaxH3Transformer3DModel
from diffusers.models.modeling_utils import get_parameter_dtype
from torch import Tensor, nn
from torch.func import functional_call

from kinetrope.integrations.adaln_cache.attachment import ATTACHMENT, Attachment, owners
from kinetrope.integrations.adaln_cache.building import check_payload_fits, empty_results, fill, plain_maths, project
from kinetrope.integrations.adaln_cache.digests import tensor_digest
from kinetrope.integrations.adaln_cache.layout import FINAL, Architecture
from kinetrope.integrations.adaln_cache.runs import Run, RunArguments, check_covers, describe_run, modes_of
from kinetrope.integrations.adaln_cache.schedule import Plan, variant_of
from kinetrope.integrations.adaln_cache.sidecar import AdaLNSidecar
from kinetrope.integrations.adaln_cache.signature import is_hooked
from kinetrope.integrations.adaln_cache.sources import FilePath
from kinetrope.integrations.adaln_cache.tables import Tables
from kinetrope.models.building import Device, placement

if TYPE_CHECKING:
    from kinetrope.integrations.adaln_cache.cache import AdaLNCache

# A projection's weight and bias, by its native name.
Fetch = Callable[[str], tuple[Tensor, Tensor]]

_COMPONENTS = {"fl2va": "transformer", "ref2va": "transformer_ref"}


def attach(
    cache: "AdaLNCache",
    target: Any,
    path: FilePath | None,
    adapter: FilePath | None,
    arguments: RunArguments,
    release: bool,
    device: Device,
) -> "AdaLNCache":
    pipeline = None if isinstance(target, nn.Module) else target
    if pipeline is not None and not any(hasattr(pipeline, name) for name in _COMPONENTS.values()):
        raise TypeError(f"target must be a MiniMaxH3Transformer3DModel or its pipeline, got {type(target).__name__}")
    sidecar, run, variant = open_run(path, adapter, arguments, pipeline, release)
    model = _find_model(target if pipeline is None else _component(pipeline, variant))
    earlier: Attachment | None = vars(model).get(ATTACHMENT)
    if run is None:
        return earlier.cache if earlier else install(cache, model).cache
    if earlier and earlier.released:
        raise ValueError(f"the projections were already released, for {earlier.released[1]}: load the model again")

    linears = _plain_linears(model)
    if release and any(map(_is_group_offloaded, model.modules())):
        raise ValueError("group offloading holds on to the projections' weights: attach before enabling it")
    device, _ = placement(device or getattr(pipeline, "_execution_device", None) or model.device, None)

    def fetch(name: str) -> tuple[Tensor, Tensor]:
        return linears[name].weight, linears[name].bias

    if sidecar is None:
        tables = build_tables(model, fetch, run, linears[FINAL].weight.dtype, device)
    else:
        tables = load_tables(sidecar, model, model.state_dict(), adapter, run, device)
        _compare_sample(sidecar, tables, model, fetch)

    if earlier:
        earlier.cache.detach()
    attachment = install(cache, model)
    if release:
        attachment.release(tables, run)
    else:
        cache._use(tables, model, sidecar)
    return cache


def open_run(
    path: FilePath | None, adapter: FilePath | None, arguments: RunArguments, pipeline: object, release: bool
) -> tuple[AdaLNSidecar | None, Run | None, str | None]:
    """The sidecar, the run that the tables must cover, and the variant that is meant. It reads no weights."""
    modes = modes_of(arguments[0])
    variant = variant_of(modes[0]) if modes else None
    if path is None and adapter is not None:
        raise ValueError("adapter names the file that a sidecar was built with, but no sidecar was given")
    sidecar = None if path is None else AdaLNSidecar(path, variant=variant)
    run = describe_run(arguments, pipeline, sidecar.schedule if sidecar else None)
    if run is None and release:
        raise ValueError("to do without the projections, give a sidecar, or mode with num_inference_steps or sigmas")
    if sidecar and run:
        check_covers(sidecar.schedule, run, path)
    return sidecar, run, run.variant if run else variant


def install(cache: "AdaLNCache", model: nn.Module) -> Attachment:
    cache.watch(model)
    cache._attachment = Attachment(model, cache)
    return cache._attachment


def build_tables(model: Any, fetch: Fetch, run: Run, dtype: torch.dtype, device: torch.device) -> Tables:
    architecture = Architecture.from_config(model.config)
    entries = architecture.payload(run.plans, dtype)
    check_payload_fits(entries, device)
    with plain_maths(device):
        embeddings, payload = _embed(model, run.plans, device), empty_results(entries, device)
        for name in architecture.projections():
            fill(payload, name, *fetch(name), embeddings)
        return Tables(architecture, run.plans, embeddings, payload["block_params"], payload["final_params"])


def load_tables(
    sidecar: AdaLNSidecar, model: Any, weights: Any, adapter: FilePath | None, run: Run, device: torch.device
) -> Tables:
    """Also checks that the model's own embedder finds every plan of the run."""
    tables = sidecar.load(weights, device=device, adapter=adapter)._tables
    assert tables is not None
    with plain_maths(device):
        if any(tables.find(tensor_digest(embedding)) is None for embedding in _embed(model, run.plans, device)):
            raise ValueError(_rounds_differently(sidecar, "the time embedder"))
    return tables


def _compare_sample(sidecar: AdaLNSidecar, tables: Tables, model: Any, fetch: Fetch) -> None:
    """A manifest does not name the processor, so try both shapes of projection on a plan of each length."""
    first, *_, last = owners(model)
    places = list({len(plan): place for place, plan in enumerate(tables.plans)}.values())
    with plain_maths(tables.device):
        embeddings = _embed(model, [tables.plans[place] for place in places], tables.device)
        for name in (first, last):
            weight, bias = (tensor.to(tables.device) for tensor in fetch(name))
            for place, embedding in zip(places, embeddings, strict=True):
                if not project(embedding, weight, bias).equal(tables.rows(place, name)):
                    raise ValueError(_rounds_differently(sidecar, name))


def _rounds_differently(sidecar: AdaLNSidecar, what: str) -> str:
    return (
        f"cannot use the sidecar {sidecar.path}: {what} gives other bits here than where it was built. Build it "
        "again on this machine, or leave it out to have the tables built from the schedulers"
    )


def _embed(model: Any, plans: list[Plan], device: torch.device) -> list[Tensor]:
    """By the model's own layers, on the device that will run them."""
    embedder, dtype = model.time_embedder, get_parameter_dtype(model.time_embedder)
    weights = {name: parameter.to(device) for name, parameter in embedder.named_parameters()}
    features = (model.time_proj(torch.tensor(plan, dtype=torch.float32, device=device)) for plan in plans)
    return [functional_call(embedder, weights, (rows.to(dtype),)) for rows in features]


def _plain_linears(model: Any) -> dict[str, Any]:
    linears = {name: owner.linear for name, owner in owners(model).items()}
    for name, linear in linears.items():
        if type(linear) is not nn.Linear or type(linear.weight) is not nn.Parameter:
            raise ValueError(
                f"tables need plain linear layers, but {name} is adapted, quantised or sharded. For a LoRA, call "
                "fuse_lora() and unload_lora_weights() first"
            )
        if is_hooked(linear) or linear.weight.is_meta:
            raise ValueError(f"{name} has a hook or is offloaded, which tables would bypass: attach first")
        if linear.weight.dtype != linears[FINAL].weight.dtype:
            raise ValueError(f"{name} is {linear.weight.dtype}, and {FINAL} is not: tables need one dtype")
    return linears


def _is_group_offloaded(module: nn.Module) -> bool:
    return hasattr(module, "_diffusers_hook") and "group_offloading" in vars(module._diffusers_hook)["hooks"]


def _component(pipeline: object, variant: str | None) -> nn.Module:
    names = [_COMPONENTS[variant]] if variant else list(_COMPONENTS.values())
    loaded = [module for name in names if isinstance(module := getattr(pipeline, name, None), nn.Module)]
    if not loaded:
        raise ValueError(f"the pipeline has not loaded its {' or '.join(names)}: call load_components() first")
    if len(loaded) > 1:
        raise ValueError("the pipeline has two transformers, and each takes its own cache: give mode to choose one")
    return loaded[0]


def _find_model(module: nn.Module) -> Any:
    """Inside the wrappers of PEFT and `torch.compile` too."""
    for part in module.modules():
        if isinstance(part, MiniMaxH3Transformer3DModel):
            return part
    raise TypeError(f"target must be a MiniMaxH3Transformer3DModel or its pipeline, got {type(module).__name__}")
