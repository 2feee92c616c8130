"""The controller's state, which drives a world, and files of it.

A file has a JSON object a line, such as `{"button": ["W", "shift"], "mouse": [0.2, 0], "steps": 15}`.
"""

import json
import os
import re
import string
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import repeat
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

MAX_CHARACTERS = 16_000_000
MAX_MOUSE = 10_000  # more than a screen in pixels, and well inside float16
MAX_STEPS = 1_000_000_000
_FARTHEST = 2**15  # what a mouse can report, and within float16's range

_FIELDS = ("button", "mouse", "scroll_wheel", "steps")
_ALIASES = {"buttons": "button", "key": "button", "keys": "button", "scroll": "scroll_wheel", "repeat": "steps"}
_TRAILING_COMMA = re.compile(r",(?=\s*(?:[]}]|$))")
_EXAMPLE = '{"button": ["W"], "mouse": [0.2, 0]}'

# Windows virtual-key codes.
_ARROWS = {"left": 37, "up": 38, "right": 39, "down": 40}
_KEYS = {
    **dict.fromkeys(("mouseleft", "leftmouse", "leftclick", "lmb"), 1),
    **dict.fromkeys(("mouseright", "rightmouse", "rightclick", "rmb"), 2),
    **dict.fromkeys(("mousemiddle", "middlemouse", "middleclick", "mmb"), 4),
    "backspace": 8,
    "tab": 9,
    **dict.fromkeys(("enter", "return"), 13),
    "shift": 16,
    **dict.fromkeys(("ctrl", "control"), 17),
    "alt": 18,
    "capslock": 20,
    **dict.fromkeys(("esc", "escape"), 27),
    **dict.fromkeys(("space", "spacebar"), 32),
    **{name: code for arrow, code in _ARROWS.items() for name in (arrow, f"arrow{arrow}", f"{arrow}arrow")},
    **{character.lower(): ord(character) for character in string.digits + string.ascii_uppercase},
    **{f"f{number}": 111 + number for number in range(1, 13)},
}


@dataclass
class CtrlInput:
    """A controller's state during one step. The default is idle.

    Attributes:
        button: the keys that are held, by name, such as "W", "space" or "mouse_left", or by Windows virtual-key code.
        mouse: the movement `(dx, dy)` since the last step.
        scroll_wheel: −1 (down), 0 or 1.
    """

    button: Collection[int | str] = field(default_factory=set)
    mouse: Sequence[float] = (0.0, 0.0)
    scroll_wheel: int = 0

    def vector(self, n_buttons: int) -> Tensor:
        """float32 `[n_buttons + 3]` on the CPU, as the model takes it: the mouse, a flag for each button, scroll."""
        flags = [0.0] * n_buttons
        for button in _items("button", self.button, "a set of keys"):
            button = key_code(button) if isinstance(button, str) else button
            if isinstance(button, bool) or not isinstance(button, Integral):
                raise TypeError(f"button must hold key names or codes, such as 'W' or 87, got {button!r}")
            if not 0 <= int(button) < n_buttons:
                raise ValueError(f"unknown button {button}: this model has buttons 0 to {n_buttons - 1}")
            flags[int(button)] = 1.0
        mouse = _items("mouse", self.mouse, "two numbers")
        if len(mouse) != 2 or not all(isinstance(move, Real) and abs(float(move)) <= _FARTHEST for move in mouse):
            raise ValueError(f"mouse must be two numbers from {-_FARTHEST} to {_FARTHEST}, got {self.mouse!r}")
        scroll = _plain(self.scroll_wheel)
        if scroll not in (-1, 0, 1):
            raise ValueError(f"scroll_wheel must be -1, 0 or 1, got {self.scroll_wheel!r}")
        return torch.tensor([*map(float, mouse), *flags, scroll], dtype=torch.float32, device="cpu")


