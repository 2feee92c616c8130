"""What `patch` reports."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from kinetrope.integrations.patching._step import PatchedMethod


class Fallback(NamedTuple):
    step: str
    reason: str


class PatchSummary:
    """What was replaced in a model, and a running count of the calls that went back to the original code.

    Attributes:
        model: the name of the model's class.
        replaced: the step that each module now runs, by the module's path.
        skipped: the paths of modules left alone, because something else had already taken over their method.
        stock: the models, and parts with attention, in which nothing was replaced: by path, their class and any reason.
    """

    model: str
    replaced: dict[str, str]
    skipped: tuple[str, ...]
    stock: dict[str, str]

    def __init__(self, model: str, methods: Mapping[str, PatchedMethod | None], stock: dict[str, str]) -> None:
        self._methods = {path: method for path, method in methods.items() if method is not None}
        self.model, self.stock = model, stock
        self.replaced = {path: method.name for path, method in self._methods.items()}
        self.skipped = tuple(path for path, method in methods.items() if method is None)

    @property
    def fallbacks(self) -> Counter[Fallback]:
        """Calls so far, one for each module that made them. Calls inside `torch.compile` are not counted."""
        total: Counter[Fallback] = Counter()
        for method in self._methods.values():
            for reason, count in method.fallbacks.items():
                total[Fallback(method.name, reason)] += count
        return total

    def __repr__(self) -> str:
        lines = [f"Replaced in {self.model}:"]
        lines += [f"{count:>7}  {step}" for step, count in Counter(self.replaced.values()).items()]
        if self.skipped:
            lines += ["Left alone, as something else has replaced their method:"]
            lines += [f"{'':>7}  {path or self.model}" for path in self.skipped]
        if self.stock:
            lines += ["Left stock:", *(f"{'':>7}  {path}: {what}" for path, what in self.stock.items())]
        fallbacks = self.fallbacks.most_common()
        lines += ["Calls sent to the original code:" + ("" if fallbacks else " none")]
        lines += [f"{calls:>7}  {step}: {reason}" for (step, reason), calls in fallbacks]
        return "\n".join(lines)
