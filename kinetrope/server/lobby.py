"""Who has a place and who waits, and the loop that steps everyone's world. Its state is the event loop's alone."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from kinetrope.media.h264 import LiveEncoder
from kinetrope.server.games import Game
from kinetrope.server.players import Controller, Player

MAX_WAITING = 64
GRACE = 20.0  # seconds for which a place is kept after its connection has dropped
FAILED = "The model has failed. The server's log says why."
_SWEEP = 0.1  # seconds


class Outlet:
    """A place's encoder. It outlasts the players, since opening NVENC stalls a GPU."""

    def __init__(self, game: Game) -> None:
        gpu = game.device.index if game.device.type == "cuda" else None
        self._encoder = LiveEncoder(game.frame_size, game.fps, gpu)
        self._thread = ThreadPoolExecutor(1, "kinetrope-encoder")
        # A copy on the model's stream would wait for the next step.
        self._stream = None if gpu is None else torch.cuda.Stream(gpu)

    async def encode(self, frame: Tensor, key: bool) -> bytes:
        return await asyncio.wrap_future(self._thread.submit(self._encode, frame, key))

    def _encode(self, frame: Tensor, key: bool) -> bytes:
        if self._stream is not None:
            with torch.cuda.stream(self._stream):
                frame = frame.cpu()
        return self._encoder.encode(frame.numpy(), key)


class Lobby:
    def __init__(self, idle: float) -> None:
        self.idle, self.speed = idle, 1.0  # the latter as a share of real time
        self.game: Game | None = None
        self.failure: Exception | None = None
        self.outlets: list[Outlet] = []
        self._players: dict[str, Player] = {}  # in the order in which they came
        self._model_thread = ThreadPoolExecutor(1, "kinetrope-model")
        self._chores = ThreadPoolExecutor(1, "kinetrope-chores")  # one at a time, which bounds their memory
        self._wake = asyncio.Event()
        self._loop: asyncio.Task[None] | None = None

    def load(self, game: Game) -> None:
        """From any thread. Rehearsed on the model's own, for which cuDNN and cuBLAS keep their plans."""
        self.outlets = [Outlet(game) for _ in range(game.places)]
        for players in range(1, game.places + 1):
            self._model_thread.submit(game.rehearse, players).result()
        self.game = game

    @property
    def places(self) -> int:
        return 0 if self.game is None or self.failure else self.game.places

    @property
    def free(self) -> int:
        return max(self.places - len(self._players), 0)

    @property
    def line(self) -> list[Player]:
        return [player for player in self._players.values() if player.place is None]

    def join(self, key: str | None, hang_up: Callable[[str], None]) -> Player:
        """The player who has this key, or a new one."""
        if self.failure:
            raise ConnectionRefusedError(FAILED)
        if (player := self._players.get(key or "")) is None:
            if len(self.line) >= MAX_WAITING:
                raise ConnectionRefusedError(f"{MAX_WAITING} players are waiting already. Try again later.")
            player = Player()
            self._players[player.key] = player
        elif player.hang_up is not None:
            player.hang_up("This game has moved to another tab.")
        player.hang_up, player.controller, player.last_seen = hang_up, Controller(), time.monotonic()
        self._sweep()
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._run())
        return player

    def wake(self) -> None:
        self._wake.set()

    async def between_steps(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._model_thread.submit(function, *arguments))

    async def beside_steps(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._chores.submit(function, *arguments))

    async def _run(self) -> None:
        due = 0.0
        while self._players:
            playing, now = [player for player in self._players.values() if player.is_playing], time.monotonic()
            # One who plays alone need not wait for the beat. Among several, that would make the others' pictures jerk.
            is_urgent = len(playing) == 1 and playing[0].controller.keys_changed
            if self.game is not None and playing and (now >= due or is_urgent):
                period = self.game.step_frames / self.game.fps
                due = period + (due if due <= now < due + period else now)
                await self._step(self.game, playing)
                took = max(time.monotonic() - now, period)
                self.speed += (period / took - self.speed) * min(took, 1)  # a mean over about a second
            else:
                self._wake.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), min(due - now, _SWEEP) if playing else _SWEEP)
            self._sweep()

    async def _step(self, game: Game, playing: list[Player]) -> None:
        serials = [player.controller.serial for player in playing]
        places, controls = [player.place for player in playing], [player.controller.take() for player in playing]
        try:
            frames = await self.between_steps(game.step, places, controls)
        except Exception as error:  # all input was checked before, so it is the device or we that failed
            logging.getLogger("kinetrope.server").error("The model has failed: %s", error)
            self.failure = error
            for player in list(self._players.values()):
                self._dismiss(player, FAILED)
            return
        for player, serial, clip in zip(playing, serials, frames, strict=True):
            player.latest = serial, clip
            player.has_frames.set()

    def _sweep(self) -> None:
        """Take places from those who have gone, and give them to those who wait."""
        now = time.monotonic()
        for player in list(self._players.values()):
            patience = GRACE if player.hang_up is None else None if player.place is None else self.idle
            if patience is not None and now - player.last_seen > patience:
                self._dismiss(player, f"Your place was freed after {self.idle:g} s without input.")
        taken = {player.place for player in self._players.values()}
        for player, place in zip(self.line, (each for each in range(self.places) if each not in taken), strict=False):
            player.place = place
            if player.hang_up is not None:
                player.last_seen = now

    def _dismiss(self, player: Player, reason: str) -> None:
        del self._players[player.key]
        if player.hang_up is not None:
            player.hang_up(reason)