def key_code(key: str) -> int:
    """The code of the key with this name, in any case and with any spaces, dashes or underscores."""
    name = "".join(key.lower().replace("_", " ").replace("-", " ").split())
    if name not in _KEYS:
        guess = "".join(f' Did you mean "{guess}"?' for guess in get_close_matches(name[:40], _KEYS, n=1, cutoff=0.7))
        raise ValueError(
            f"unknown key {_quote(key)}.{guess} "
            'List keys one by one, by name or by their number without quotes, as ["W", "space", 16]'
        )
    return _KEYS[name]


def _plain(value: Any) -> Any:
    """Tensors and arrays as Python's numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _items(name: str, values: Any, expected: str) -> list[Any]:
    values = _plain(values)
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be {expected}, got {values!r}")
    return [_plain(value) for value in values]


@dataclass(frozen=True)
class Move:
    line: int
    control: CtrlInput
    steps: int


@dataclass(frozen=True)
class ControlsFile:
    """What a controls file says. Iterating gives one control a step, and idle ones for ever after."""

    source: str = ""
    moves: tuple[Move, ...] = ()

    @property
    def steps(self) -> int:
        return sum(move.steps for move in self.moves)

    def __iter__(self) -> Iterator[CtrlInput]:
        for move in self.moves:
            yield from repeat(move.control, move.steps)
        yield from repeat(CtrlInput())

    def check_buttons(self, n_buttons: int) -> None:
        for move in self.moves:
            if (button := max(map(int, move.control.button), default=0)) >= n_buttons:
                raise ValueError(
                    f"{self.source}, line {move.line}: this model has buttons 0 to {n_buttons - 1}, but not {button}"
                )


def read_controls(path: str | os.PathLike[str]) -> ControlsFile:
    """Blank lines and lines that start with `#` or `//` are skipped. A bad line is reported with its number."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{path} is longer than the limit of {MAX_CHARACTERS:,} characters")
    moves = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip() and not line.lstrip().startswith(("#", "//")):
            try:
                moves.append(_move(number, line))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
    if not moves:
        raise ValueError(f"{path} holds no controls: write one object a line, such as {_EXAMPLE}")
    return ControlsFile(os.fspath(path), tuple(moves))


def _move(number: int, line: str) -> Move:
    try:
        fields = json.loads(_TRAILING_COMMA.sub(" ", line), object_pairs_hook=_by_field)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not JSON at column {error.colno}: write each object on one line, in straight double quotes, as {_EXAMPLE}"
        ) from None
    except RecursionError:
        fields = None
    if not isinstance(fields, dict):
        raise ValueError(f"expected one object, such as {_EXAMPLE}, got {line.strip():.40}")
    buttons, mouse = fields.get("button", []), fields.get("mouse", [0, 0])
    if not (isinstance(mouse, list) and len(mouse) == 2 and all(_within(x, -MAX_MOUSE, MAX_MOUSE) for x in mouse)):
        raise ValueError(f"mouse must be [dx, dy], two numbers within ±{MAX_MOUSE}, got {_quote(mouse)}")
    keys = buttons if isinstance(buttons, list) else [buttons]
    codes = {key_code(key) if isinstance(key, str) else _whole("a button's number", key, 0, 65535) for key in keys}
    scroll = _whole("scroll_wheel", fields.get("scroll_wheel", 0), -1, 1)
    control = CtrlInput(codes, (float(mouse[0]), float(mouse[1])), scroll)
    return Move(number, control, _whole("steps", fields.get("steps", 1), 1, MAX_STEPS))


def _by_field(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for written, value in pairs:
        name = written.strip().lower()
        name = _ALIASES.get(name, name)
        if name not in _FIELDS:
            raise ValueError(f"unknown field {_quote(written)}. The fields are {', '.join(_FIELDS)}")
        if name in fields:
            raise ValueError(f"{name} is given twice")
        fields[name] = value
    return {name: value for name, value in fields.items() if value is not None}


def _whole(name: str, value: Any, least: int, most: int) -> int:
    if not _within(value, least, most) or value % 1:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, got {_quote(value)}")
    return int(value)


def _within(value: Any, least: int, most: int) -> bool:
    return type(value) in (int, float) and least <= value <= most


def _quote(value: Any) -> str:
    return f"{json.dumps(value, ensure_ascii=False):.40}"
