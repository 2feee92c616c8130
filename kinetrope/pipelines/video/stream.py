"""An endless video, made a chunk at a time in fixed memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from kinetrope import _torch
from kinetrope._checks import check_int, check_seed, check_type
from kinetrope.models.building import Device, check_fits, placement
from kinetrope.models.causal_wan.config import CausalWanConfig, VideoSettings, video_settings
from kinetrope.models.causal_wan.inputs import InputChecks, check_finite
from kinetrope.models.causal_wan.releases import RELEASES, find_release, read_release
from kinetrope.models.causal_wan.state import CausalWanState
from kinetrope.models.causal_wan.transformer import CausalWan, Conditioning
from kinetrope.models.checkpoint import Checkpoint, Source
from kinetrope.models.configs import MAX_SIZE
from kinetrope.models.waypoint.taehv import TAEHV
from kinetrope.pipelines.graphs import Graphs, outside_callers_modes
from kinetrope.pipelines.noise import draw_noise
from kinetrope.pipelines.video.decoding import Decode, check_decoder, load_wan_vae, start_decoding
from kinetrope.pipelines.video.text import WAN, TextEncoder

FPS = 16

Prompts = str | Sequence[str] | Tensor


class Schedule:
    """A chunk's noise `levels`, and their `timesteps` and then the commit's, `[K + 1, 1, 1]`."""

    def __init__(self, steps: Sequence[float], shift: float, device: torch.device) -> None:
        even = torch.tensor([*steps, 0], dtype=torch.float32, device="cpu") / 1000  # upstream's are float32 too
        levels = shift * even / (1 + (shift - 1) * even)
        self.levels, self.timesteps = levels[:-1].tolist(), (1000 * levels)[:, None, None].to(device)

    def denoise(
        self, model: CausalWan, noise: Tensor, prompts: Conditioning | None, state: CausalWanState, stream_ids: Tensor
    ) -> Tensor:
        """Each step estimates the clean chunk, which the next one buries in fresh noise. The last is committed."""
        run, clean = partial(model, conditioning=prompts, state=state, stream_ids=stream_ids), None
        for level, timestep, fresh in zip(self.levels, self.timesteps, noise, strict=False):
            noisy = fresh if clean is None else clean.lerp(fresh, level)
            clean = noisy.sub(run(noisy, timestep)[0], alpha=level)
        assert clean is not None
        run(clean, self.timesteps[-1], commit=True)
        return clean.to(model.dtype)


class VideoStream:
    """`streams` videos that advance together. Give it a prompt, and iterate for uint8 frames `[streams,T,H,W,3]`.

    Args:
        settings: those that it was not given are the model's own.
        text_encoder: takes a list of prompts and a length. Without one, prompts are tensors that it would have made.
        decoder: diffusers' `AutoencoderKLWan`, or a `TAEHV`. Without one there are only `step`'s latents.
        seed: stream i's noise depends on `seed + i` and the clock alone.
        storage: `torch.int8` or `torch.float8_e4m3fn` holds the past's keys and values in 8 bits.
        cuda_graphs: on a GPU, capture a chunk's passes on first use, and replay them after that.
    """

    @outside_callers_modes()
    def __init__(
        self,
        model: CausalWan,
        settings: VideoSettings | None = None,
        *,
        text_encoder: Callable[[Sequence[str], int], Tensor] | None = None,
        decoder: Any = None,
        streams: int = 1,
        seed: int = 0,
        storage: torch.dtype | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        check_type("model", _torch.uncompiled(model), CausalWan)
        check_type("settings", settings, VideoSettings | None, "be a VideoSettings")
        check_int("streams", streams, least=1, most=MAX_SIZE)
        check_seed(seed)
        config = model.config
        settings = video_settings(config, settings)
        if config.model_type != "t2v" or config.in_dim != config.out_dim:
            raise ValueError("model must make video from text alone, got one that needs an image")
        self._checks = InputChecks(config, model.patch_embedding.weight)
        self._checks.grid("latent_size", torch.empty(1, config.out_dim, 1, *settings.latent_size, device=model.device))
        if decoder is not None:
            check_decoder(decoder, config.out_dim)
        self.model, self.settings, self.text_encoder, self.decoder = model, settings, text_encoder, decoder
        self.streams, self._seed, self._ids = streams, seed, torch.arange(streams, device=model.device)
        moving = settings.move_sinks and settings.sink > 0
        self._state = model.new_state(
            streams, sink=settings.sink, move_sinks=moving, storage=storage, window=settings.window
        )
        self._recent = model.patch_embedding.weight.new_empty(streams, config.out_dim, 0, *settings.latent_size)
        self._first = Schedule(settings.first_steps or settings.steps, settings.shift, model.device)
        self._later = Schedule(settings.steps, settings.shift, model.device)
        self._conditioning: Conditioning | None = None
        self._graphs = Graphs(model.device, cuda_graphs and model.device.type == "cuda")
        self.reset()

    @classmethod
    def from_pretrained(
        cls,
        hub_name_or_folder: Source,
        *,
        variant: str | None = None,
        wan: Source = WAN,
        taehv: Source | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        revision: str | None = None,
        quant: str | None = None,
        streams: int = 1,
        seed: int = 0,
        storage: torch.dtype | None = None,
        cuda_graphs: bool = True,
        **settings: Any,
    ) -> Self:
        """Load Self-Forcing, LongLive or Causal-Forcing with its own settings, which `settings` change.

        Args:
            variant: which of Causal-Forcing's models: "chunkwise", "framewise", "framewise-2step" or "framewise-1step".
            wan: the diffusers pipeline that has the text encoder and the VAE.
            taehv: where `taew2_1` is, to decode with that instead.
        """
        config, chosen = find_published(Checkpoint(hub_name_or_folder, revision), variant, **settings)
        where: dict[str, Any] = {"device": device, "dtype": dtype}
        check_cache_fits(config, streams, storage, *placement(device, dtype))
        decoder = load_decoder(wan, taehv, **where)  # the small one first, to fail early
        model = CausalWan.from_pretrained(
            hub_name_or_folder, revision=revision, quant=quant, variant=variant, latent_size=chosen.latent_size, **where
        )
        options: dict[str, Any] = {"streams": streams, "seed": seed, "storage": storage, "cuda_graphs": cuda_graphs}
        return cls(model, chosen, text_encoder=TextEncoder.from_pretrained(wan, **where), decoder=decoder, **options)

    @property
    def clock(self) -> int:
        """The latent frames so far."""
        return self._clock

    @outside_callers_modes()
    def reset(self) -> None:
        """Begin again, with the prompts that are set."""
        self._state.reset()
        self._recent, self._clock, self._is_torn = self._recent[:, :, :0], 0, False
        self._decode: Decode | None = None

    @outside_callers_modes()
    def set_prompt(self, prompts: Prompts, stream_ids: Sequence[int] | None = None) -> None:
        """Steer these streams, by default all, from the next chunk on. Once under way, this costs one pass.

        Args:
            prompts: one for all of them, or one each, or a tensor `[B, text_len, text_dim]`.
        """
        self._check_whole()
        ids = self._choose(stream_ids)
        context = self._context(prompts, len(ids))
        conditioning = self.model.condition(context)
        if self._conditioning is None:
            if ids != list(range(self.streams)):
                raise ValueError(f"the first prompts must be for all {self.streams} streams, with no stream_ids")
            self._conditioning = conditioning
            return
        self._is_torn, rows = True, self._ids[ids]
        # In place, since a graph reads them where they lie.
        for ((held, new),) in map(zip, self._conditioning.layers, conditioning.layers):
            for old_side, new_side in zip(held, new, strict=True):
                old_side[rows] = new_side
        if self._clock:
            keep = self.settings.keep_sinks
            self.model.recache(self._recent[rows], conditioning, state=self._state, stream_ids=rows, keep_sinks=keep)
        self._is_torn = False

    @outside_callers_modes()
    def step(self, noise: Tensor | None = None) -> Tensor:
        """The next chunk's latents, `[streams, C, chunk_frames, h, w]`, which the decoder does not see.

        Args:
            noise: one such tensor for each of the chunk's steps, stacked, in place of the seed's.
        """
        self._check_whole()
        if self._conditioning is None:
            raise ValueError("there is no prompt yet: call set_prompt first")
        model, settings, is_later = self.model, self.settings, self._clock > 0
        steps = len((self._later if is_later else self._first).levels)
        shape = (model.config.out_dim, settings.chunk_frames, *settings.latent_size)
        if noise is None:
            seeds = range(self._seed, self._seed + self.streams)
            noise = torch.stack([draw_noise(seed, self._clock, (steps, *shape), model.device) for seed in seeds], 1)
        else:
            self._checks.shaped("noise", noise, steps, self.streams, *shape, why="a chunk for each step and stream")
        noise = noise.to(torch.promote_types(model.dtype, torch.float32)).contiguous()
        chunk = self._chunk if is_later or settings.first_steps is None else self._first_chunk
        run = self._graphs.get(chunk, self._ids, noise)
        self._is_torn = True
        (latents,) = run(self._ids, noise)
        self._recent = torch.cat([self._recent, latents], 2)[:, :, -settings.window :]
        self._clock, self._is_torn = self._clock + settings.chunk_frames, False
        return latents

    def __iter__(self) -> Self:
        return self

    @outside_callers_modes()
    def __next__(self) -> Tensor:
        """4 frames for each latent frame, but 1 for the video's first."""
        if self.decoder is None:
            raise ValueError("this stream has no decoder: call step() for latents")
        latents = self.step()
        self._is_torn = True
        self._decode = self._decode or start_decoding(self.decoder, self.streams, self.settings.latent_size)
        rgb = self._decode(latents).float().mul(255).round_().to(torch.uint8)
        self._is_torn = False
        return rgb.permute(0, 1, 3, 4, 2).contiguous()

    def _first_chunk(self, stream_ids: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        return (self._first.denoise(self.model, noise, self._conditioning, self._state, stream_ids),)

    def _chunk(self, stream_ids: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        return (self._later.denoise(self.model, noise, self._conditioning, self._state, stream_ids),)

    def _choose(self, stream_ids: Sequence[int] | None) -> list[int]:
        if stream_ids is None:
            return list(range(self.streams))
        check_type("stream_ids", stream_ids, (list, tuple, range), "be a list")
        for stream in stream_ids:
            check_int("each of stream_ids", stream, least=0, most=self.streams - 1)
        if not stream_ids or len(set(stream_ids)) < len(stream_ids):
            raise ValueError(f"stream_ids must name one stream or more, each once, got {stream_ids!r:.80}")
        return list(stream_ids)

    def _context(self, prompts: Prompts, count: int) -> Tensor:
        if not isinstance(prompts, Tensor):
            texts = [prompts] if isinstance(prompts, str) else prompts
            if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
                raise TypeError(f"prompts must be a string, a list of them or a tensor, got {prompts!r:.80}")
            if not isinstance(prompts, str) and len(texts) != count:
                raise ValueError(f"prompts must have one for each of the {count} streams, got {len(texts)}")
            if self.text_encoder is None:
                raise ValueError("this stream has no text_encoder, so a prompt must be a tensor")
            prompts = self.text_encoder(texts, self.model.config.text_len).to(self.model.device).expand(count, -1, -1)
        self._checks.context("prompts", prompts, count)
        check_finite(prompts=prompts)
        return prompts

    def _check_whole(self) -> None:
        if self._is_torn:
            raise ValueError("this stream was interrupted half-way through a change: reset() it, and set its prompts")


def find_published(
    checkpoint: Checkpoint, variant: str | None, **changes: Any
) -> tuple[CausalWanConfig, VideoSettings]:
    if (release := find_release(checkpoint, variant)) is None:
        names = ", ".join(dict.fromkeys(each.hub_name for each in RELEASES.values()))
        raise ValueError(
            f"{checkpoint.name} is no known text-to-video model. Name one of {names}, or a folder that is laid out as "
            f"one, with a file such as {RELEASES['self-forcing'].file}"
        )
    config, _ = read_release(checkpoint, release, **changes)
    return config, video_settings(config)


def check_cache_fits(
    config: CausalWanConfig, streams: int, storage: torch.dtype | None, device: torch.device, dtype: torch.dtype
) -> None:
    """Before anything is downloaded or built."""
    state = CausalWan(config, device="meta", dtype=dtype).new_state(streams, storage=storage)
    check_fits(f"a window of {config.window} latent frames for each stream", state.nbytes, device)


def load_decoder(wan: Source, taehv: Source | None, **where: Any) -> Any:
    return load_wan_vae(wan, **where) if taehv is None else TAEHV.from_pretrained(taehv, variant="taew2_1", **where)
