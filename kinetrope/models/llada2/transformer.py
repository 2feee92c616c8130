"""LLaDA2's transformer: block-causal attention and a mixture of experts. A position's logits predict its own token."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinetrope._checks import INDICES, check_int, check_range, check_tensor
from kinetrope._tensors import is_readable, without_autocast
from kinetrope._torch import KeepsPrecision
from kinetrope.models.building import Device
from kinetrope.models.llada2.config import LLaDA2Config, check_block_length
from kinetrope.models.network import Network
from kinetrope.models.quantized import takes
from kinetrope.models.residual import Residual
from kinetrope.models.streams import RingState, allocate_rings, check_state
from kinetrope.ops import RingKV, activation, attention, ring_attention, rope, rope_table, route_experts, weighted_sum


class LLaDA2State(RingState):
    """The prefix cache of independent sequences, for one block length. `LLaDA2.new_state` makes one."""

    def __init__(self, config: LLaDA2Config, rings: list[RingKV]) -> None:
        self.config, self.rings = config, rings
        self.block_length, self.length = rings[0].frame_tokens, rings[0].window * rings[0].frame_tokens

    def _positions(self, batch: int, tokens: int, stream_ids: Tensor | None) -> Tensor:
        """float64 `[batch, tokens]`: where each row's next tokens stand."""
        blocks = self._clocks(batch, stream_ids)
        positions = blocks[:, None] * self.block_length + torch.arange(tokens, device=blocks.device).double()
        beyond = positions >= self.length
        if tokens > self.length or (is_readable(beyond) and beyond.any()):
            raise ValueError(f"the state holds {self.length} tokens a stream, and {tokens} more would pass that")
        # Evicting a block would silently change the model. Where the clock cannot be read, the logits become NaN.
        return positions.masked_fill(beyond, torch.nan)


class PassInputs(NamedTuple):
    """What all the layers of one pass share."""

    cos: Tensor
    sin: Tensor
    causal_block: int | None
    stream_ids: Tensor | None
    committed: int  # the leading tokens that join the cache
    drafting: bool  # whether any logits are wanted
    refresh: bool


class Attention(nn.Module):
    def __init__(self, config: LLaDA2Config) -> None:
        super().__init__()
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.eps = config.rms_norm_eps
        self.query_key_value = nn.Linear(config.hidden_size, sum(self.heads) * config.head_dim, bias=False)
        self.query_layernorm = nn.RMSNorm(config.head_dim, self.eps)
        self.key_layernorm = nn.RMSNorm(config.head_dim, self.eps)
        self.dense = nn.Linear(self.heads[0] * config.head_dim, config.hidden_size, bias=False)

    def forward(self, x: Tensor, ring: RingKV | None, common: PassInputs) -> Tensor:
        """The heads, `[B,S,H,D]`. `dense` is left to the layer, which may have no use for it."""
        q, k, v = self.query_key_value(x).unflatten(-1, (sum(self.heads), -1)).split(self.heads, -2)
        q_weight, k_weight = self.query_layernorm.weight, self.key_layernorm.weight
        q, k = rope(q, k, common.cos, common.sin, norm="head", q_weight=q_weight, k_weight=k_weight, eps=self.eps)
        if ring is None:
            return attention(q, k, v, causal_block=common.causal_block)
        attended = ring_attention(q, k, v, ring, stream_ids=common.stream_ids, causal_block=common.causal_block)
        if common.committed:
            ring.append(k[:, : common.committed], v[:, : common.committed], stream_ids=common.stream_ids)
        return attended


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(width, 2 * hidden, bias=False)
        self.down_proj = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, refresh: bool = False) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(activation(gate, "silu", up=up, quantize=takes(self.down_proj)))


class Router(KeepsPrecision):
    """Stays in float32 under any cast. Its bias steers which experts are chosen, and has no part in their weights."""

    def __init__(self, config: LLaDA2Config) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.num_experts, config.hidden_size, dtype=torch.float32))
        self.expert_bias = nn.Parameter(torch.empty(config.num_experts, dtype=torch.float32))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, both `[T,K]`."""
        config = self.config
        count, scale = config.num_experts_per_tok, config.routed_scaling_factor
        if config.expert_capacity is not None:
            return self._within_runs(x)
        groups: dict[str, Any] = {"groups": config.n_group, "kept_groups": config.topk_group}
        return route_experts(x, self.weight, count, bias=self.expert_bias, **groups, normalise=count > 1, scale=scale)

    def _within_runs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A run of tokens keeps the experts that any of them wants most. Ties go to the lower id."""
        config, count = self.config, self.config.num_experts_per_tok
        scores = F.linear(x.to(self.weight.dtype), self.weight).sigmoid()
        merits = (scores + self.expert_bias).unflatten(0, (-1, config.block_size))
        dropped = merits.amax(1, keepdim=True).argsort(descending=True, stable=True)[..., config.expert_capacity :]
        merits = merits.scatter(2, dropped.expand(-1, merits.shape[1], -1), -torch.inf).flatten(0, 1)
        chosen = merits.argsort(descending=True, stable=True)[:, :count].sort().values
        shares = scores.gather(1, chosen)
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20) if count > 1 else shares
        return chosen, shares * config.routed_scaling_factor


class MixtureOfExperts(nn.Module):
    def __init__(self, config: LLaDA2Config) -> None:
        super().__init__()
        shared_width = config.moe_intermediate_size * config.num_shared_experts
        self.gate = Router(config)
        self.shared_experts = MLP(config.hidden_size, shared_width) if shared_width else None
        self.experts: Any = None  # placed last, since the memory that is left decides where

    def forward(self, x: Tensor, refresh: bool = False) -> Tensor:
        rows = x.flatten(0, 1)
        chosen, shares = self.gate(rows)
        shared = None if self.shared_experts is None else self.shared_experts(rows)
        return weighted_sum(self.experts(rows, chosen, refresh), shares, base=shared).view_as(x)


