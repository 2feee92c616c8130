"""Controls files: a JSON object a line, such as `{"button": ["W", "shift"], "mouse": [0.2, 0], "steps": 15}`."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from kinetrope.pipelines.waypoint.inputs import CtrlInput, key_code

MAX_CHARACTERS = 16_000_000
MAX_MOUSE = 10_000  # more than a screen in pixels, and well inside float16
MAX_STEPS = 1_000_000_000

_FIELDS = ("button", "mouse", "scroll_wheel", "steps")
_ALIASES = {"buttons": "button", "key": "button", "keys": "button", "scroll": "scroll_wheel", "repeat": "steps"}
_TRAILING_COMMA = re.compile(r",(?=\s*(?:[]}]|$))")
_EXAMPLE = '{"button": ["W"], "mouse": [0.2, 0]}'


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
    control = CtrlInput(
        button={_button(button) for button in (buttons if isinstance(buttons, list) else [buttons])},
        mouse=(float(mouse[0]), float(mouse[1])),
        scroll_wheel=_whole("scroll_wheel", fields.get("scroll_wheel", 0), -1, 1),
    )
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


def _button(button: Any) -> int:
    return key_code(button) if isinstance(button, str) else _whole("a button's number", button, 0, 65535)


def _whole(name: str, value: Any, least: int, most: int) -> int:
    if not _within(value, least, most) or value % 1:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, got {_quote(value)}")
    return int(value)


def _within(value: Any, least: int, most: int) -> bool:
    return type(value) in (int, float) and least <= value <= most


def _quote(value: Any) -> str:
    return f"{json.dumps(value, ensure_ascii=False):.40}"
