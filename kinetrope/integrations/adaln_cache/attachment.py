"""The cache's place inside diffusers' MiniMax H3.

It stands in for the linear layers alone. Both the stock blocks and `kinetrope.patch`'s call those as modules, so it
works under either.
"""

from typing import Any

import torch
from torch import Tensor, nn

from kinetrope import _torch
from kinetrope._tensors import is_capturing
from kinetrope._torch import write_count
from kinetrope.integrations._methods import OURS, Replacement, is_hooked
from kinetrope.integrations.adaln_cache.layout import Architecture
from kinetrope.integrations.adaln_cache.memo import Memo
from kinetrope.integrations.adaln_cache.schedule import Run
from kinetrope.integrations.adaln_cache.tables import Tables, tensor_digest

ATTACHMENT = f"{OURS}_adaln_cache"
_RELEASED = "the AdaLN projections were released"


def owners(model: Any) -> dict[str, Any]:
    """The modules that hold a projection as their `linear`, by its native name."""
    modules = [*(block.adaln_proj for block in model.transformer_blocks), model.norm_out]
    return dict(zip(Architecture.from_config(model.config).projections(), modules, strict=True))


def embedder_dtype(model: Any) -> torch.dtype:
    """What diffusers casts the time embedder's input to."""
    from diffusers.models.modeling_utils import get_parameter_dtype

    return get_parameter_dtype(model.time_embedder)


