"""What crosses a WebSocket, and how much of it may.

A page sends these messages as JSON, and a file's parts as they are. The server sends JSON too, and two kinds of binary
message: a frame behind `FRAME`, and a file's part behind `PART`.
"""

import struct
import time
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

MAX_TEXT = 16_000  # characters of one message
CHUNK = 2**18  # a file crosses in parts of this many bytes, so that none holds up the others' frames
MAX_MOUSE = 100.0  # in one step

FRAME = struct.Struct("<xBII")  # its place in its step, the step, and the serial of the input that it answers
PART = b"\x01"
FAREWELL = 4000  # the closing code after which a page does not come back by itself

Serial = Annotated[int, Meta(ge=0, lt=2**32)]
Movement = Annotated[float, Meta(ge=-MAX_MOUSE, le=MAX_MOUSE)]


class Message(msgspec.Struct, tag=str.lower, forbid_unknown_fields=True):
    pass


class Control(Message):
    """The keys now held, and the movement since the last such message. Frames come back with the latest `serial`."""

    serial: Serial = 0
    button: Annotated[frozenset[str], Meta(max_length=64)] = frozenset()
    mouse: tuple[Movement, Movement] = (0.0, 0.0)
    scroll_wheel: Literal[-1, 0, 1] = 0


class Seen(Message):
    """The page has decoded a frame of this step."""

    step: Serial


class Pause(Message):
    paused: bool


class Hide(Message):
    """Nobody can see the page, so its game waits."""

    hidden: bool


class Start(Message):
    """Begin from the player's last picture or prompt. Without one, from the server's picture or from noise."""


class Prompt(Message):
    text: Annotated[str, Meta(max_length=2_000)]  # the page has the same limit
    serial: Serial = 0


class Upload(Message):
    """Begin a world from a file, whose parts follow once the server has asked for them."""

    kind: Literal["picture", "world"]
    size: Annotated[int, Meta(ge=0)]


class Save(Message):
    pass


_DECODER = msgspec.json.Decoder(Control | Seen | Pause | Hide | Start | Prompt | Upload | Save)


def read_message(text: str) -> Message:
    if len(text) > MAX_TEXT:
        raise ValueError(f"a message may have {MAX_TEXT:,} characters, got {len(text):,}")
    try:
        return _DECODER.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"bad message: {error!s:.200}") from None


class Allowance:
    """A token bucket: `burst` at once, and `rate` a second in the long run."""

    def __init__(self, rate: float, burst: int) -> None:
        self.rate, self._burst, self._left, self._when = rate, burst, float(burst), time.monotonic()

    def take(self) -> bool:
        before, self._when = self._when, time.monotonic()
        self._left = min(self._left + (self._when - before) * self.rate, self._burst)
        allowed = self._left >= 1
        self._left -= allowed
        return allowed
