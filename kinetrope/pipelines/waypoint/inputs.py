"""The controller's state, which drives a world."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

_FARTHEST = 2**15  # what a mouse can report, and within float16's range


@dataclass
class CtrlInput:
    """A controller's state during one step. The default is idle.

    Attributes:
        button: the Windows virtual-key codes that are held: 1, 2 and 4 are the mouse buttons, 16 is Shift,
            32 Space, 37 to 40 the arrows, and a letter is its capital's ASCII code, such as `ord("W")`.
        mouse: the movement `(dx, dy)` since the last step.
        scroll_wheel: −1 (down), 0 or 1.
    """

    button: Collection[int] = field(default_factory=set)
    mouse: Sequence[float] = (0.0, 0.0)
    scroll_wheel: int = 0

    def vector(self, n_buttons: int) -> Tensor:
        """float32 `[n_buttons + 3]` on the CPU, as the model takes it: the mouse, a flag for each button, scroll."""
        flags = [0.0] * n_buttons
        for button in _items("button", self.button, "a set of key codes"):
            if isinstance(button, bool) or not isinstance(button, Integral):
                raise TypeError(f"button must hold key codes, such as ord('W'), got {button!r}")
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


def _plain(value: Any) -> Any:
    """Tensors and arrays as Python's numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _items(name: str, values: Any, expected: str) -> list[Any]:
    values = _plain(values)
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be {expected}, got {values!r}")
    return [_plain(value) for value in values]
