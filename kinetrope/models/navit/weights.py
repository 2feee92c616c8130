"""Where each of our tensors is in a checkpoint, under the hub's names or vLLM's."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from kinetrope.models.checkpoint import Share, Tensors, check_names

# By the start of our name. Inside a layer, ours are the hub's, with q, k and v stacked.
_HUB = {
    "patch_embedding.": "model.vision_tower.patch_embedder.patch_embedding.",
    "position_table": "model.vision_tower.patch_embedder.position_embedding_table.weight",
    "adapter.": "model.vision_adapter.",
    "projection.": "model.vision_projection.",
    "": "model.vision_tower.",
}
_VLLM = {
    "patch_embedding.": "vision_model.conv1_linear.",
    "position_table": "vision_model.positional_embedding_vlm",
    "projection.": "vision_projection.",
    "layers.": "vision_model.encoder.layers.",
    "": "vision_model.",
}
_VLLM_PARTS = {"norm1": "ln_1", "norm2": "ln_2", "proj": "out_proj", "fc1": "c_fc", "fc2": "c_proj"}
_VLLM_GLIMMER = {
    "patch_embedding.": "vision_encoder.conv1_linear.",
    "position_table": "vision_encoder.positional_embedding_vlm",
    "adapter.": "vision_adapter.",
    "projection.": "vision_projection.",
    "layers.": "vision_encoder.transformer.",
    "": "vision_encoder.",
}
_VLLM_GLIMMER_PARTS = {**_VLLM_PARTS, "proj": "o_proj"}
_VLLM_NAMINGS = (
    (_VLLM, _VLLM_PARTS),
    (_VLLM_GLIMMER, _VLLM_GLIMMER_PARTS),
    ({**_VLLM, "layers.": "vision_model.transformer."}, _VLLM_GLIMMER_PARTS),  # Glimmer's layers under Spark's prefix
)


def hub_names(name: str) -> list[str]:
    """The hub's tensors whose rows, stacked, make one of ours."""
    name = _rename(name, _HUB, {})
    return [name.replace("qkv_proj", f"{part}_proj") for part in "qkv"] if "qkv_proj" in name else [name]


def check_all_used(tensors: Tensors, names: Sequence[str]) -> None:
    """That a model with these `names` reads all of the tower. The language model's tensors are none of its business."""
    parts = [(ours, theirs) for starts in (_HUB, _VLLM, _VLLM_GLIMMER) for ours, theirs in starts.items()]
    tower = tuple(theirs for ours, theirs in parts if any(name.startswith(ours) for name in names))
    used = {stored for name in names for stored in _stored_as(tensors, name)}
    check_names("NaViT with this config", (), {name for name in tensors if name.startswith(tower)} - used)


def fetch(tensors: Tensors, name: str, share: Share | None = None) -> Tensor:
    stored = _stored_as(tensors, name)
    return tensors.stacked(stored, share._replace(blocks=1) if share and len(stored) > 1 else share)


def _stored_as(tensors: Tensors, name: str) -> list[str]:
    """Names are tried against the index, so no shard is opened but the one that holds the tensor."""
    renamed = (_rename(name, *naming) for naming in _VLLM_NAMINGS)
    return next(([each] for each in renamed if each in tensors), hub_names(name))


def _rename(name: str, starts: Mapping[str, str], parts: Mapping[str, str]) -> str:
    start = next(start for start in starts if name.startswith(start))
    return starts[start] + ".".join(parts.get(part, part) for part in name.removeprefix(start).split("."))
