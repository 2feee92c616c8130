"""Wan with a rolling cache: the velocities of a block of video, and of DreamZero's actions, given the past."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import checkpoint as recomputing

from kinetrope._checks import check_int, check_type
from kinetrope._tensors import needs_gradients, without_autocast
from kinetrope.models.building import Device, randomise
from kinetrope.models.causal_wan import embeddings
from kinetrope.models.causal_wan.block import Block, PassInputs, Prompt, PromptKV, refuse_rounded
from kinetrope.models.causal_wan.config import CausalWanConfig, VideoSettings, video_settings
from kinetrope.models.causal_wan.inputs import InputChecks, Robot
from kinetrope.models.causal_wan.releases import open_model, save
from kinetrope.models.causal_wan.state import CausalWanState, Grid, Placement, Positions
from kinetrope.models.causal_wan.weights import with_lora
from kinetrope.models.checkpoint import Checkpoint, Source
from kinetrope.models.configs import MAX_SIZE
from kinetrope.models.network import Network
from kinetrope.models.parallel import INPUTS, OUTPUTS, Splits, load_share, rank_placement
from kinetrope.models.residual import Residual
from kinetrope.models.streams import allocate_rings, check_state
from kinetrope.models.tokens import shared
from kinetrope.ops import RingKV

_BY_OUTPUTS = (".q", ".k", ".v", ".k_img", ".v_img", ".norm_q", ".norm_k", ".norm_k_img", ".ffn.0", ".proj.1")


@dataclass(frozen=True, eq=False, repr=False)
class Conditioning:
    """A batch of prompts, as every layer's cross-attention keys and values. `CausalWan.condition` makes one.

    A call takes this in place of the prompt, never beside it, so the two cannot disagree.
    """

    layers: tuple[PromptKV, ...]
    model: nn.Module
    # In place of `layers` under FSDP, where a block's weights exist only during its forward.
    given: tuple[Tensor, Tensor | None] | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """Some that stand for all: the first has a row for each prompt."""
        return self.given or tuple(k for k, _ in self.layers[0])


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

    _checkpoints = False
    _splits: ClassVar[Splits] = {"weights": {OUTPUTS: _BY_OUTPUTS, INPUTS: (".o", ".ffn.2", ".proj.3")}, "tokens": {}}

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
        self._kv_heads = config.num_heads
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
        split: str = "weights",
        quant: str | None = None,
        base: Source | None = None,
        variant: str | None = None,
        latent_size: tuple[int, int] | None = None,
        lora: Source | None = None,
    ) -> Self:
        """Load DreamZero, Self-Forcing, LongLive, Causal-Forcing or a trained model, merging any LoRA.

        Args:
            mesh, split: as in `shard`.
            base: for a DreamZero checkpoint that holds only a LoRA, the model that it was trained on.
            variant, latent_size: for text-to-video, as in `VideoStream.from_pretrained`.
            lora: the file or folder of a further LoRA.
        """
        device, dtype = rank_placement(device, dtype, mesh, quant)
        config, weights = open_model(Checkpoint(hub_name_or_folder, revision), variant, base, latent_size)
        weights = weights if lora is None else with_lora(weights, lora)
        model = cls(config, device="meta", dtype=dtype, quant=quant)
        load_share(model, weights.fetch, mesh, device, split)
        weights.check_all_used()
        return model

    def save_pretrained(self, folder: Source) -> None:
        """Write the config and the weights, for `from_pretrained`. Under FSDP every rank must call it."""
        if self.quant is not None or self.mesh is not self.token_mesh:
            raise ValueError("a model in 8 bits, or with split weights, cannot be saved: save it before that")
        tensors = {name.replace("._orig_mod", ""): x for name, x in self.state_dict().items()}
        if tensors.keys() != CausalWan(self.config, device="meta").state_dict().keys():
            raise ValueError("this model's layers have been changed: merge any adapter first, or let PEFT save that")
        save(Path(folder).expanduser(), self.config, tensors)

    def enable_gradient_checkpointing(self, enabled: bool = True) -> None:
        """Make a backward run each block again, instead of keeping its activations."""
        self._checkpoints = enabled

    def new_state(
        self,
        streams: int = 1,
        *,
        sink: int | None = None,
        move_sinks: bool | None = None,
        storage: torch.dtype | None = None,
        window: int | None = None,
        spare: int = 0,
        dtype: torch.dtype | None = None,
    ) -> CausalWanState:
        """With `sink`, that many first frames never leave the window. By default it has the model's own.

        `move_sinks` keeps their positions just before the window's other frames, however long the rollout. With a
        `storage`, as for `RingKV`, the past is held in 8 bits. `window` replaces the config's. `spare` frames more
        are held for a backward, and `dtype` is what FSDP's mixed precision makes the model compute in.
        """
        config, own = self.config, video_settings(self.config)
        if move_sinks is None:
            move_sinks = sink is None and own.sink > 0 and own.move_sinks
        sink = own.sink if sink is None else sink
        window, room = (config.window, own.chunk_frames) if window is None else (window, 1)
        check_int("window", window, least=1, most=MAX_SIZE)
        check_int("sink", sink, least=0, most=window - room)
        check_type("move_sinks", move_sinks, bool)
        if move_sinks and not sink:
            raise ValueError("move_sinks needs a sink of at least 1 frame, got 0")
        sizes = (window, config.frame_seqlen, config.num_heads // self._ranks, config.head_dim)
        dtype = dtype or self.dtype
        ring = partial(RingKV, *sizes, streams=streams, sink=sink, spare=spare, storage=storage, dtype=dtype)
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
        if any(hasattr(module, "unshard") for module in self.modules()):
            return Conditioning((), self, (context, clip_feature))
        with without_autocast(context):
            prompt = self._embed(context, clip_feature)
            return Conditioning(tuple(block.cross_attn.sources(*prompt) for block in self.blocks), self)

    def forward(
        self,
        latents: Tensor,
        timestep: Tensor,
        conditioning: Conditioning,
        *,
        state: CausalWanState | None = None,
        settings: VideoSettings | None = None,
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
            state: without one, the latents are a whole clip, each chunk of which sees what it would in a rollout.
            settings: for a whole clip, those in which it differs from the model's own.
            y: `[B, in_dim − out_dim, F, H, W]`, these frames of the conditioning video.
            action, timestep_action, robot_state: `[B, A, action_dim]`, `[B,A]` and `[B, Z, max_state_dim]`, for the
                config's A actions and Z states to a block. All three, or none.
            stream_ids: `[B]`, each row's stream, by default `0…B−1`. Rows with −1 are padding.
            commit: whether the frames join their streams' past. Otherwise nothing is written. Layers commit in turn,
                so reset the streams of a commit that was interrupted.
        """
        grid = self._check(latents, timestep, conditioning, state, y)
        robot = self._checks.robot(action, timestep_action, robot_state, len(latents))
        if state is None:
            if commit or stream_ids is not None or self.config.num_action_per_block:
                raise ValueError("commit, stream_ids and a model with layers for actions need a state")
            clip = video_settings(self.config, settings)
            common = Positions(self.config, self.device).of_clip(len(latents), grid, clip)
        elif settings is not None:
            raise ValueError("settings are for a whole clip: a state has its own")
        elif grid[0] > (room := state.rings[0].window - state.rings[0].sink):
            raise ValueError(f"latents must have at most the window's {room} frames, got {grid[0]}")
        else:
            common = state.place(len(latents), grid, stream_ids, acting=robot is not None) | {"commit": commit}
        return self._run(latents, timestep, conditioning, state, grid, y, robot, common)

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
        check_state(state, CausalWanState, "CausalWan", self.config)
        clean = torch.zeros(1, 1, device=self.device)
        frames, height, width = self._check(latents, clean, conditioning, state, None)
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
        grid, sinks = (frames, height, width), new_sinks and new_sinks * self.config.frame_seqlen
        common = state.place(len(latents), grid, stream_ids, earlier=new_sinks or 0)
        self._run(latents, clean, conditioning, state, grid, None, None, common | {"commit": True, "new_sinks": sinks})

    def _run(
        self,
        latents: Tensor,
        timestep: Tensor,
        conditioning: Conditioning,
        state: CausalWanState | None,
        grid: Grid,
        y: Tensor | None,
        robot: Robot | None,
        placed: Placement,
    ) -> tuple[Tensor, Tensor | None]:
        config, layers = self.config, len(self.blocks)
        times, row = self._time_rows(timestep, robot, len(latents), grid[0])
        video_tokens, share = grid[0] * config.frame_seqlen, self._share_of(row.shape[1])

        with without_autocast(latents):  # the rings and the conditioning hold the model's dtype
            h = share.own(self._tokens(latents, y if config.concat_first_frame_latent else None, robot))
            time = self.time_embedding(torch.cat(embeddings.sinusoid(times, config.freq_dim), -1).to(self.dtype))
            table = self.time_projection(time).unflatten(1, (6, -1))
            common = PassInputs(table, share.own(row), registers=share.tokens - video_tokens, share=share, **placed)
            has_backward = self._is_trained or needs_gradients(h, table, *conditioning.tensors)
            at = common.at if has_backward else None  # more routes serve a call without it
            common = common._replace(cos=share.own(common.cos), sin=share.own(common.sin), at=at)
            prompts: Any = [self._embed(*conditioning.given)] * layers if conditioning.given else conditioning.layers

            residual, rings = Residual(h), [None] * layers if state is None else state.rings
            for block, ring, sources in zip(self.blocks, rings, prompts, strict=True):
                if self._checkpoints and has_backward:
                    block = partial(recomputing.checkpoint, block, use_reentrant=False)
                residual = block(residual, ring, sources, common)

            shift, scale = (self.head.modulation + time[:, None]).unbind(1)
            h, x = residual.normed(scale, shift, index=common.row, eps=config.eps)
            velocity = embeddings.unpatchify(share.whole(self.head.head(x))[:, :video_tokens], grid, config.patch_size)
            velocity = velocity.clone() if has_backward else velocity  # FSDP loses track of a view that is written to
            if robot is None:
                return velocity, None
            actions = slice(video_tokens, video_tokens + config.num_action_per_block)
            if share.mesh is None:
                return velocity, self.action_decoder(h[:, actions])
            return velocity, share.whole(self.action_decoder(h))[:, actions]  # which is far less to send than `h`

    def _embed(self, context: Tensor, clip_feature: Tensor | None) -> Prompt:
        text = self.text_embedding(shared(context, self.token_mesh).to(self.dtype))
        if self.img_emb is None or clip_feature is None:
            return Prompt(text, None)
        return Prompt(text, self.img_emb(shared(clip_feature, self.token_mesh).to(self.dtype)))

    def _tokens(self, latents: Tensor, y: Tensor | None, robot: Robot | None) -> Tensor:
        """The video's, then any of the actions and of the robot's state."""
        dtype, mesh = self.dtype, self.token_mesh
        video = latents.to(dtype) if y is None else torch.cat([latents.to(dtype), y.to(dtype)], 1)
        h = self.patch_embedding(embeddings.patchify(shared(video, mesh), self.config.patch_size))
        if robot is None:
            return h
        actions = self.action_encoder(shared(robot.action, mesh).to(dtype), shared(robot.timestep, mesh))
        return torch.cat([h, actions, self.state_encoder(shared(robot.state, mesh).to(dtype))], 1)

    def _time_rows(self, timestep: Tensor, robot: Robot | None, batch: int, frames: int) -> tuple[Tensor, Tensor]:
        """The timesteps given, in one list, and `[B, tokens]`, each token's place in it."""
        config, given = self.config, [timestep] if robot is None else [timestep, robot.timestep]
        times = shared(torch.cat([steps.flatten().double() for steps in given]), self.token_mesh)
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

    def _check(
        self, latents: Tensor, timestep: Tensor, conditioning: Conditioning, state: Any, y: Tensor | None
    ) -> Grid:
        heads, checks = self.config.num_heads // self._ranks, self._checks
        if state is not None:
            check_state(state, CausalWanState, "CausalWan", self.config)
            ring = state.rings[0]
            if (ring.kv_heads, ring.dtype, ring.device) != (heads, self.dtype, self.device):
                raise ValueError(
                    "state must come from this model's new_state, got one of another dtype, device or mesh"
                )

        grid = checks.grid("latents", latents)
        batch, frames = len(latents), grid[0]
        checks.y(y, latents, frames)
        checks.timesteps("timestep", timestep, batch, frames, "frame")

        check_type("conditioning", conditioning, Conditioning, "come from CausalWan.condition")
        first: Any = conditioning.tensors[0]
        ours = heads if self.token_mesh is None else self.config.num_heads, self.dtype, self.device
        if conditioning.given is not None:
            refuse_rounded("timestep", timestep)
        if conditioning.model is not self or (
            conditioning.layers and (first.shape[2], first.dtype, first.device) != ours
        ):
            raise ValueError("conditioning must come from this model's condition, after any move, cast or sharding")
        if len(first) != batch:
            raise ValueError(f"conditioning must have a prompt for each of the {batch} batch rows, got {len(first)}")
        return grid
