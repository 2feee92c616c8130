"""A client of `kinetrope play`'s WebSocket, and a stub in the model's place, for its benchmark and its tests."""

import json
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from websockets.sync.client import connect

from kinetrope.pipelines import CtrlInput
from kinetrope.server.games import Game


class Stub(Game):
    """Sleeps through a step, as a host does while a GPU works. Its frames pan over a texture with grain in it."""

    kind = "world"

    def __init__(self, places: int, frame_size: tuple[int, int], seconds: float) -> None:
        self.places, self.frame_size, self.seconds, self.device = places, frame_size, seconds, torch.device("cpu")
        self.fps, self.step_frames, self.buttons, self.largest = 60, 4, 256, {}
        height, width = frame_size
        noise = torch.rand(3, 1, 3, height, 2 * width, generator=torch.Generator().manual_seed(0))
        octaves = [
            F.interpolate(x[..., ::n, ::n], x.shape[2:], mode="bilinear")
            for x, n in zip(noise, (64, 8, 1), strict=True)
        ]
        texture = (170 * octaves[0] + 70 * octaves[1] + 15 * octaves[2])[0].permute(1, 2, 0).byte().contiguous()
        self._texture, self._steps = texture, 0

    def prepare(self, kind: str, content: Any) -> None:
        pass

    def clear(self, place: int, seed: int) -> None:
        pass

    def feed(self, place: int, opening: None) -> None:
        pass

    def rehearse(self, players: int) -> None:
        pass

    def step(self, places: Sequence[int], controls: Sequence[CtrlInput]) -> Sequence[Tensor]:
        end, width = time.perf_counter() + self.seconds, self.frame_size[1]
        self._steps += 1
        lefts = [3 * (4 * self._steps + frame) % width for frame in range(4)]
        clips = [torch.stack([self._texture[:, left : left + width] for left in lefts]) for _ in places]
        time.sleep(max(end - time.perf_counter(), 0))
        return clips


@dataclass(frozen=True)
class Frame:
    index: int
    step: int
    serial: int
    data: bytes


class Client:
    def __init__(self, link: str, player: str = "", **options: Any) -> None:
        self._opening = connect(f"ws{link[4:]}socket?player={player}", max_size=None, proxy=None, **options)
        self.link, self.status = link, dict[str, Any]()

    def __enter__(self) -> Self:
        self.socket = self._opening.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self.socket.close_timeout = 0.2
        self._opening.__exit__(*error)

    def send(self, kind: str, /, **fields: Any) -> None:
        self.socket.send(json.dumps({"type": kind, **fields}))

    def receive(self, acknowledge: bool = True, timeout: float = 60) -> Any:
        """A `Frame`, a part of a file, or a dict."""
        message = self.socket.recv(timeout)
        if isinstance(message, str):
            news = json.loads(message)
            self.status = news if news["type"] == "status" else self.status
            return news
        if message[0]:
            return message[1:]
        frame = Frame(*struct.unpack_from("<xBII", message), message[10:])  # type: ignore[call-arg]
        if acknowledge and frame.index == 0:
            self.send("seen", step=frame.step)
        return frame

    def wait_until(self, state: str) -> None:
        end = time.monotonic() + 60
        while self.status.get("state") != state:
            self.receive()
            if time.monotonic() > end:
                raise TimeoutError(f"the state is still {self.status.get('state')}, and not {state}")

    def frame(self) -> Frame:
        while not isinstance(message := self.receive(), Frame):
            pass
        return message

    def start(self) -> None:
        self.wait_until("ready")
        self.send("start")
