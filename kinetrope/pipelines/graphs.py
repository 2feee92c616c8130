"""Running functions of tensors as CUDA graphs, each captured the first time that it meets a shape."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from kinetrope.pipelines.capture import Capturer
from kinetrope.runtime.context import context

# Takes stream ids and then other tensors. It must change no stream when all the ids are −1.
Capturable = Callable[..., tuple[Tensor, ...]]


@contextmanager
def outside_callers_modes() -> Iterator[None]:
    """No gradients, autocast or inference mode. A pipeline's tensors and graphs outlive any mode."""
    with torch.inference_mode(False), torch.no_grad():
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield


class Graphs:
    """The graphs of one pool of worlds, or of one generation. Unless `enabled`, functions run as they are."""

    def __init__(self, device: torch.device, enabled: bool = True) -> None:
        self._device, self._enabled = device, enabled
        self._replays: dict[Hashable, Capturable] = {}
        # The graphs can share their working memory, since each one's outputs are copied before another runs.
        self._capturer: Capturer | None = None

    def get(self, function: Capturable, *inputs: Tensor) -> Capturable:
        """A stand-in for `function` on inputs like these. Getting it changes no stream."""
        if not self._enabled:
            return function
        key = (function.__name__, context.backend, *((x.shape, x.dtype) for x in inputs))
        if key not in self._replays:
            with torch.cuda.device(self._device):
                self._replays[key] = self._capture(function, [x.clone() for x in inputs])
        return self._replays[key]

    def _capture(self, function: Capturable, fixed: list[Tensor]) -> Capturable:
        # Kernels compile and libraries choose algorithms on a first run, which cannot be captured. It runs on padding.
        fixed[0].fill_(-1)
        function(*fixed)
        capturer = self._capturer or Capturer()
        replay_graph, outputs = capturer.capture(lambda: function(*fixed))
        self._capturer = capturer  # only now, so that a first capture that fails gives its memory back

        def replay(*inputs: Tensor) -> tuple[Tensor, ...]:
            for place, x in zip(fixed, inputs, strict=True):
                place.copy_(x)
            replay_graph()
            return tuple(output.clone() for output in outputs)

        return replay
