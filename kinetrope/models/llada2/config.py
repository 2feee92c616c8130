"""LLaDA2's sizes, under the names that a checkpoint's `config.json` uses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kinetrope._checks import check_choice, check_head_dim, check_int
from kinetrope.models.configs import check_fields, known_fields, refuse_unknown, section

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

    hidden_size: int = 2048
    num_hidden_layers: int = 20
    num_attention_heads: int = 16
    num_key_value_heads: int = 4
    head_dim: int = 128
    partial_rotary_factor: float = 0.5
    rope_theta: float = 600000.0
    first_k_dense_replace: int = 1
    intermediate_size: int = 5120
    moe_intermediate_size: int = 512
    num_experts: int = 256
    num_experts_per_tok: int = 8
    n_group: int = 8
    topk_group: int = 4
    num_shared_experts: int = 1
    routed_scaling_factor: float = 2.5
    vocab_size: int = 157184
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 32768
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
            width, heads = (found.get(key, getattr(cls, key)) for key in ("hidden_size", "num_attention_heads"))
            check_int("hidden_size", width, least=1)
            check_int("num_attention_heads", heads, least=1)
            found["head_dim"] = width // heads
        rotary = ("rope_scaling", "rope_parameters", "rope_type", "type")
        refuse_unknown("LLaDA2", found, cls, [*_FIXED, *_WITHOUT_EFFECT, *rotary])
        return cls(**known_fields(cls, found))

    def __post_init__(self) -> None:
        check_fields(self, first_k_dense_replace=0, num_shared_experts=0)
        check_head_dim("head_dim", self.head_dim)
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_key_value_heads must divide the {self.num_attention_heads} heads, got {self.num_key_value_heads}"
            )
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

    def _check_block_length(self, block_length: int) -> None:
        if self.expert_capacity is not None and block_length % (self.block_size or 1):
            raise ValueError(
                f"block_length must be a multiple of the {self.block_size} tokens that this model routes together, "
                f"got {block_length}"
            )

    @property
    def _rotary_dim(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)

    @property
    def _moe_layers(self) -> int:
        return max(self.num_hidden_layers - self.first_k_dense_replace, 0)

    @property
    def _expert_size(self) -> int:
        """The parameters of one routed expert."""
        return 3 * self.hidden_size * self.moe_intermediate_size
