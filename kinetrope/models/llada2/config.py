"""What a checkpoint says of LLaDA2: its sizes, and where its tensors are, with experts apart or merged by layer."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, product
from typing import Any

from torch import Tensor

from kinetrope._checks import check_choice, check_head_dim, check_int
from kinetrope.models.checkpoint import Share, Tensors, check_names
from kinetrope.models.configs import Count, Layers, Positive, Size, check_divides, checked, from_file, section, validate

# Keys that would change the model, with the values that every published checkpoint gives them.
_FIXED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu",),
    "use_bias": (False,),
    "use_qkv_bias": (False,),
    "use_qk_norm": (True,),
    "tie_word_embeddings": (False,),
}
# The published files have these, and upstream's forward reads none of them.
_WITHOUT_EFFECT = (
    "rotary_dim norm_topk_prob score_function moe_router_enable_expert_bias norm_head norm_softmax max_window_layers "
    "sliding_window use_sliding_window use_rmsnorm using_split_qkv_in_self_attention"
).split()


@dataclass(frozen=True, kw_only=True)
class LLaDA2Config:
    """The defaults are those of LLaDA2.0-mini, which has 16 B parameters.

    Attributes:
        first_k_dense_replace: how many leading layers have a plain MLP, of width `intermediate_size`.
        n_group, topk_group: the experts are cut into `n_group` runs, and a token chooses within its best few.
        expert_capacity, block_size: LLaDA2.2's routing, which replaces that one. Each run of `block_size` tokens
            shares `expert_capacity` experts, among which its tokens choose.
        delete_token_id, split_token_id: LLaDA2.2's edit marks, which are never generated here.
    """

    hidden_size: Size = 2048
    num_hidden_layers: Layers = 20
    num_attention_heads: Size = 16
    num_key_value_heads: Size = 4
    head_dim: Size = 128
    partial_rotary_factor: Positive = 0.5
    rope_theta: Positive = 600000.0
    first_k_dense_replace: Count = 1
    intermediate_size: Size = 5120
    moe_intermediate_size: Size = 512
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    n_group: Size = 8
    topk_group: Size = 4
    num_shared_experts: Count = 1
    routed_scaling_factor: Positive = 2.5
    vocab_size: Size = 157184
    rms_norm_eps: Positive = 1e-6
    max_position_embeddings: Size = 32768
    expert_capacity: int | None = None
    block_size: int | None = None
    delete_token_id: int | None = None
    split_token_id: int | None = None

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "LLaDA2Config":
        """Read a `config.json`. A key that it leaves out has its default, except that `head_dim` is then derived."""
        check_choice("model_type", values.get("model_type"), ("llada2_moe", "llada2_moe_veomni"))
        for key, allowed in _FIXED.items():
            check_choice(key, values.get(key, allowed[0]), allowed)
        rope = {**section(values, "rope_scaling"), **section(values, "rope_parameters")}
        check_choice("rope_type", rope.get("rope_type", rope.get("type", "default")), ("default",))
        found = {**values, **rope}
        if found.get("head_dim") is None:
            sizes = ("hidden_size", "num_attention_heads")
            width, heads = (checked(key, found.get(key, getattr(cls, key)), Size) for key in sizes)
            found["head_dim"] = width // heads
        rotary = ("rope_scaling", "rope_parameters", "rope_type", "type")
        return from_file("LLaDA2", cls, found, [*_FIXED, *_WITHOUT_EFFECT, *rotary])

    def __post_init__(self) -> None:
        validate(self)
        check_head_dim("head_dim", self.head_dim)
        check_divides(self, "num_key_value_heads", "num_attention_heads")
        if self._rotary_dim % 2 or not 2 <= self._rotary_dim <= self.head_dim:
            raise ValueError(
                f"partial_rotary_factor must give an even number of the {self.head_dim} channels, "
                f"got {self.partial_rotary_factor}"
            )
        if self.num_experts % self.n_group or self.num_experts < 2 * self.n_group:
            raise ValueError(
                f"n_group must cut the {self.num_experts} experts into equal groups of 2 or more, got {self.n_group}"
            )
        check_int("topk_group", self.topk_group, 1, self.n_group)
        eligible = self.topk_group * self.num_experts // self.n_group
        if self.expert_capacity is not None:
            check_int("expert_capacity", self.expert_capacity, 1, self.num_experts)
            check_int("with expert_capacity, block_size", self.block_size, 1, self.max_position_embeddings)
            eligible = self.expert_capacity
        for name in ("delete_token_id", "split_token_id"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), 0, self.vocab_size - 1)
        check_int("num_experts_per_tok", self.num_experts_per_tok, 1, eligible)

    @property
    def _rotary_dim(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)


def check_block_length(config: LLaDA2Config, block_length: int) -> None:
    if config.expert_capacity is not None and block_length % (config.block_size or 1):
        raise ValueError(
            f"block_length must be a multiple of the {config.block_size} tokens that this model routes together, "
            f"got {block_length}"
        )


def sparse_layers(config: LLaDA2Config) -> range:
    """Those that have experts."""
    return range(config.first_k_dense_replace, config.num_hidden_layers)


def expert_size(config: LLaDA2Config) -> int:
    """The parameters of one routed expert."""
    return 3 * config.hidden_size * config.moe_intermediate_size


def hub_names(name: str) -> list[str]:
    """The hub's tensors whose rows, stacked, make one of ours."""
    name = name if name.startswith("lm_head") else f"model.{name}"
    return [name.replace("gate_up_proj", part) for part in ("gate_proj", "up_proj")] if "gate_up" in name else [name]


def expert_names(layer: int, expert: int) -> list[str]:
    """In the order of `weights_of`."""
    return [f"layers.{layer}.mlp.experts.{expert}.{part}.weight" for part in ("gate_up_proj", "down_proj")]


def every_expert(config: LLaDA2Config) -> Iterator[tuple[int, int]]:
    return product(sparse_layers(config), range(config.num_experts))


def check_complete(tensors: Tensors, config: LLaDA2Config, others: Iterable[str]) -> None:
    """The index before tens of GiB are downloaded, and then every shard's header before they are read."""
    ours = chain(others, chain.from_iterable(expert_names(*where) for where in every_expert(config)))
    experts: dict[str, int | None] = {}
    for name in chain.from_iterable(map(hub_names, ours)):
        stored, expert = _stored_as(tensors, name)
        experts[stored] = expert
        if stored not in tensors:  # at once, since a wrong config can ask for a billion
            raise ValueError(f"the checkpoint has no tensor {name!r}: is it of another model?")
    check_names("LLaDA2 with this config", (), set(tensors) - set(experts))
    for stored, expert in experts.items():
        shape = tensors.shape(stored)
        if expert is not None and (len(shape) != 3 or shape[0] != config.num_experts):
            raise ValueError(
                f"{stored} is {list(shape)} in the checkpoint, but must stack {config.num_experts} matrices"
            )


def fetch(tensors: Tensors, name: str) -> Tensor:
    names, experts = zip(*(_stored_as(tensors, each) for each in hub_names(name)), strict=True)
    if experts[0] is None:
        return tensors.stacked(names)
    one = Share(0, tensors.shape(names[0])[0], experts[0], experts[0] + 1)
    return tensors.stacked(names, one).flatten(0, 1)


def _stored_as(tensors: Tensors, name: str) -> tuple[str, int | None]:
    """The stored name and, if that merges a layer's experts, which of them this is."""
    found = None if name in tensors else re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.weight", name)
    if found and (merged := f"{found[1]}.{found[3]}") in tensors:
        return merged, int(found[2])
    return name, None