class Attachment:
    """Hooks are bound methods, so that they follow a deep copy of the model."""

    def __init__(self, model: Any, cache: Memo) -> None:
        cache.watch(model)
        self.model, self.cache = model, cache
        self.released: tuple[Tables, Run] | None = None
        self._timesteps: Tensor | None = None
        self.selected: tuple[Tensor, int | None] | None = None
        self.hooks = [model.time_embedder.register_forward_hook(self._after_embedding)]
        self._layers = [_CachedLayer(self, name, owner) for name, owner in owners(model).items()]
        vars(model)[ATTACHMENT] = self

    def release(self, tables: Tables, run: Run) -> None:
        for layer in self._layers:
            layer.remove()
            layer.owner.linear = ReleasedProjection(layer, tables)
        self.model.time_embedder.requires_grad_(False)  # no gradient can reach it now
        self.hooks.append(self.model.time_proj.register_forward_pre_hook(self._before_embedding))
        self.released = tables, run

    def remove(self) -> None:
        if self.released:
            raise ValueError(f"cannot detach: {_RELEASED}, so the model needs its cache. Load it again instead")
        for layer in self._layers:
            layer.remove()
        for hook in self.hooks:
            hook.remove()
        del vars(self.model)[ATTACHMENT]

    def _before_embedding(self, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._timesteps = args[0] if args else None

    def _after_embedding(self, _: nn.Module, __: object, embedding: Tensor) -> None:
        if not self.released:
            self.cache.prepare(embedding)
        else:
            self._select(None if torch.compiler.is_compiling() else embedding)

    @_torch.never_compiled
    def _select(self, embedding: Tensor | None) -> None:
        """Hand each released projection its rows for this forward, or say why there are none."""
        assert self.released
        (tables, run), embedder = self.released, self.model.time_embedder
        timesteps, self._timesteps, self.selected = self._timesteps, None, None
        if embedding is None:  # a compiler's embedding may round differently from the one that the tables know
            embedding = embedder.forward(self.model.time_proj.forward(timesteps).to(embedder_dtype(self.model)))
        if torch.is_autocast_enabled(embedding.device.type):
            raise ValueError(f"{_RELEASED}, and their tables do not hold under autocast: turn it off")
        if is_capturing(embedding.device):
            raise ValueError(f"{_RELEASED}, and their rows are chosen on the host: a CUDA graph cannot hold the model")
        if embedding.device.type != tables.device.type:
            raise ValueError(
                f"{_RELEASED} for {tables.device.type}, and the model is on {embedding.device.type}, which rounds "
                f"differently. Load it again, and pass device='{embedding.device}' to attach or load_transformer"
            )
        if changed := tables.environment_change(embedding.device):
            raise ValueError(f"{_RELEASED}, and {changed}. Change that back, or load the model and attach again")
        place = tables.by_digest.get(tensor_digest(embedding))
        if place is None:
            plan = () if timesteps is None else tuple(timesteps.flatten().tolist())
            if plan in tables.plans:
                raise ValueError(f"{_RELEASED}, and the time embedder has since been changed or cast: load it again")
            raise ValueError(f"{_RELEASED}, and timesteps {list(plan)!s:.200} are not in the cache. {run.advice(plan)}")
        for layer in self._layers:
            layer.owner.linear.rows = tables.rows(place, layer.name)
        self.selected = embedding, write_count(embedding)


class _CachedLayer(Replacement):
    """One projection. Its owner is given the embedding, but the layer itself only an activation of it."""

    exact = True

    def __init__(self, attachment: Attachment, name: str, owner: Any) -> None:
        # Under an adapter, the base layer is the one that stays when the adapter is unloaded.
        super().__init__(getattr(owner.linear, "base_layer", owner.linear))
        self.attachment, self.name, self.owner = attachment, name, owner
        self._embedding: Tensor | None = None
        attachment.hooks.append(owner.register_forward_pre_hook(self._note_embedding, with_kwargs=True))
        self.install()  # a layer that is out of reach is hooked, so its results could not be reused anyway

    def run(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or (embedding := self.take_embedding()) is None:
            return self.original(input)
        return self.attachment.cache.project(self.name, self.owner.linear, embedding, lambda: self.original(input))

    def remove(self) -> None:
        super().remove()
        if "forward" not in vars(self.module):  # no wrapper can call it now, and it must not keep the weights
            self.module = None

    def take_embedding(self) -> Tensor | None:
        """What the owner's current call was given, if that is certain."""
        embedding, self._embedding = self._embedding, None
        return embedding

    def _note_embedding(self, owner: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        if not torch.compiler.is_compiling():
            given = args[len(args) > 1] if args and "temb" not in kwargs else kwargs.get("temb")
            self._embedding = given if _torch.count_forward_pre_hooks(owner) == 1 else None  # another could swap it


class ReleasedProjection(nn.Module):
    """Stands where a projection was, and returns what it would have."""

    def __init__(self, layer: _CachedLayer, tables: Tables) -> None:
        super().__init__()
        self._layer = layer
        self.rows: Tensor | None = None
        # diffusers casts the activation to the dtype of the layer's first tensor.
        weight = layer.owner.linear.weight
        device = tables.device if weight.is_meta else weight.device
        self.register_buffer("dtype_marker", torch.empty(0, dtype=tables.dtype, device=device), persistent=False)
        self.register_load_state_dict_pre_hook(ReleasedProjection._refuse_weights)

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad:
            raise ValueError(f"{_RELEASED}, so no gradient can reach the timestep or its embedder: freeze them")
        rows = self.rows if torch.compiler.is_compiling() else self._find_rows(input)
        if rows is None:
            raise ValueError(f"{_RELEASED}, and this embedding is not in the cache: call the whole model")
        if input.dtype != rows.dtype:
            raise ValueError(f"{_RELEASED} in {rows.dtype}, and the model is now in {input.dtype}: load it again")
        return rows.to(input.device, copy=True)

    def extra_repr(self) -> str:
        return "AdaLNCache released its weights: load and fuse adapters before attaching"

    def _find_rows(self, input: Tensor) -> Tensor | None:
        layer, attachment = self._layer, self._layer.attachment
        assert attachment.released
        (tables, _), selected, embedding = attachment.released, attachment.selected, layer.take_embedding()
        if selected and selected[0] is embedding and write_count(selected[0]) == selected[1] and not is_hooked(self):
            rows = self.rows
        else:
            place = None if tables.environment_change(input.device) else tables.find_input(input)
            rows = None if place is None else tables.rows(place, layer.name)
        attachment.cache.table_hits += rows is not None
        return rows

    def _refuse_weights(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Even with `strict=False`: to ignore new weights would be to go on serving the old ones' results."""
        if any(name.startswith(prefix) for name in state_dict):
            args[-1].append(f"cannot load {prefix}weight: {_RELEASED}. Load the model again instead")
