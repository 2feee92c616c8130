"""Wan with a rolling cache: the velocities of a block of video, and of DreamZero's actions, given the past."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from kinetrope._checks import check_int, check_type
from kinetrope._tensors import without_autocast
from kinetrope.models.building import Device, randomise
from kinetrope.models.causal_wan import embeddings
from kinetrope.models.causal_wan.block import Block, PassInputs, PromptKV
from kinetrope.models.causal_wan.config import CausalWanConfig, video_settings
from kinetrope.models.causal_wan.inputs import InputChecks, Robot
from kinetrope.models.causal_wan.releases import find_release, read_release, release_weights
from kinetrope.models.causal_wan.state import CausalWanState
from kinetrope.models.causal_wan.weights import policy_weights
from kinetrope.models.checkpoint import Checkpoint, Source
from kinetrope.models.configs import MAX_SIZE, read_config
from kinetrope.models.network import Network
from kinetrope.models.parallel import INPUTS, OUTPUTS, Splits, load_share, rank_placement
from kinetrope.models.residual import Residual
from kinetrope.models.streams import allocate_rings, check_state
from kinetrope.ops import RingKV


@dataclass(frozen=True, eq=False, repr=False)
class Conditioning:
    """A batch of prompts, as every layer's cross-attention keys and values. `CausalWan.condition` makes one.

    A call takes this in place of the prompt, never beside it, so the two cannot disagree.
    """

    layers: tuple[PromptKV, ...]
    model: nn.Module


class Head(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.empty(1, 2, width))
        self.head = nn.Linear(width, outputs)


class CausalWan(Network):
    """The transformer of DreamZero and Self-Forcing, with random weights unless it comes `from_pretrained`.

    `dtype` defaults to bfloat16 on a GPU and to torch's default elsewhere. Autocast does not change it. With
    `quant`, "int8" or "fp8", the blocks' linear layers are held and multiplied in 8 bits, for inference.
    """

    def __init__(
        self,
        config: CausalWanConfig | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        quant: str | None = None,
    ) -> None:
        super().__init__()
        self.config = config = self._config_or_default(config, CausalWanConfig)
        self.mesh: DeviceMesh | None = None
        width, cell = config.dim, config.patch_size[1] * config.patch_size[2]
        with torch.device("meta"):
            self.patch_embedding = nn.Linear(config.in_dim * cell, width)
            self.text_embedding = nn.Sequential(
                nn.Linear(config.text_dim, width), nn.GELU("tanh"), nn.Linear(width, width)
            )
            self.time_embedding = nn.Sequential(nn.Linear(config.freq_dim, width), nn.SiLU(), nn.Linear(width, width))
            self.time_projection = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
            self.img_emb = embeddings.ImageEmbedding(config) if config.model_type == "i2v" else None
            if config.num_action_per_block:
                self.action_encoder = embeddings.ActionEncoder(config)
                self.state_encoder = embeddings.TwoLayers(config.max_state_dim, config.hidden_size, width)
            self.blocks: Any = nn.ModuleList(Block(config) for _ in range(config.num_layers))
            if config.num_action_per_block:
                self.action_decoder = embeddings.TwoLayers(width, config.hidden_size, config.action_dim)
            self.head = Head(width, config.out_dim * cell)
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
        mesh: DeviceMesh | None = None,
        quant: str | None = None,
        base: Source | None = None,
        variant: str | None = None,
        latent_size: tuple[int, int] | None = None,
    ) -> Self:
        """Load DreamZero, Self-Forcing, LongLive or Causal-Forcing from the hub or a folder, merging any LoRA.

        Args:
            mesh: load only this rank's share.
            base: for a DreamZero checkpoint that holds only a LoRA, the model that it was trained on.
            variant, latent_size: for text-to-video, as in `VideoStream.from_pretrained`.
        """
        device, dtype = rank_placement(device, dtype, mesh, quant)
        checkpoint = Checkpoint(hub_name_or_folder, revision)
        if release := find_release(checkpoint, variant):
            if base is not None:
                raise ValueError(f"{checkpoint.name} holds a whole model, so it takes no base")
            config, alpha = read_release(checkpoint, release, **{"latent_size": latent_size} if latent_size else {})
            weights = release_weights(checkpoint, release, alpha)
        elif latent_size is not None:
            raise ValueError(f"latent_size is for a text-to-video model, and {checkpoint.name} is none that is known")
        else:
            config = read_config(checkpoint, CausalWanConfig.from_dict)
            weights = policy_weights(checkpoint, None if base is None else Checkpoint(base), config.model_type == "i2v")
        model = cls(config, device="meta", dtype=dtype, quant=quant)
        load_share(model, weights.fetch, mesh, device)
        weights.check_all_used()
        return model

    def new_state(
        self,
        streams: int = 1,
        *,
        sink: int | None = None,
        move_sinks: bool = False,
        storage: torch.dtype | None = None,
        window: int | None = None,
    ) -> CausalWanState:
        """With `sink`, that many first frames never leave the window. By default only LongLive has any.

        `move_sinks` keeps their positions just before the window's other frames, however long the rollout. With a
        `storage`, as for `RingKV`, the past is held in 8 bits. `window` replaces the config's.
        """
        config, own = self.config, video_settings(self.config)
        sink = own.sink if sink is None else sink
        window, room = (config.window, own.chunk_frames) if window is None else (window, 1)
        check_int("streams", streams, least=1)
        check_int("window", window, least=1, most=MAX_SIZE)
        check_int("sink", sink, least=0, most=window - room)
        check_type("move_sinks", move_sinks, bool)
        if move_sinks and not sink:
            raise ValueError("move_sinks needs a sink of at least 1 frame, got 0")
        sizes = (window, config.frame_seqlen, self._own_heads, config.head_dim)
        ring = partial(RingKV, *sizes, streams=streams, sink=sink, storage=storage, dtype=self.dtype)
        rings = allocate_rings(f"the cache of {streams} streams", [ring] * config.num_layers, self.device)
        return CausalWanState(config, rings, move_sinks)

    def condition(self, context: Tensor, clip_feature: Tensor | None = None) -> Conditioning:
        """Prepare a prompt for each batch row, once for any number of calls.

        Args:
            context: `[B, text_len, text_dim]`, the text encoder's output, with zeros past the prompt's end.
            clip_feature: `[B, 257, 1280]`, for an i2v model.
        """
        self._checks.context("context", context)
        self._checks.clip_feature(clip_feature, len(context))
        with without_autocast(context):
            text = self.text_embedding(context.to(self.dtype))
            image = None if self.img_emb is None or clip_feature is None else self.img_emb(clip_feature.to(self.dtype))
            return Conditioning(tuple(block.cross_attn.sources(text, image) for block in self.blocks), self)

    def forward(
        self,
        latents: Tensor,
        timestep: Tensor,
        conditioning: Conditioning,
        *,
        state: CausalWanState,
        y: Tensor | None = None,
        action: Tensor | None = None,
        timestep_action: Tensor | None = None,
        robot_state: Tensor | None = None,
        stream_ids: Tensor | None = None,
        commit: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The velocities of `latents` and of `action`, which start at the frame that each stream's clock shows.

        Args:
            latents: `[B, out_dim, F, H, W]`.
            timestep: `[B,F]`, from 0 (clean) to 1000. Either size may be 1, as for `timestep_action`.
            conditioning: from `condition`, with a prompt for each row.
            y: `[B, in_dim − out_dim, F, H, W]`, these frames of the conditioning video.
            action, timestep_action, robot_state: `[B, A, action_dim]`, `[B,A]` and `[B, Z, max_state_dim]`, for the
                config's A actions and Z states to a block. All three, or none.
            stream_ids: `[B]`, each row's stream, by default `0…B−1`. Rows with −1 are padding.
            commit: whether the frames join their streams' past. Otherwise nothing is written. Layers commit in turn,
                so reset the streams of a commit that was interrupted.
        """
        grid = self._check(latents, timestep, conditioning, state, y)
        robot = self._checks.robot(action, timestep_action, robot_state, len(latents))
        if grid[0] > (room := state.rings[0].window - state.rings[0].sink):
            raise ValueError(f"latents must have at most the window's {room} frames, got {grid[0]}")
        return self._run(latents, timestep, conditioning, state, grid, y, robot, stream_ids, commit)

    @torch.no_grad()
    def recache(
        self,
        latents: Tensor,
        conditioning: Conditioning,
        *,
        state: CausalWanState,
        stream_ids: Tensor | None = None,
        keep_sinks: bool = True,
    ) -> None:
        """Compute the window's keys and values anew under another prompt, in one pass, as LongLive does.

        Args:
            latents: the last `min(window, clock)` finished frames of these streams, which are all at one clock.
            keep_sinks: whether sinks that are older than those frames stay. Otherwise the first frames replace them.
        """
        clean = torch.zeros(1, 1, device=self.device)
        frames, *size = self._check(latents, clean, conditioning, state, None)
        window, sink = state.rings[0].window, state.rings[0].sink
        clock, *others = set(state._clocks(len(latents), stream_ids).tolist())
        if others or frames != min(window, clock):
            raise ValueError(
                f"latents must be the last {min(window, clock)} frames of streams at one clock, got {frames}"
            )
        new_sinks = 0 if clock <= window else None if keep_sinks else sink
        if new_sinks is None:
            latents, frames = latents[:, :, sink:], frames - sink
        for ring in state.rings:
            ring.rewind(frames - (new_sinks or 0), stream_ids=range(len(latents)) if stream_ids is None else stream_ids)
        self._run(latents, clean, conditioning, state, (frames, *size), None, None, stream_ids, True, new_sinks)

    def _run(
        self,
        latents: Tensor,
        timestep: Tensor,
        conditioning: Conditioning,
        state: CausalWanState,
        grid: Any,
        y: Tensor | None,
        robot: Robot | None,
        stream_ids: Tensor | None,
        commit: bool,
        new_sinks: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        config, earlier = self.config, new_sinks or 0
        cos, sin = state.rope_table(len(latents), grid, robot is not None, stream_ids, earlier)
        times, row = self._time_rows(timestep, robot, len(latents), grid[0])
        video_tokens = grid[0] * config.frame_seqlen

        with without_autocast(latents):  # the rings and the conditioning hold the model's dtype
            h = self._tokens(latents, y if config.concat_first_frame_latent else None, robot)
            time = self.time_embedding(torch.cat(embeddings.sinusoid(times, config.freq_dim), -1).to(self.dtype))
            table = self.time_projection(time).unflatten(1, (6, -1))
            to_sinks = state.to_sinks(len(latents), grid[0] - earlier, h.shape[1], stream_ids)
            sink_tokens = None if new_sinks is None else new_sinks * config.frame_seqlen
            registers = h.shape[1] - video_tokens
            common = PassInputs(table, row, cos, sin, registers, stream_ids, commit, to_sinks, sink_tokens)

            residual = Residual(h)
            for block, ring, sources in zip(self.blocks, state.rings, conditioning.layers, strict=True):
                residual = block(residual, ring, sources, common)

            shift, scale = (self.head.modulation + time[:, None]).unbind(1)
            h, x = residual.normed(scale, shift, index=row, eps=config.eps)
            velocity = embeddings.unpatchify(self.head.head(x)[:, :video_tokens], grid, config.patch_size)
            if robot is None:
                return velocity, None
            return velocity, self.action_decoder(h[:, video_tokens : video_tokens + config.num_action_per_block])

    def _tokens(self, latents: Tensor, y: Tensor | None, robot: Robot | None) -> Tensor:
        """The video's, then any of the actions and of the robot's state."""
        dtype = self.dtype
        video = latents.to(dtype) if y is None else torch.cat([latents.to(dtype), y.to(dtype)], 1)
        h = self.patch_embedding(embeddings.patchify(video, self.config.patch_size))
        if robot is None:
            return h
        actions = self.action_encoder(robot.action.to(dtype), robot.timestep)
        return torch.cat([h, actions, self.state_encoder(robot.state.to(dtype))], 1)

    def _time_rows(self, timestep: Tensor, robot: Robot | None, batch: int, frames: int) -> tuple[Tensor, Tensor]:
        """The timesteps given, in one list, and `[B, tokens]`, each token's place in it."""
        config, given = self.config, [timestep] if robot is None else [timestep, robot.timestep]
        times = torch.cat([steps.flatten().double() for steps in given])
        rows = torch.arange(len(times), device=times.device)
        of_frames = rows[: timestep.numel()].view(timestep.shape)
        index = of_frames[..., None].expand(batch, frames, config.frame_seqlen).flatten(1)
        if robot is None:
            return times, index.contiguous()
        actions = config.num_action_per_block
        of_actions = rows[timestep.numel() :].view(robot.timestep.shape).expand(batch, actions)
        return times, torch.cat([index, of_actions, of_actions[:, :: actions // config.num_state_per_block]], 1)

    @property
    def _checks(self) -> InputChecks:
        return InputChecks(self.config, self.patch_embedding.weight)

    @property
    def _own_heads(self) -> int:
        return self.config.num_heads // (1 if self.mesh is None else self.mesh.size())

    def _splits(self) -> Splits:
        by_outputs = (".q", ".k", ".v", ".k_img", ".v_img", ".norm_q", ".norm_k", ".norm_k_img", ".ffn.0", ".proj.1")
        by_inputs = (".o", ".ffn.2", ".proj.3")
        names = [name for name, _ in self.named_modules() if name.endswith(by_outputs + by_inputs)]
        return Splits(self.config.num_heads, {name: INPUTS if name.endswith(by_inputs) else OUTPUTS for name in names})

    def _check(
        self, latents: Tensor, timestep: Tensor, conditioning: Conditioning, state: CausalWanState, y: Tensor | None
    ) -> tuple[int, int, int]:
        """Returns the frames, rows and columns of the video's tokens."""
        check_state(state, CausalWanState, "CausalWan", self.config)
        ring, checks = state.rings[0], self._checks
        if (ring.kv_heads, ring.dtype, ring.device) != (self._own_heads, self.dtype, self.device):
            raise ValueError("state must come from this model's new_state, got one of another dtype, device or mesh")

        grid = checks.grid("latents", latents)
        batch, frames = len(latents), grid[0]
        checks.y(y, latents, frames)
        checks.timesteps("timestep", timestep, batch, frames, "frame")

        check_type("conditioning", conditioning, Conditioning, "come from CausalWan.condition")
        keys = conditioning.layers[0][0][0]
        alike = (keys.shape[2], keys.dtype, keys.device) == (ring.kv_heads, ring.dtype, ring.device)
        if conditioning.model is not self or not alike:
            raise ValueError("conditioning must come from this model's condition, after any move, cast or sharding")
        if len(keys) != batch:
            raise ValueError(f"conditioning must have a prompt for each of the {batch} batch rows, got {len(keys)}")
        return grid
