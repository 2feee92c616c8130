"""The controller's state, which drives a world."""

import json
import string
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

_FARTHEST = 2**15  # what a mouse can report, and within float16's range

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
            f"unknown key {json.dumps(key, ensure_ascii=False):.40}.{guess} "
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
