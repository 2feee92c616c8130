"""A model as the server drives it: numbered places, each of which holds one player's world or video."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import count
from math import prod
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kinetrope.media import fit_picture, read_picture
from kinetrope.models.waypoint.taehv import TIME
from kinetrope.pipelines import CtrlInput, Snapshot, VideoStream, World, WorldPool
from kinetrope.pipelines.video.stream import FPS
from kinetrope.pipelines.waypoint.snapshot import check_belongs
from kinetrope.server.messages import MAX_PICTURE

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # not EPS, which Pillow hands to Ghostscript
_SNAPSHOT_HEADER = 2**20  # more than the names, the settings and the checksum take


class Game(ABC):
    """`prepare` may run beside a step, and makes every check that can fail. All else runs on one thread."""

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
        """What `start` takes, from a "picture" or "world" file, a "prompt", or the "default"."""

    @abstractmethod
    def start(self, place: int, opening: Any) -> None:
        """Nothing is left of what the place held."""

    @abstractmethod
    def step(self, places: Sequence[int], controls: Sequence[CtrlInput]) -> Sequence[Tensor]:
        """uint8 `[T,H,W,3]` for each. The device has finished them, so any stream may read them."""

    @abstractmethod
    def rehearse(self, players: int) -> None:
        """Make each call that a batch of this size can meet, so that none compiles or captures during play."""

    def steer(self, place: int, opening: Any) -> None:
        raise ValueError("this model takes no prompt")

    def snapshot(self, place: int) -> Snapshot:
        raise ValueError("only a world can be saved")

    def _mark(self) -> Callable[[], None]:
        """A function that waits for the work queued so far."""
        if self.device.type != "cuda":
            return lambda: None
        return torch.cuda.current_stream(self.device).record_event().synchronize


class WorldGame(Game):
    kind = "world"

    def __init__(self, pool: WorldPool, seed: int, picture: NDArray[np.uint8] | None) -> None:
        self._pool, self._seeds = pool, count(seed)
        self.picture = None if picture is None else fit_picture(picture, pool.frame_size)
        self._worlds: dict[int, World] = {}
        self.places, self.device, self.frame_size = pool.free, pool.model.device, pool.frame_size
        self.fps, self.step_frames, self.buttons = pool.model.config.inference_fps, TIME, pool.model.config.n_buttons
        state, histories = pool.pipeline.state, pool.pipeline.histories
        layouts = [(state.layout(plain) | histories.layout()).values() for plain in (False, True)]
        world = max(sum(prod(shape) * dtype.itemsize for shape, dtype in layout) for layout in layouts)
        self.largest = {"picture": MAX_PICTURE, "world": world + _SNAPSHOT_HEADER}

    def prepare(self, kind: str, content: Path) -> NDArray[np.uint8] | Snapshot | None:
        if kind == "prompt":
            raise ValueError("this model takes no prompt")
        if kind == "world":
            check_belongs(snapshot := Snapshot.load(content), self._pool.pipeline)
            return snapshot
        return fit_picture(read_picture(content, _FORMATS), self.frame_size) if kind == "picture" else self.picture

    def start(self, place: int, opening: NDArray[np.uint8] | Snapshot | None) -> None:
        self._open(place, opening, next(self._seeds))

    def step(self, places: Sequence[int], controls: Sequence[CtrlInput]) -> Sequence[Tensor]:
        # The commit pass is queued behind the mark, so the GPU works on while the frames leave.
        marks, worlds = [], [self._worlds[place] for place in places]
        frames = self._pool.step(worlds, controls, on_frames=lambda _: marks.append(self._mark()))
        marks[0]()
        return frames.unbind()

    def rehearse(self, players: int) -> None:
        self._open(players - 1, np.zeros((*self.frame_size, 3), np.uint8), seed=0)
        self.step(range(players), [CtrlInput()] * players)

    def snapshot(self, place: int) -> Snapshot:
        return self._pool.snapshot(self._worlds[place])

    def _open(self, place: int, opening: NDArray[np.uint8] | Snapshot | None, seed: int) -> None:
        if place in self._worlds:
            self._pool.close(self._worlds.pop(place))
        world = self._worlds[place] = self._pool.open(seed)
        if isinstance(opening, Snapshot):
            self._pool.restore(opening, into=world)
        elif opening is not None:
            self._pool.prime([world], [opening])


class VideoGame(Game):
    kind = "video"

    def __init__(self, stream: VideoStream, seed: int) -> None:
        if stream.text_encoder is None or stream.decoder is None:
            raise ValueError("a VideoStream needs a text_encoder and a decoder to be played")
        self._stream, self._encode, self._seeds = stream, stream.text_encoder, count(seed)
        height, width = stream.settings.latent_size
        self.places, self.device, self.frame_size = stream.streams, stream.model.device, (8 * height, 8 * width)
        self.fps, self.step_frames, self.buttons, self.largest = FPS, TIME * stream.settings.chunk_frames, 0, {}

    def prepare(self, kind: str, content: str) -> Tensor:
        if kind != "prompt" or not content.strip():
            raise ValueError("this model needs a prompt: say what the video should show")
        context = self._encode([content], self._stream.model.config.text_len).to(self.device)
        if not context.isfinite().all():
            raise ValueError("the text encoder overflowed on this prompt: word it differently")
        return context

    def start(self, place: int, opening: Tensor) -> None:
        self._stream.reset([place], seed=next(self._seeds))
        self.steer(place, opening)

    def steer(self, place: int, opening: Tensor) -> None:
        self._stream.set_prompt(opening, [place])

    def step(self, places: Sequence[int], controls: Sequence[CtrlInput]) -> Sequence[Tensor]:
        frames = self._stream.next_frames(places)
        self._mark()()
        return frames

    def rehearse(self, players: int) -> None:
        self._stream.reset()
        self._stream.set_prompt("a")
        for _ in range(2):  # a first chunk may take other steps
            self.step(range(players), ())
        self._stream.set_prompt("a", [0])