class Layer(nn.Module):
    def __init__(self, config: LLaDA2Config, layer: int) -> None:
        super().__init__()
        dense, self.last = layer < config.first_k_dense_replace, layer == config.num_hidden_layers - 1
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.attention = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config.hidden_size, config.intermediate_size) if dense else MixtureOfExperts(config)

    def forward(self, residual: Residual, ring: RingKV | None, common: PassInputs) -> Residual:
        h, x = residual.through(self.input_layernorm, quantize=takes(self.attention.query_key_value))
        attended = self.attention(x, ring, common)
        if self.last and not common.drafting:  # nothing after these keys and values reaches the cache
            return Residual(h)
        residual = Residual(h, self.attention.dense(attended.flatten(2)))
        eight_bits = takes(self.mlp.gate_up_proj) if isinstance(self.mlp, MLP) else None
        h, x = residual.through(self.post_attention_layernorm, quantize=eight_bits)
        return Residual(h, self.mlp(x, common.refresh))


class LLaDA2Transformer(Network):
    """The network, on the meta device and without its routed experts.

    Where those go depends on the memory that is left, so its subclass `kinetrope.pipelines.LLaDA2` places the weights.
    """

    layers: Any  # a ModuleList, whose items a type checker would take for bare modules

    def __init__(self, config: LLaDA2Config | None, quant: str | None, device: Device, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = config = self._config_or_default(config, LLaDA2Config)
        with torch.device("meta"):
            self.word_embeddings = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, config.hidden_size))
            self.layers = nn.ModuleList(Layer(config, layer) for layer in range(config.num_hidden_layers))
            self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self._quantize(self.layers, quant, device, dtype)

    def new_state(
        self, streams: int = 1, *, block_length: int = 32, length: int | None = None, storage: torch.dtype | None = None
    ) -> LLaDA2State:
        """A prefix cache for `length` tokens a stream, by default the model's limit. It never evicts.

        With a `storage`, as for `RingKV`, it is held in 8 bits.
        """
        config = self.config
        length = config.max_position_embeddings if length is None else length
        check_int("block_length", block_length, 1, config.max_position_embeddings)
        check_int("length", length, 1, config.max_position_embeddings)
        sizes = (-(-length // block_length), block_length, config.num_key_value_heads, config.head_dim)
        ring = partial(RingKV, *sizes, streams=streams, storage=storage, dtype=self.dtype)
        return LLaDA2State(config, allocate_rings("the prefix cache", [ring] * config.num_hidden_layers, self.device))

    def forward(
        self,
        ids: Tensor,
        *,
        block_length: int | None = None,
        state: LLaDA2State | None = None,
        stream_ids: Tensor | None = None,
        commit: bool = False,
        draft: int | None = None,
        refresh: bool = False,
    ) -> Tensor | None:
        """The logits `[B, draft·block_length, V]` of the last `draft` blocks, or None if that is 0.

        Args:
            ids: `[B,S]`, whole blocks. They start at position 0, or follow what `state` holds.
            block_length: by default the state's, or 32. A token sees its own block and all earlier ones.
            stream_ids: `[B]`, each row's stream, by default `0…B−1`. Rows with −1 are padding.
            commit: the blocks before the draft are final, and join the state.
            draft: how many of the last blocks are still being denoised. By default all, or with `commit` none.
            refresh: with offload, make the experts that these tokens use most the resident ones.
        """
        check_tensor("ids", ids, INDICES, "B,S", beside=("the model", self.lm_head.weight))
        if is_readable(ids):
            check_range("ids", ids, 0, self.config.vocab_size)
        if state is not None:
            check_state(state, LLaDA2State, "LLaDA2", self.config)
            if block_length not in (None, state.block_length):
                raise ValueError(f"block_length must be the state's, {state.block_length}, got {block_length}")
        elif commit or stream_ids is not None:
            raise ValueError("commit and stream_ids need a state, from new_state")
        size = state.block_length if state is not None else 32 if block_length is None else block_length
        check_int("block_length", size, least=1)
        check_block_length(self.config, size)
        if not ids.numel() or ids.shape[1] % size:
            raise ValueError(f"ids must hold one or more whole blocks of {size} tokens, got {list(ids.shape)}")

        blocks = ids.shape[1] // size
        draft = (0 if commit else blocks) if draft is None else draft
        check_int("draft", draft, 0, blocks)
        final, causal_block = (blocks - draft) * size, size if blocks > 1 else None
        if state is None:
            positions = torch.arange(ids.shape[1], device=ids.device)
        else:
            positions = state._positions(len(ids), ids.shape[1], stream_ids)
        pairs, theta = self.config._rotary_dim // 2, self.config.rope_theta
        freqs = torch.logspace(0, 1 / pairs - 1, pairs, theta, dtype=torch.float64, device=ids.device)
        cos, sin = rope_table(positions[..., None], [freqs])
        common = PassInputs(cos, sin, causal_block, stream_ids, final if commit else 0, draft > 0, refresh)

        with without_autocast(ids):
            residual = Residual(self.word_embeddings(ids))
            for i, layer in enumerate(self.layers):
                residual = layer(residual, None if state is None else state.rings[i], common)
            if residual.branch is None:  # there is no draft
                return None
            return self.lm_head(Residual(residual.h[:, final:], residual.branch[:, final:]).through(self.norm)[1])
