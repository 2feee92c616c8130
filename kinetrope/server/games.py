"""A model as the server drives it: numbered places, each of which holds one player's world or video."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import prod
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kinetrope._checks import check_type
from kinetrope.media import fit_picture, read_picture
from kinetrope.models.waypoint.taehv import TIME
from kinetrope.pipelines import CtrlInput, Snapshot, VideoStream, World, WorldPool
from kinetrope.pipelines.video.stream import FPS
from kinetrope.pipelines.waypoint.snapshot import check_belongs, identity_of

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # not EPS, which Pillow hands to Ghostscript
_PICTURE_BYTES, _PICTURE_PIXELS = 32 * 2**20, 65_000_000
_SNAPSHOT_HEADER = 2**20  # more than the names, the settings and the checksum take


class Game(ABC):
    """`prepare` may run beside a step, and makes every check that can fail. All else runs on one thread.

    The device has finished whatever a method returns, and is done with what it was given, so any stream may use them.
    """

    kind: ClassVar[str]
    places: int
    device: torch.device
    frame_size: tuple[int, int]
    fps: float
    step_frames: int
    buttons: int
    largest: dict[str, int]  # for each kind of file that it takes, in bytes
    picture: NDArray[np.uint8] | None = None  # for players who bring none

    @abstractmethod
    def prepare(self, kind: str, content: Any) -> Any:
        """What `feed` takes, from a "picture" or "world" file, a "prompt", or the "default"."""

    @abstractmethod
    def clear(self, place: int, seed: int) -> None: ...

    @abstractmethod
    def feed(self, place: int, opening: Any) -> None: ...

    @abstractmethod
    def step(self, places: Sequence[int], controls: Sequence[CtrlInput]) -> Sequence[Tensor]:
        """uint8 `[T,H,W,3]` for each."""

    @abstractmethod
    def rehearse(self, players: int) -> None:
        """Make each call that a batch of this size can meet, so that none compiles or captures during play."""

    def start(self, place: int, opening: Any, seed: int | None) -> None:
        """Without a seed, the place's game goes on under the new opening."""
        try:
            if seed is not None:
                self.clear(place, seed)
            self.feed(place, opening)
        except Exception:
            self.clear(place, 0)  # a step may be queued already, and half a change would fail its whole batch
            raise
        self._mark()()

    def snapshot(self, place: int) -> Snapshot:
        raise NotImplementedError

    def _mark(self) -> Callable[[], None]:
        """A function that waits for the work queued so far."""
        if self.device.type != "cuda":
            return lambda: None
        return torch.cuda.current_stream(self.device).record_event().synchronize


class WorldGame(Game):
    kind = "world"

    def __init__(self, pool: WorldPool, picture: NDArray[np.uint8] | None = None) -> None:
        self._pool, self._worlds = pool, dict[int, World]()
        self.picture = None if picture is None else fit_picture(picture, pool.frame_size)
        self.places, self.device, self.frame_size = pool.free, pool.model.device, pool.frame_size
        self.fps, self.step_frames, self.buttons = pool.model.config.inference_fps, TIME, pool.model.config.n_buttons
        pipeline = pool.pipeline
        pipeline.identity = identity_of(pipeline)
        layouts = [(pipeline.state.layout(plain) | pipeline.histories.layout()).values() for plain in (False, True)]
        world = max(sum(prod(shape) * dtype.itemsize for shape, dtype in layout) for layout in layouts)
        self.largest = {"picture": _PICTURE_BYTES, "world": world + _SNAPSHOT_HEADER}

    def prepare(self, kind: str, content: Path) -> NDArray[np.uint8] | Snapshot | None:
        if kind == "prompt":
            raise ValueError("this model takes no prompt")
        if kind == "world":
            check_belongs(snapshot := Snapshot.load(content), self._pool.pipeline)
            return snapshot
        if kind == "picture":
            return fit_picture(read_picture(content, formats=_FORMATS, max_pixels=_PICTURE_PIXELS), self.frame_size)
        return self.picture

    def clear(self, place: int, seed: int) -> None:
        if place in self._worlds:
            self._pool.close(self._worlds.pop(place))
        self._worlds[place] = self._pool.open(seed)

    def feed(self, place: int, opening: NDArray[np.uint8] | Snapshot | None) -> None:
        if isinstance(opening, Snapshot):
            self._pool.restore(opening, into=self._worlds[place])
        elif opening is not None:
            self._pool.prime([self._worlds[place]], [opening])

    def step(self, places: Sequence[int], controls: Sequence[CtrlInput]) -> Sequence[Tensor]:
        # The commit pass is queued behind the mark, so the GPU works on while the frames leave.
        marks, worlds = [], [self._worlds[place] for place in places]
        frames = self._pool.step(worlds, controls, on_frames=lambda _: marks.append(self._mark()))
        marks[0]()
        return frames.unbind()

    def rehearse(self, players: int) -> None:
        self.start(players - 1, np.zeros((*self.frame_size, 3), np.uint8), seed=0)
        self.step(range(players), [CtrlInput()] * players)

    def snapshot(self, place: int) -> Snapshot:
        snapshot = self._pool.snapshot(self._worlds[place])
        self._mark()()
        return snapshot


class VideoGame(Game):
    kind = "video"

    def __init__(self, stream: VideoStream) -> None:
        if stream.text_encoder is None or stream.decoder is None:
            raise ValueError("a VideoStream needs a text_encoder and a decoder to be played")
        self._stream, self._encode, (height, width) = stream, stream.text_encoder, stream.settings.latent_size
        self.places, self.device, self.frame_size = stream.streams, stream.model.device, (8 * height, 8 * width)
        self.fps, self.step_frames, self.buttons, self.largest = FPS, TIME * stream.settings.chunk_frames, 0, {}

    def prepare(self, kind: str, content: str) -> Tensor:
        if kind != "prompt" or not content.strip():
            raise ValueError("this model needs a prompt: say what the video should show")
        context = self._encode([content], self._stream.model.config.text_len).cpu()
        if not context.isfinite().all():
            raise ValueError("the text encoder overflowed on this prompt: word it differently")
        return context

    def clear(self, place: int, seed: int) -> None:
        self._stream.reset([place], seed=seed)

    def feed(self, place: int, opening: Tensor) -> None:
        self._stream.set_prompt(opening.to(self.device), [place])

    def step(self, places: Sequence[int], controls: Sequence[CtrlInput]) -> Sequence[Tensor]:
        frames = self._stream.next_frames(places)
        self._mark()()
        return frames

    def rehearse(self, players: int) -> None:
        stream = self._stream
        stream.reset()
        stream.set_prompt("a")
        for _ in range(2):  # a first chunk may take other steps
            self.step(range(players), ())
        if players == self.places:  # a new prompt over a full window is the most memory that it will ever need
            while stream.clock < stream.settings.window:
                stream.step(stream_ids=[0])
            stream.set_prompt("a", [0])


def game_of(model: WorldPool | VideoStream | Game, picture: NDArray[np.uint8] | None) -> Game:
    check_type("model", model, WorldPool | VideoStream | Game, "be a WorldPool or a VideoStream")
    if isinstance(model, WorldPool):
        return WorldGame(model, picture)
    if picture is not None:
        raise ValueError("only a world starts from a picture")
    return VideoGame(model) if isinstance(model, VideoStream) else model
