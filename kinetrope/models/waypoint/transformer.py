"""Waypoint's diffusion transformer: one latent frame from noise, a controller state and the frames before it."""

from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from kinetrope._checks import FLOATS, check_choice, check_shape, check_tensor
from kinetrope._tensors import without_autocast
from kinetrope.models.building import Device, randomise
from kinetrope.models.checkpoint import Checkpoint, Source
from kinetrope.models.network import Network
from kinetrope.models.parallel import Splits, load_share, rank_placement
from kinetrope.models.quantized import takes
from kinetrope.models.residual import Residual
from kinetrope.models.streams import allocate_rings, check_state
from kinetrope.models.tokens import TokenShare, shared
from kinetrope.models.waypoint.config import WaypointConfig, config_of, noise_levels
from kinetrope.models.waypoint.state import WaypointState
from kinetrope.models.waypoint.weights import PublishedWeights
from kinetrope.ops import RingKV, activation, adaln, ring_attention, rope, rope_with_value_residual

EPS = 2.0**-23  # float32's machine epsilon, in every dtype
RMS: dict[str, Any] = {"norm": "rms", "eps": EPS}
QK_NORM: dict[str, Any] = {"interleaved": True, "norm": "head", "eps": EPS}


class Conditioning(NamedTuple):
    """What all the passes of one frame share."""

    cos: Tensor
    sin: Tensor
    controls: Tensor  # [controlled layers, B, 1, D]


class PassInputs(NamedTuple):
    """What all the layers of one pass share."""

    frame: Conditioning
    state: WaypointState
    stream_ids: Tensor | None
    commit: bool
    share: TokenShare


