"""One player: what outlasts a connection, and the controller that gathers input between two steps."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kinetrope.pipelines import CtrlInput
from kinetrope.server.messages import MAX_MOUSE, Allowance, Control


class Controller:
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
