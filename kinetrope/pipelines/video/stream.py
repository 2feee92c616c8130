"""An endless video, made a chunk at a time in fixed memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from kinetrope import _torch
from kinetrope._checks import check_int, check_seed, check_type
from kinetrope.models.building import Device, check_fits
from kinetrope.models.causal_wan.config import CausalWanConfig, VideoSettings, video_settings
from kinetrope.models.causal_wan.inputs import InputChecks, check_finite
from kinetrope.models.causal_wan.releases import RELEASES, find_release, read_release
from kinetrope.models.causal_wan.transformer import CausalWan, Conditioning
from kinetrope.models.checkpoint import Checkpoint, Source
from kinetrope.models.configs import MAX_SIZE
from kinetrope.models.parallel import rank_placement
from kinetrope.models.waypoint.taehv import TAEHV
from kinetrope.pipelines.graphs import Graphs, outside_callers_modes
from kinetrope.pipelines.noise import draw_noise
from kinetrope.pipelines.video.parts import WAN, TextEncoder, check_decoder, decode_chunk, load_wan_vae
from kinetrope.pipelines.video.schedule import Schedule

FPS = 16

Prompts = str | Sequence[str] | Tensor
Encode = Callable[[Sequence[str], int], Tensor]


@dataclass
class _Video:
    """What the host keeps of one stream."""

    seed: int
    recent: Tensor  # the window's latents, `[1,C,n,h,w]`, for a new prompt's pass
    clock: int = 0
    history: Any = None  # the decoder's
    is_torn: bool = False  # while it is being changed, and after that if the change was cut short


class VideoStream:
    """`streams` videos that advance as a batch. Give it a prompt, and iterate for uint8 frames `[streams,T,H,W,3]`.

    Args:
        settings: those that it was not given are the model's own.
        text_encoder: takes a list of prompts and a length. Without one, prompts are tensors that it would have made.
        decoder: diffusers' `AutoencoderKLWan`, or a `TAEHV`. Without one there are only `step`'s latents.
        seed: stream i's noise depends on `seed + i` and its clock alone.
        storage: `torch.int8` or `torch.float8_e4m3fn` holds the past's keys and values in 8 bits.
        cuda_graphs: on a GPU, capture a chunk's passes on first use, and replay them after that.
    """

    @outside_callers_modes()
    def __init__(
        self,
        model: CausalWan,
        settings: VideoSettings | None = None,
        *,
        text_encoder: Encode | None = None,
        decoder: Any = None,
        streams: int = 1,
        seed: int = 0,
        storage: torch.dtype | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        check_type("model", _torch.uncompiled(model), CausalWan)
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
        self.streams = streams
        moving = settings.move_sinks and settings.sink > 0
        self._state = model.new_state(
            streams, sink=settings.sink, move_sinks=moving, storage=storage, window=settings.window
        )
        self._no_latents = model.patch_embedding.weight.new_empty(1, config.out_dim, 0, *settings.latent_size)
        self._videos = [_Video(seed + stream, self._no_latents) for stream in range(streams)]
        self._first = Schedule(settings.first_steps or settings.steps, settings.shift, model.device)
        self._later = Schedule(settings.steps, settings.shift, model.device)
        self._conditioning: Conditioning | None = None
        self._graphs = Graphs(model.device, cuda_graphs and model.device.type == "cuda")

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
        lora: Source | None = None,
        mesh: DeviceMesh | None = None,
        split: str = "weights",
        streams: int = 1,
        seed: int = 0,
        storage: torch.dtype | None = None,
        cuda_graphs: bool = True,
        **settings: Any,
    ) -> Self:
        """Load Self-Forcing, LongLive or Causal-Forcing with its own settings, which `settings` change.

        Args:
            variant: which of Causal-Forcing's models, such as "chunkwise" or "framewise-2step".
            wan: the diffusers pipeline that has the text encoder and the VAE.
            taehv: where `taew2_1` is, to decode with that instead.
            lora, mesh, split: as in `CausalWan.from_pretrained`.
        """
        config, chosen = find_published(Checkpoint(hub_name_or_folder, revision), variant, **settings)
        where: dict[str, Any] = dict(zip(("device", "dtype"), rank_placement(device, dtype, mesh), strict=True))
        check_cache_fits(config, streams, storage, mesh, **where)
        decoder = load_decoder(wan, taehv, **where)  # the small one first, to fail early
        which: dict[str, Any] = {
            "revision": revision,
            "variant": variant,
            "latent_size": chosen.latent_size,
            "lora": lora,
        }
        model = CausalWan.from_pretrained(hub_name_or_folder, quant=quant, mesh=mesh, split=split, **which, **where)
        options: dict[str, Any] = {"streams": streams, "seed": seed, "storage": storage, "cuda_graphs": cuda_graphs}
        return cls(model, chosen, text_encoder=TextEncoder.from_pretrained(wan, **where), decoder=decoder, **options)

    @property
    def clock(self) -> int:
        """The latent frames so far, of the stream that has most."""
        return max(video.clock for video in self._videos)

    @outside_callers_modes()
    def reset(self, stream_ids: Sequence[int] | None = None, *, seed: int | None = None) -> None:
        """Begin these streams again, by default all, with their prompts. A `seed` gives them `seed`, `seed + 1`, …"""
        ids = self._choose(stream_ids, whole=False)
        if seed is not None:
            check_seed(seed)
        with self._changing(ids):
            self._state.reset(ids)
            for row, stream in enumerate(ids):
                self._videos[stream] = _Video(
                    self._videos[stream].seed if seed is None else seed + row, self._no_latents
                )

    @outside_callers_modes()
    def set_prompt(self, prompts: Prompts, stream_ids: Sequence[int] | None = None) -> None:
        """Steer these streams, by default all, from the next chunk on. Each that is under way costs one pass.

        Args:
            prompts: one for all of them, or one each, or a tensor `[B, text_len, text_dim]`.
        """
        ids = self._choose(stream_ids)
        conditioning = self.model.condition(self._context(prompts, len(ids)))
        if not conditioning.layers:
            raise ValueError("a VideoStream cannot run a model under FSDP: save it, and load that")
        if self._conditioning is None:
            if ids != list(range(self.streams)):
                raise ValueError(f"the first prompts must be for all {self.streams} streams, with no stream_ids")
            self._conditioning = conditioning
            return
        rows, keep = self._upload(ids), self.settings.keep_sinks
        with self._changing(ids):
            # In place, since a graph reads them where they lie.
            for (held,), (new,) in zip(self._conditioning.layers, conditioning.layers, strict=True):
                held[0][rows], held[1][rows] = new
            for stream, row in zip(ids, rows.split(1), strict=True):
                if (video := self._videos[stream]).clock:
                    prompt = self._prompts_of(row)
                    self.model.recache(video.recent, prompt, state=self._state, stream_ids=row, keep_sinks=keep)

    @outside_callers_modes()
    def step(self, noise: Tensor | None = None, *, stream_ids: Sequence[int] | None = None) -> Tensor:
        """The next chunk of these streams, by default all: latents `[B, C, chunk_frames, h, w]`, left undecoded.

        Args:
            noise: one such tensor for each of the chunk's steps, stacked, in place of the seed's.
        """
        ids = self._choose(stream_ids)
        if self._conditioning is None:
            raise ValueError("there is no prompt yet: call set_prompt first")
        starting = [stream for stream in ids if self.settings.first_steps and not self._videos[stream].clock]
        if starting in ([], ids):
            return self._advance(ids, noise, is_first=bool(starting))
        if noise is not None:
            raise ValueError("noise cannot be given to streams that take different steps: step the new ones apart")
        later = [stream for stream in ids if stream not in starting]
        latents = torch.cat([self._advance(starting, None, is_first=True), self._advance(later, None, is_first=False)])
        return latents[[(starting + later).index(stream) for stream in ids]]

    @outside_callers_modes()
    def next_frames(self, stream_ids: Sequence[int] | None = None) -> list[Tensor]:
        """`step`, decoded: uint8 `[T,H,W,3]` for each stream. A latent frame gives 4, but a video's first gives 1."""
        if self.decoder is None:
            raise ValueError("this stream has no decoder: call step() for latents")
        ids, clips = self._choose(stream_ids), []
        chunks = self.step(stream_ids=ids).split(1)
        with self._changing(ids):
            for stream, latents in zip(ids, chunks, strict=True):
                video = self._videos[stream]
                rgb, video.history = decode_chunk(self.decoder, latents, video.history)
                clips.append(rgb[0].float().mul(255).round_().to(torch.uint8).permute(0, 2, 3, 1).contiguous())
        return clips

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Tensor:
        """`next_frames`, stacked. A stream that begins later than the others repeats its first frame to fill up."""
        clips = self.next_frames()
        longest = max(map(len, clips))
        parts = [part for clip in clips for part in [clip[:1]] * (longest - len(clip)) + [clip]]
        return torch.cat(parts).unflatten(0, (len(clips), longest))

    def _advance(self, ids: list[int], noise: Tensor | None, is_first: bool) -> Tensor:
        model, settings, videos = self.model, self.settings, [self._videos[stream] for stream in ids]
        steps = len((self._first if is_first else self._later).levels)
        shape = (model.config.out_dim, settings.chunk_frames, *settings.latent_size)
        if noise is None:
            noise = torch.stack(
                [draw_noise(each.seed, each.clock, (steps, *shape), model.device) for each in videos], 1
            )
        else:
            self._checks.shaped("noise", noise, steps, len(ids), *shape, why="a chunk for each step and stream")
        inputs = self._upload(ids), noise.to(torch.promote_types(model.dtype, torch.float32)).contiguous()
        run = self._graphs.get(self._first_chunk if is_first else self._chunk, *inputs)
        with self._changing(ids):
            (latents,) = run(*inputs)
            for video, chunk in zip(videos, latents.split(1), strict=True):
                video.recent = torch.cat([video.recent, chunk], 2)[:, :, -settings.window :]
                video.clock += settings.chunk_frames
        return latents

    def _first_chunk(self, stream_ids: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        return (self._first.denoise(self.model, noise, self._prompts_of(stream_ids), self._state, stream_ids),)

    def _chunk(self, stream_ids: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        return (self._later.denoise(self.model, noise, self._prompts_of(stream_ids), self._state, stream_ids),)

    def _prompts_of(self, stream_ids: Tensor) -> Conditioning:
        """Gathered on the device, so that one graph serves any streams."""
        assert self._conditioning is not None
        layers = tuple(((k[stream_ids], v[stream_ids]),) for ((k, v),) in self._conditioning.layers)
        return replace(self._conditioning, layers=layers)

    def _upload(self, ids: list[int]) -> Tensor:
        return torch.tensor(ids, device="cpu").to(self.model.device, non_blocking=True)

    @contextmanager
    def _changing(self, ids: list[int]) -> Iterator[None]:
        """Streams whose change ends in an exception stay torn."""
        for stream in ids:
            self._videos[stream].is_torn = True
        yield
        for stream in ids:
            self._videos[stream].is_torn = False

    def _choose(self, stream_ids: Sequence[int] | None, whole: bool = True) -> list[int]:
        stream_ids = range(self.streams) if stream_ids is None else stream_ids
        check_type("stream_ids", stream_ids, (list, tuple, range), "be a list")
        for stream in stream_ids:
            check_int("each of stream_ids", stream, least=0, most=self.streams - 1)
            if whole and self._videos[stream].is_torn:
                raise ValueError(
                    f"stream {stream} was interrupted half-way through a change: reset() it, and set its prompt"
                )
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
    config: CausalWanConfig, streams: int, storage: torch.dtype | None, mesh: DeviceMesh | None, **where: Any
) -> None:
    """Before anything is downloaded or built."""
    state = CausalWan(config, device="meta", dtype=where["dtype"]).new_state(streams, storage=storage)
    size = state.nbytes // (1 if mesh is None else mesh.size())
    check_fits(f"a window of {config.window} latent frames for each stream", size, where["device"])


def load_decoder(wan: Source, taehv: Source | None, **where: Any) -> Any:
    return load_wan_vae(wan, **where) if taehv is None else TAEHV.from_pretrained(taehv, variant="taew2_1", **where)
