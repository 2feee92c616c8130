"""What a checkpoint says of NaViT: its sizes and settings, and where its tensors are, by the hub's names or vLLM's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kinetrope._checks import check_choice
from kinetrope.models.checkpoint import Share, Tensors, check_names
from kinetrope.models.configs import Layers, Positive, Size, check_heads, from_file, refuse_unknown, section, validate

FULL, WINDOW = "full_attention", "window_attention"
# They are read or checked under another name, or belong to the language model.
_OTHER_KEYS = (
    "vision_config text_config audio_config rope_parameters rope_type hidden_act projector_hidden_act out_hidden_size "
    "max_position_embeddings tie_word_embeddings"
).split()


@dataclass(frozen=True, kw_only=True)
class NaViTConfig:
    """The defaults are the published tower's, which both models share. Only `text_hidden_size` is Spark's alone.

    Attributes:
        pos_emb_height, pos_emb_width: the size in patches of the position table, and of a window.
        layer_types: by default every fourth layer and the last are full, and the others windowed.
        position_order: `"reference"` reads the position table as the model was trained to, with an image's height
            and width exchanged. `"raster"` reads it in place. They agree on square images.
        projection: whether the model holds the projection into the language model.
    """

    hidden_size: Size = 1536
    num_attention_heads: Size = 16
    intermediate_size: Size = 8960
    num_hidden_layers: Layers = 50
    layer_types: tuple[str, ...] | None = None
    patch_size: Size = 14
    patch_temporal: Size = 2
    merge_size: Size = 2
    pos_emb_height: Size = 32
    pos_emb_width: Size = 32
    rope_theta: Positive = 10000.0
    layer_norm_eps: Positive = 1e-5
    projector_hidden_size: Size = 4096
    text_hidden_size: Size = 8192
    rms_norm_eps: Positive = 1e-5
    position_order: str = "reference"
    projection: bool = False

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "NaViTConfig":
        """Read the whole model's `config.json`. A key that it leaves out has its default, as in transformers."""
        check_choice("model_type", values.get("model_type"), ("muse_spark", "muse_glimmer"))
        vision, text = section(values, "vision_config"), section(values, "text_config")
        rope = section(vision, "rope_parameters")
        check_choice("rope_type", rope.get("rope_type", "default"), ("default", "axial"))
        check_choice("hidden_act", vision.get("hidden_act", "gelu"), ("gelu",))
        check_choice("projector_hidden_act", values.get("projector_hidden_act", "gelu"), ("gelu",))
        found = {
            **vision,
            **rope,
            "projector_hidden_size": values.get("projector_hidden_size", cls.projector_hidden_size),
            "text_hidden_size": text.get("hidden_size", 8192 if values["model_type"] == "muse_spark" else 6656),
            "rms_norm_eps": text.get("rms_norm_eps", cls.rms_norm_eps),
        }
        refuse_unknown("NaViT", {**values, **vision, **rope}, cls, _OTHER_KEYS)
        return from_file("NaViT", cls, found, _OTHER_KEYS)

    def __post_init__(self) -> None:
        validate(self)
        check_choice("position_order", self.position_order, ("reference", "raster"))
        check_heads(self, "hidden_size", "num_attention_heads")
        if self.layer_types is not None:
            if len(self.layer_types) != self.num_hidden_layers:
                raise ValueError(f"layer_types must list {self.num_hidden_layers} layers, got {self.layer_types!r:.80}")
            for kind in self.layer_types:
                check_choice("layer_types", kind, (FULL, WINDOW))

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def grid(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """The segments of an image `[3,h,w]` or a clip `[T,3,h,w]`, and the height and width of each in patches."""
        if len(shape) not in (3, 4) or shape[-3] != 3 or min(shape) < 1:
            raise ValueError(f"expected an image [3,h,w] or a clip [T,3,h,w], not empty, got {list(shape)}")
        frames, height, width = shape[0] if len(shape) == 4 else self.patch_temporal, shape[-2], shape[-1]
        side = self.patch_size * self.merge_size  # of an output token
        if height % side or width % side:
            raise ValueError(f"height and width must be multiples of {side}, got {list(shape)}")
        if frames % self.patch_temporal:
            raise ValueError(f"a clip must have a multiple of {self.patch_temporal} frames, got {list(shape)}")
        return frames // self.patch_temporal, height // self.patch_size, width // self.patch_size

    def count_tokens(self, shape: Sequence[int]) -> int:
        """The tokens that an image `[3,h,w]` or a clip `[T,3,h,w]` of this shape gives."""
        segments, height, width = self.grid(shape)
        return segments * height * width // self.merge_size**2


# By the start of our name. Inside a layer, ours are the hub's, with q, k and v stacked.
_HUB = {
    "patch_embedding.": "model.vision_tower.patch_embedder.patch_embedding.",
    "position_table": "model.vision_tower.patch_embedder.position_embedding_table.weight",
    "adapter.": "model.vision_adapter.",
    "projection.": "model.vision_projection.",
    "": "model.vision_tower.",
}
_SPARK_PARTS = {"norm1": "ln_1", "norm2": "ln_2", "proj": "out_proj", "fc1": "c_fc", "fc2": "c_proj"}
_GLIMMER_PARTS = {**_SPARK_PARTS, "proj": "o_proj"}


def _in_vllm(tower: str, layers: str, adapter: str) -> dict[str, str]:
    inside = {"patch_embedding.": "conv1_linear.", "position_table": "positional_embedding_vlm", "layers.": layers}
    starts = {ours: tower + theirs for ours, theirs in inside.items()}
    return starts | {"adapter.": adapter, "projection.": "vision_projection.", "": tower}


_VLLM_NAMINGS = (
    (_in_vllm("vision_model.", "encoder.layers.", "vision_model.adapter."), _SPARK_PARTS),
    (_in_vllm("vision_encoder.", "transformer.", "vision_adapter."), _GLIMMER_PARTS),
    # Glimmer's layers under Spark's prefix.
    (_in_vllm("vision_model.", "transformer.", "vision_model.adapter."), _GLIMMER_PARTS),
)


def hub_names(name: str) -> list[str]:
    """The hub's tensors whose rows, stacked, make one of ours."""
    name = _rename(name, _HUB, {})
    return [name.replace("qkv_proj", f"{part}_proj") for part in "qkv"] if "qkv_proj" in name else [name]


def check_all_used(tensors: Tensors, names: Sequence[str]) -> None:
    """That a model with these `names` reads all of the tower. The language model's tensors are none of its business."""
    parts = [pair for starts, _ in ((_HUB, {}), *_VLLM_NAMINGS) for pair in starts.items()]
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