class MLP(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(inputs, hidden, bias=False)
        self.fc2 = nn.Linear(hidden, outputs, bias=False)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """x is `[B,S,C]`, and `bias` `[B,hidden]`."""
        return self.fc2(activation(self.fc1(x), "silu", bias=bias, quantize=takes(self.fc2)))


class Attention(nn.Module):
    def __init__(self, config: WaypointConfig) -> None:
        super().__init__()
        self.heads = [config.n_heads, config.n_kv_heads, config.n_kv_heads]
        self.qkv_proj = nn.Linear(config.d_model, sum(self.heads) * config.head_dim, bias=False)
        self.out_proj = nn.Linear(config.d_model, config.d_model, bias=False)
        self.v_lamb = nn.Parameter(torch.empty(()))

    def project(self, x: Tensor, frame: Conditioning, first_v: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.qkv_proj(x).unflatten(-1, (sum(self.heads), -1)).split(self.heads, -2)
        if first_v is None:
            return *rope(q, k, frame.cos, frame.sin, **QK_NORM), v
        return rope_with_value_residual(q, k, v, frame.cos, frame.sin, first_v, self.v_lamb, **QK_NORM)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, ring: RingKV, common: PassInputs) -> Tensor:
        bound = q.shape[-1] ** 0.5  # q and k have an RMS of 1
        attended = ring_attention(q, k, v, ring, stream_ids=common.stream_ids, score_bound=bound)
        return self.out_proj(common.share.to_tokens(attended).flatten(-2))


class Block(nn.Module):
    def __init__(self, config: WaypointConfig, layer: int) -> None:
        super().__init__()
        width, self.layer, self.last = config.d_model, layer, layer == config.n_layers - 1
        self.attn = Attention(config)
        self.fusion = MLP(width, width, width) if layer in config._controlled_layers else None
        self.mlp = MLP(width, width * config.mlp_ratio, width)

    def forward(
        self, residual: Residual, first_v: Tensor | None, table: Tensor, control: Tensor, common: PassInputs
    ) -> tuple[Residual, Tensor]:
        """`first_v` is the first layer's values, which the others mix into theirs. `table` is `[6,D]`."""
        scale, shift, gate, mlp_scale, mlp_shift, mlp_gate = table.unbind()
        h, x = residual.normed(scale, shift, **RMS, quantize=takes(self.attn.qkv_proj))
        q, k, v = self.attn.project(x, common.frame, first_v)
        first_v = v if first_v is None else first_v
        q, k, v = common.share.to_heads(q, k, v)
        if common.commit and self.last:  # nothing after these keys and values reaches a ring
            common.state._append(self.layer, k, v, common.stream_ids)
            return Residual(h), first_v
        residual = Residual(h, self.attn(q, k, v, common.state.rings[self.layer], common), gate)
        if common.commit:
            common.state._append(self.layer, k, v, common.stream_ids)

        if self.fusion is not None:
            h, x = residual.normed(**RMS, quantize=takes(self.fusion.fc1))
            residual = Residual(h, self.fusion(x, control[:, 0]))
        h, x = residual.normed(mlp_scale, mlp_shift, **RMS, quantize=takes(self.mlp.fc1))
        return Residual(h, self.mlp(x), mlp_gate), first_v


class Waypoint(Network):
    """Waypoint-1.5, with random weights unless it comes `from_pretrained`.

    `dtype` defaults to bfloat16 on a GPU and to torch's default elsewhere. With `quant`, "int8" or "fp8", the blocks'
    linear layers are held and multiplied in 8 bits, for inference.
    """

    # Scales, shifts and gates depend on the noise level alone, so tables stand in for the layers that make them.
    modulation: Tensor  # [levels, layers, 6, D]
    head_modulation: Tensor  # [levels, 2, D]
    _splits: ClassVar[Splits] = {"tokens": {}}

    def __init__(
        self,
        config: WaypointConfig | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        quant: str | None = None,
    ) -> None:
        super().__init__()
        self.config = config = self._config_or_default(config, WaypointConfig)
        self._kv_heads = config.n_kv_heads
        self.step_sizes: list[float] = noise_levels(config).diff().tolist()
        width, levels = config.d_model, len(config.scheduler_sigmas)
        patch_values = config.channels * config.patch[0] * config.patch[1]
        with torch.device("meta"):
            self.patchify = nn.Linear(patch_values, width, bias=False)
            self.ctrl_emb = MLP(config.n_buttons + 3, width * config.mlp_ratio, width)
            self.ctrl_proj = nn.Linear(width, len(config._controlled_layers) * width, bias=False)
            self.blocks: Any = nn.ModuleList(Block(config, layer) for layer in range(config.n_layers))
            self.unpatchify = nn.Linear(width, patch_values)
            self.register_buffer("modulation", torch.empty(levels, config.n_layers, 6, width))
            self.register_buffer("head_modulation", torch.empty(levels, 2, width))
        self._quantize(self.blocks, quant, device, dtype)
        randomise(self, device, dtype)

    @classmethod
    def from_pretrained(
        cls,
        hub_name_or_folder: Source,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        revision: str | None = None,
        quant: str | None = None,
        mesh: DeviceMesh | None = None,
        split: str = "weights",
        **overrides: Any,
    ) -> Self:
        """Load a hub repository or a folder. `overrides`, such as `exact_constants=True`, change its config.

        With a `mesh`, `split` must be "tokens", as in `shard`.
        """
        device, dtype = rank_placement(device, dtype, mesh, quant)
        checkpoint = Checkpoint(hub_name_or_folder, revision)
        model = cls(config_of(checkpoint, **overrides), device="meta", dtype=dtype, quant=quant)
        weights = PublishedWeights(checkpoint.tensors(), model.config)
        load_share(model, lambda name, _: weights.fetch(name), mesh, device, split)
        return model

    def new_state(self, streams: int = 1, *, storage: torch.dtype | None = None) -> WaypointState:
        """With a `storage`, as for `RingKV`, the past is held in 8 bits."""
        config = self.config
        sizes = (config.tokens_per_frame, config.n_kv_heads // self._ranks, config.head_dim)
        layers = [
            partial(RingKV, window, *sizes, streams=streams, dilation=dilation, storage=storage, dtype=self.dtype)
            for window, dilation in map(config.window, range(config.n_layers))
        ]
        return WaypointState(config, allocate_rings(f"the rings of {streams} streams", layers, self.device), self.mesh)

    def condition(self, controls: Tensor, *, state: WaypointState, stream_ids: Tensor | None = None) -> Conditioning:
        """The rotary table and controller terms of these streams' next frame. They hold until it is committed."""
        check_state(state, WaypointState, "Waypoint", self.config)
        check_tensor("controls", controls, FLOATS, "B,n_buttons+3", beside=("the model", self.modulation))
        check_shape("controls", controls, (len(controls), self.config.n_buttons + 3), why="mouse, buttons, scroll")
        # MKL sums in an order that follows a row's alignment, which must not depend on a world's place in the batch.
        padded = F.pad(shared(controls, self.mesh).to(self.dtype), (0, -controls.shape[1] % 16))[:, : controls.shape[1]]
        with without_autocast(controls):
            terms = self.ctrl_proj(adaln(self.ctrl_emb(padded[:, None])[:, 0], **RMS))
        terms = terms.unflatten(1, (-1, 1, self.config.d_model)).transpose(0, 1)
        share = TokenShare(self.mesh, self.config.tokens_per_frame)
        cos, sin = state.rope_table(len(controls), stream_ids)
        return Conditioning(share.own(cos), share.own(sin), terms)

    def forward(
        self,
        latents: Tensor,
        sigma: float,
        controls: Tensor | Conditioning,
        *,
        state: WaypointState,
        stream_ids: Tensor | None = None,
        commit: bool = False,
    ) -> Tensor | None:
        """The velocity of each stream's next frame; or with `commit` nothing, but the frame joins the stream's past.

        Args:
            latents: `[B, *config.latent_shape]`.
            sigma: their noise level, one of `config.scheduler_sigmas`. Finished frames are committed at 0.
            controls: `[B, n_buttons + 3]` (mouse x and y, a flag for each button, scroll), or `condition`'s result.
            stream_ids: `[B]`, each row's stream, by default `0…B−1`. Rows with −1 are padding.
        """
        config = self.config
        check_choice("sigma", sigma, config.scheduler_sigmas)
        level = config.scheduler_sigmas.index(sigma)
        frame = controls
        if not isinstance(frame, Conditioning):
            frame = self.condition(frame, state=state, stream_ids=stream_ids)
        check_state(state, WaypointState, "Waypoint", self.config)
        self._check_latents("latents", latents, frame)
        if state.mesh is not self.mesh:
            raise ValueError("state must come from this model's new_state, after any sharding")

        share, latents = self._share_of(config.tokens_per_frame), shared(latents, self.mesh)
        patches = latents.unflatten(3, (config.width, -1)).unflatten(2, (config.height, -1)).permute(0, 2, 4, 1, 3, 5)
        patches = patches.to(self.dtype, memory_format=torch.contiguous_format).flatten(3).flatten(1, 2)
        common = PassInputs(frame, state, stream_ids, commit, share)
        with without_autocast(latents):  # the rings hold the model's dtype
            residual, first_v = Residual(self.patchify(share.own(patches))), None
            for i, (block, table) in enumerate(zip(self.blocks, self.modulation[level], strict=True)):
                control = frame.controls[i // config.ctrl_conditioning_period]
                residual, first_v = block(residual, first_v, table, control, common)
            if commit:
                return None

            _, x = residual.normed(*self.head_modulation[level].unbind(), **RMS)
            patches = share.whole(self.unpatchify(activation(x, "silu")))
        patches = patches.unflatten(2, (-1, *config.patch)).unflatten(1, (config.height, -1))
        return patches.permute(0, 3, 1, 4, 2, 5).reshape(latents.shape)

    def generate(
        self,
        noise: Tensor,
        controls: Tensor,
        *,
        state: WaypointState,
        stream_ids: Tensor | None = None,
        commit: bool = True,
    ) -> Tensor:
        """Denoise each stream's next frame with Euler steps, commit it and return it.

        With `commit=False` the state is left as it was, for `self(frame, 0.0, controls, ..., commit=True)` later.
        """
        frame = self.condition(controls, state=state, stream_ids=stream_ids)
        self._check_latents("noise", noise, frame)
        x = noise.to(torch.promote_types(self.dtype, torch.float32))
        for sigma, step in zip(self.config.scheduler_sigmas, self.step_sizes, strict=False):
            x = x.add(self(x, sigma, frame, state=state, stream_ids=stream_ids), alpha=step)
        x = x.to(self.dtype)
        if commit:
            self(x, 0.0, frame, state=state, stream_ids=stream_ids, commit=True)
        return x

    def _check_latents(self, name: str, latents: Tensor, frame: Conditioning) -> None:
        check_tensor(name, latents, FLOATS, beside=("the model", self.modulation))
        check_shape(name, latents, (len(frame.cos), *self.config.latent_shape), why="a latent for each row of controls")
