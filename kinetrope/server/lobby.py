"""Who has a place and who waits, and the loop that steps everyone's world. Its state is the event loop's alone."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

from kinetrope.media.h264 import LiveEncoder
from kinetrope.pipelines import CtrlInput
from kinetrope.server.games import Game
from kinetrope.server.messages import MAX_MOUSE, Allowance, Control

MAX_WAITING = 64
GRACE = 20.0  # seconds for which a game, or a turn in the line, is kept after its connection has dropped
FAILED = "The model has failed. The server's log says why."
_RELOAD = 3.0  # the same for a place without a game
_SWEEP = 0.1

LOG = logging.getLogger("kinetrope.server")


class Controller:
    """Gathers a player's input between two steps."""

    def __init__(self) -> None:
        self.serial, self.keys_changed = 0, False
        self._held = self._pressed = frozenset[str]()
        self._mouse, self._scroll = [0.0, 0.0], 0

    def update(self, control: Control) -> None:
        self.keys_changed |= control.button != self._held
        self._pressed |= control.button - self._held  # so that a tap between two steps counts
        self._held, self._scroll, self.serial = control.button, control.scroll_wheel or self._scroll, control.serial
        self._mouse = [max(-MAX_MOUSE, min(a + b, MAX_MOUSE)) for a, b in zip(self._mouse, control.mouse, strict=True)]

    def take(self) -> CtrlInput:
        control = CtrlInput(self._held | self._pressed, self._mouse, self._scroll)
        self._pressed, self._mouse, self._scroll, self.keys_changed = frozenset(), [0.0, 0.0], 0, False
        return control


@dataclass(eq=False)
class Player:
    key: str = field(default_factory=secrets.token_urlsafe)  # which its page shows to come back
    place: int | None = None
    has_started: bool = False
    is_paused: bool = False
    is_hidden: bool = False
    opening: Any = None  # its last picture or prompt, as the game prepared it
    controller: Controller = field(default_factory=Controller)
    hang_up: Callable[[str], None] | None = None  # of its connection, if it has one
    last_input: float = 0.0
    dropped_at: float = 0.0
    # Only the latest step is kept, with the serial that it answers, so a slow page skips ahead.
    latest: tuple[int, Tensor] | None = None
    has_frames: asyncio.Event = field(default_factory=asyncio.Event)
    messages: Allowance = field(default_factory=lambda: Allowance(rate=200, burst=1000))
    requests: Allowance = field(default_factory=lambda: Allowance(rate=0.5, burst=8))  # of those that use the model

    @property
    def is_playing(self) -> bool:
        return self.has_started and not (self.is_paused or self.is_hidden) and self.hang_up is not None


class Worker(ThreadPoolExecutor):
    """One thread. With a `gpu` it has a stream of its own there, so that its work does not queue among the steps."""

    def __init__(self, name: str, gpu: int | None = None) -> None:
        super().__init__(1, f"kinetrope-{name}", lambda: gpu is None or torch.cuda.set_stream(torch.cuda.Stream(gpu)))

    async def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self.submit(function, *arguments))


class Outlet:
    """A place's encoder. It outlasts the players, since opening NVENC stalls a GPU."""

    def __init__(self, game: Game, gpu: int | None) -> None:
        self._encoder, self._worker = LiveEncoder(game.frame_size, game.fps, gpu), Worker("encoder", gpu)

    async def encode(self, frame: Tensor, key: bool) -> bytes:
        return await self._worker.run(lambda: self._encoder.encode(frame.cpu().numpy(), key))


class Lobby:
    def __init__(self, idle: float) -> None:
        self.idle, self.speed = idle, 1.0  # the latter as a share of real time
        self.game: Game | None = None
        self.failure: Exception | None = None
        self.between_steps, self.wake = Worker("model"), asyncio.Event()
        self._players: dict[str, Player] = {}  # in the order in which they came
        self._loops: dict[Callable[[], Any], asyncio.Task[None]] = {}

    def load(self, game: Game, seed: int) -> None:
        """From any thread. Rehearsed on the model's own, for which cuDNN and cuBLAS keep their plans."""
        gpu = game.device.index if game.device.type == "cuda" else None
        self.outlets, self.seeds = [Outlet(game, gpu) for _ in range(game.places)], count(seed)
        self.beside_steps = Worker("chores", gpu)  # one at a time, which bounds their memory
        for players in range(1, game.places + 1):
            self.between_steps.submit(game.rehearse, players).result()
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

    def join(self, key: str, hang_up: Callable[[str], None]) -> Player:
        """The player who has this key, or a new one."""
        if self.failure:
            raise ConnectionRefusedError(FAILED)
        if (player := self._players.get(key)) is None:
            if len(self.line) >= MAX_WAITING:
                raise ConnectionRefusedError(f"{MAX_WAITING} players are waiting already. Try again later.")
            player = Player()
            self._players[player.key] = player
        elif player.hang_up is not None:
            player.hang_up("This game has moved to another tab.")
        player.hang_up, player.controller = hang_up, Controller()
        self._seat()
        self.wake.set()
        # They end with the last player, since a mounted app is told of no start-up and no shutdown.
        for loop in (self._keep_stepping, self._keep_sweeping):
            if loop not in self._loops or self._loops[loop].done():
                self._loops[loop] = asyncio.create_task(loop())
        return player

    async def _keep_stepping(self) -> None:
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
                self.wake.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.wake.wait(), due - now if playing else _SWEEP)

    async def _step(self, game: Game, playing: list[Player]) -> None:
        serials = [player.controller.serial for player in playing]
        places, controls = [player.place for player in playing], [player.controller.take() for player in playing]
        try:
            frames = await self.between_steps.run(game.step, places, controls)
        except Exception as error:  # all input was checked before, so it is the device or we that failed
            LOG.error("The model has failed: %s", error)
            self.failure = error
            for player in list(self._players.values()):
                self._dismiss(player, FAILED)
            return
        for player, serial, clip in zip(playing, serials, frames, strict=True):
            player.latest = serial, clip
            player.has_frames.set()

    async def _keep_sweeping(self) -> None:
        while self._players:
            now = time.monotonic()
            for player in list(self._players.values()):
                grace = GRACE if player.has_started or player.place is None else _RELOAD
                has_vanished = player.hang_up is None and now - player.dropped_at > grace
                if has_vanished or (player.place is not None and now - player.last_input > self.idle):
                    self._dismiss(player, f"Your place was freed after {self.idle:g} s without input.")
            self._seat()
            await asyncio.sleep(_SWEEP)

    def _seat(self) -> None:
        taken = {player.place for player in self._players.values()}
        for player, place in zip(self.line, (each for each in range(self.places) if each not in taken), strict=False):
            player.place, player.last_input = place, time.monotonic()

    def _dismiss(self, player: Player, reason: str) -> None:
        del self._players[player.key]
        if player.hang_up is not None:
            player.hang_up(reason)
