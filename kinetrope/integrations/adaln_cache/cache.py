"""`AdaLNCache`: the memo, and its two ways into diffusers' MiniMax H3."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor, nn
from torch.func import functional_call

from kinetrope.integrations import diffusers_internals
from kinetrope.integrations._methods import is_hooked
from kinetrope.integrations.adaln_cache import layout, schedule, tables
from kinetrope.integrations.adaln_cache.attachment import ATTACHMENT, Attachment, embedder_dtype, owners
from kinetrope.integrations.adaln_cache.layout import FINAL, Architecture, FilePath, StoredTransformer
from kinetrope.integrations.adaln_cache.memo import DEFAULT_BYTES, Memo
from kinetrope.integrations.adaln_cache.schedule import Run, Timesteps
from kinetrope.integrations.adaln_cache.sidecar import AdaLNSidecar
from kinetrope.integrations.adaln_cache.tables import GetProjection, Tables, plain_maths, tensor_digest
from kinetrope.models.building import Device, check_fits, placement
from kinetrope.models.checkpoint import check_names, load_into
from kinetrope.models.configs import MAX_LAYERS, NonNegative, Size

_COMPONENTS = {"fl2va": "transformer", "ref2va": "transformer_ref"}

_Layers = Annotated[int, msgspec.Meta(ge=0, le=MAX_LAYERS)]  # there may be no refiner


class AdaLNCache(Memo):
    """Reuses projections of a timestep embedding, bit for bit. One serves one model, one forward at a time.

    For diffusers' MiniMax H3, call `attach` or `load_transformer`. In your own model, call `watch` once, and in each
    forward `prepare` and then `project`.

    Args:
        max_bytes: the most that stored results may take; 0 turns the memo off. Nothing is evicted, since a schedule
            longer than the budget would then never hit.
        group: the ranks of a tensor-parallel model. They vote, so that all skip a collective or none does.

    Attributes:
        hits, misses: projections that were, and were not, found among the stored results.
        table_hits: projections read from a sidecar, or from the tables built on attaching.
        nbytes: what the stored results take.
    """

    @classmethod
    def attach(
        cls,
        target: object,
        *,
        sidecar: FilePath | None = None,
        adapter: FilePath | None = None,
        mode: str | Sequence[str] | None = None,
        num_inference_steps: int | None = None,
        sigmas: Sequence[float] | None = None,
        schedulers: Sequence[Any] | None = None,
        release: bool = False,
        device: Device = None,
        max_bytes: int = DEFAULT_BYTES,
    ) -> "AdaLNCache":
        """Give diffusers' `MiniMaxH3Transformer3DModel`, or its pipeline, a cache. If this raises, nothing changed.

        With only `target`, this is the memo, or returns the cache that it already has. With a run and no sidecar, the
        tables are built from the schedulers. With both, the sidecar must cover the run.

        Args:
            adapter: the file of the adapter that is fused into the weights, if the sidecar was built with one.
            mode: the run's mode, or several of one transformer. By default the sidecar's.
            num_inference_steps, sigmas: the run, as diffusers' `set_timesteps` takes it. By default the sidecar's.
            schedulers: for video and for audio. By default the pipeline's. They are not changed.
            release: free the projections' weights. From then on only the tables' timesteps can be run.
            device: where the model will run, if it is elsewhere now. By default the pipeline's or the model's.
        """
        model_class, cache = _model_class("attach"), cls(max_bytes)
        pipeline = None if isinstance(target, nn.Module) else target
        modes, steps = schedule.modes_of(mode), schedule.steps_of(num_inference_steps, sigmas)
        file = _open_sidecar(sidecar, adapter, modes)
        model = _find_model(model_class, target, (file.schedule.mode,) if file else modes)
        earlier = vars(model).get(ATTACHMENT)
        if not (file or steps or release):
            if earlier:
                return earlier.cache
            Attachment(model, cache)
            return cache
        run = _covered_run(modes, steps, schedulers, pipeline, file)
        if earlier and earlier.released:
            raise ValueError(f"the projections were already released, for {earlier.released[1]}: load the model again")

        linears = _plain_linears(model)
        if release and any(map(diffusers_internals.offload_group, model.modules())):
            raise ValueError("group offloading holds on to the projections' weights: attach before enabling it")
        device, _ = placement(device or diffusers_internals.execution_device(pipeline) or model.device, None)
        weights = {name: (linear.weight, linear.bias) for name, linear in linears.items()}
        if file is None:
            results = _build_tables(model, weights.__getitem__, run, linears[FINAL].weight.dtype, device)
        else:
            first, *_, last = weights  # one of each shape
            sample = {name: weights[name] for name in (first, last)}
            results = _checked_tables(file.load(model.state_dict(), device=device, adapter=adapter), model, run, sample)

        # Everything has been checked and computed, and only now is the model changed.
        if earlier:
            earlier.cache.detach()
        attachment = Attachment(model, cache)
        if release:
            attachment.release(results, run)
        else:
            cache._use(results, model, file)
        return cache

    @classmethod
    def load_transformer(
        cls,
        hub_name_or_folder: FilePath,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        revision: str | None = None,
        sidecar: FilePath | None = None,
        adapter: FilePath | None = None,
        mode: str | Sequence[str] | None = None,
        num_inference_steps: int | None = None,
        sigmas: Sequence[float] | None = None,
        schedulers: Sequence[Any] | None = None,
    ) -> nn.Module:
        """diffusers' `MiniMaxH3Transformer3DModel`, as `attach(release=True)` leaves it, without ever holding more.

        With a sidecar, the projections are only hashed, on the host. Without one, they pass through the device one at a
        time. `device` is where the model will run. `dtype` is bfloat16 by default; the layers that diffusers keeps in
        float32 stay so.
        """
        model_class, cache = _model_class("load_transformer"), cls()
        device, dtype = placement(device, dtype or torch.bfloat16)
        if sidecar is not None and dtype != torch.bfloat16:
            raise ValueError(f"dtype must be torch.bfloat16 with a sidecar, got {dtype}")
        modes, steps = schedule.modes_of(mode), schedule.steps_of(num_inference_steps, sigmas)
        file = _open_sidecar(sidecar, adapter, modes)
        run = _covered_run(modes, steps, schedulers, None, file)
        source = StoredTransformer(hub_name_or_folder, schedule.variant_of(run.modes[0]), revision)
        tensors = source.tensors
        model = _lay_out(model_class, source, dtype, device)
        stored_as = {layout.native_module(module): module for module, _ in model.named_modules()}

        def fetch(name: str) -> tuple[Tensor, Tensor]:
            return tensors[f"{stored_as[name]}.weight"].to(dtype), tensors[f"{stored_as[name]}.bias"].to(dtype)

        # The tables come first, so that a sidecar that does not fit is refused before the model is read.
        load_into(model.time_embedder, lambda key: tensors[f"time_embedder.{key}"], device=device)
        if file is None:
            results = _build_tables(model, fetch, run, dtype, device)
        else:
            results = _checked_tables(file.load(source, device=device, adapter=adapter), model, run, sample={})
        Attachment(model, cache).release(results, run)
        load_into(model, tensors.__getitem__, device=device)
        return model.eval()

    def detach(self) -> None:
        """Undo `attach` or `watch`, and clear. A model whose projections were released cannot do without its cache."""
        if self._model_hooks is not None and ATTACHMENT in vars(self._model_hooks.module):
            vars(self._model_hooks.module)[ATTACHMENT].remove()
        super().detach()


def _model_class(method: str) -> Any:
    try:
        from diffusers import MiniMaxH3Transformer3DModel
    except ImportError as error:
        raise ImportError(f"AdaLNCache.{method} needs diffusers 0.43 or later: pip install -U diffusers") from error
    return MiniMaxH3Transformer3DModel


def _open_sidecar(path: FilePath | None, adapter: FilePath | None, modes: Sequence[str]) -> AdaLNSidecar | None:
    if path is None and adapter is not None:
        raise ValueError("adapter names the file that a sidecar was built with, but no sidecar was given")
    return None if path is None else AdaLNSidecar(path, variant=schedule.variant_of(modes[0]) if modes else None)


def _covered_run(
    modes: tuple[str, ...], steps: dict[str, Any], schedulers: Any, pipeline: object, sidecar: AdaLNSidecar | None
) -> Run:
    run = schedule.describe_run(modes, steps, schedulers, pipeline, sidecar.schedule if sidecar else None)
    if sidecar:
        schedule.check_covers(sidecar.schedule, run, sidecar.path)
    return run


def _find_model(model_class: Any, target: object, modes: Sequence[str]) -> Any:
    """In a pipeline, the one for these modes. It may be inside the wrappers of PEFT and `torch.compile`."""
    if not isinstance(target, nn.Module) and any(hasattr(target, name) for name in _COMPONENTS.values()):
        names = [_COMPONENTS[schedule.variant_of(modes[0])]] if modes else list(_COMPONENTS.values())
        loaded = [module for name in names if isinstance(module := getattr(target, name, None), nn.Module)]
        if not loaded:
            raise ValueError(f"the pipeline has not loaded its {' or '.join(names)}: call load_components() first")
        if len(loaded) > 1:
            raise ValueError("the pipeline has two transformers, and each takes its own cache: give mode to choose one")
        target = loaded[0]
    for part in target.modules() if isinstance(target, nn.Module) else ():
        if isinstance(part, model_class):
            return part
    raise TypeError(f"target must be a MiniMaxH3Transformer3DModel or its pipeline, got {type(target).__name__}")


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


def _build_tables(model: Any, fetch: GetProjection, run: Run, dtype: torch.dtype, device: torch.device) -> Tables:
    architecture = Architecture.from_config(model.config)
    with plain_maths(device):
        payload = tables.empty_results(architecture.payload(run.plans, dtype), run.plans, device)
        tables.compute(payload, architecture.projections(), _embed(model, run.plans, device), fetch, None)
        return Tables(architecture, run.plans, payload)


def _checked_tables(sidecar: AdaLNSidecar, model: Any, run: Run, sample: Mapping[str, tuple[Tensor, Tensor]]) -> Tables:
    """A manifest does not name the processor. So the model's own embedder must find every plan of the run, and each
    projection of the `sample` must give the stored rows for a plan of each length."""
    results, by_length = sidecar._tables, {}
    assert results is not None
    other_bits = (
        "gives other bits here than where it was built. Build it again on this machine, or leave it out to have the "
        "tables built from the schedulers"
    )
    with sidecar._refusing(), plain_maths(results.device):
        for embedding in _embed(model, run.plans, results.device):
            if (place := results.by_digest.get(tensor_digest(embedding))) is None:
                raise ValueError(f"the time embedder {other_bits}")
            by_length[len(embedding)] = place, embedding
        for name, tensors in sample.items():
            weight, bias = (tensor.to(results.device) for tensor in tensors)
            for place, embedding in by_length.values():
                if not tables.project(embedding, weight, bias).equal(results.rows(place, name)):
                    raise ValueError(f"{name} {other_bits}")
    return results


def _embed(model: Any, plans: list[Timesteps], device: torch.device) -> list[Tensor]:
    """By the model's own layers, on the device that will run them."""
    embedder, dtype = model.time_embedder, embedder_dtype(model)
    weights = {name: parameter.to(device) for name, parameter in embedder.named_parameters()}
    features = (model.time_proj(torch.tensor(plan, dtype=torch.float32, device=device)) for plan in plans)
    return [functional_call(embedder, weights, (rows.to(dtype),)) for rows in features]


def _lay_out(model_class: Any, source: StoredTransformer, dtype: torch.dtype, device: torch.device) -> Any:
    """On the meta device, each weight in the dtype that diffusers' `from_pretrained` would give it."""
    if "norm_out.linear.weight" not in source.tensors:
        raise ValueError(f"{source.name} has the native layout, and diffusers' model needs diffusers' own")
    with torch.device("meta"):
        model = model_class.from_config(source.config(lambda config: _checked_config(model_class, config)))
    check_names("MiniMax H3 with this config", (), set(source.tensors) - set(model.state_dict()))
    for name, parameter in model.named_parameters():
        wide = any(part in diffusers_internals.float32_modules(model) for part in name.split("."))
        parameter.data = parameter.data.to(torch.float32 if wide else dtype)
    kept = (parameter.nbytes for name, parameter in model.named_parameters() if not layout.native_name(name))
    check_fits("the weights", sum(kept), device)
    with torch.device("cpu"):  # its frequencies are computed, not stored
        model.rope = type(model.rope)(model.config.rope_freq_dim, model.config.rope_theta).to(device)
    return model


def _checked_config(model_class: Any, config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Each value against the kind of its default, since diffusers checks none."""
    if config.get("quantization_config"):
        raise ValueError("the model is quantised: load it with diffusers, and then attach")
    fields = []
    for name, parameter in inspect.signature(model_class).parameters.items():
        default = parameter.default
        kinds: dict[type, Any] = {float: NonNegative, int: _Layers if name.endswith("layers") else Size}
        if type(default) is tuple:
            kinds[tuple] = Annotated[list[Size], msgspec.Meta(min_length=len(default), max_length=len(default))]
        fields.append((name, kinds.get(type(default), Any), default))
    try:
        msgspec.convert(config, msgspec.defstruct("Config", fields))
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
    return config
