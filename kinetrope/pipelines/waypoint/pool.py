"""Many worlds on one model: opening, priming, stepping, saving and closing them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kinetrope._checks import FLOATS, check_int, check_seed, check_tensor, check_type
from kinetrope.models.waypoint.taehv import TAEHV, TIME
from kinetrope.models.waypoint.transformer import Waypoint
from kinetrope.pipelines.graphs import Capturable, Graphs, outside_callers_modes
from kinetrope.pipelines.noise import draw_noise
from kinetrope.pipelines.waypoint.controls import CtrlInput
from kinetrope.pipelines.waypoint.pipeline import Pipeline
from kinetrope.pipelines.waypoint.snapshot import Snapshot, check_belongs, take_snapshot

Controls = Sequence[CtrlInput | None] | None
OnFrames = Callable[[Tensor], object] | None


@dataclass(eq=False, repr=False)
class World:
    """A handle from `WorldPool.open`. The host keeps its own count of frames, so that it never asks the device."""

    _slot: int
    seed: int
    clock: int = 0  # the latent frames so far, primed and generated
    closed: bool = False
    _decoded: bool = False
    _torn: bool = False  # while its tensors are being changed, and after that if the change was cut short

    def __repr__(self) -> str:
        return f"World(seed={self.seed}, clock={self.clock}{', closed' if self.closed else ''})"


class WorldPool:
    """Memory for `capacity` worlds, allocated once. Any of them, whatever their clocks, run as one batch.

    A call that is refused changes no world. Use a pool from one thread at a time, and leave its models where they are.

    Args:
        frame_size: the `(height, width)` of the frames made. By default 720p or 360p for the published models,
            and otherwise 16 times the latent's.
        cuda_graphs: on a GPU, capture each kind of call at each batch size on first use, and replay it after that.
        storage: `torch.int8` or `torch.float8_e4m3fn` holds the worlds' keys and values in 8 bits.
    """

    @outside_callers_modes()
    def __init__(
        self,
        model: Waypoint,
        taehv: TAEHV,
        capacity: int = 1,
        *,
        frame_size: Sequence[int] | None = None,
        cuda_graphs: bool = True,
        storage: torch.dtype | None = None,
    ) -> None:
        check_type("model", model, Waypoint)
        check_type("taehv", taehv, TAEHV)
        channels = model.config.channels
        if taehv.latent_channels != channels:
            raise ValueError(f"taehv must have the model's {channels} latent channels, got {taehv.latent_channels}")
        if taehv.patch_size != 2:
            raise ValueError("taehv must be taehv1_5, which is 16× in space, got one that is 8×, such as taew2_1")
        if taehv.device != model.device:
            raise ValueError(f"taehv must be on {model.device}, as the model is, got {taehv.device}")
        check_int("capacity", capacity, least=1)
        self.model, self.taehv, self.capacity = model, taehv, capacity
        self.pipeline = Pipeline(model, taehv, capacity, frame_size, storage)
        self._worlds: dict[int, World] = {}  # by slot
        self._is_showing = False
        self._graphs = Graphs(model.device, cuda_graphs and model.device.type == "cuda")

    @property
    def frame_size(self) -> tuple[int, int]:
        return self.pipeline.frame_size

    @property
    def free(self) -> int:
        """How many more worlds can be opened."""
        return self.capacity - len(self._worlds)

    @outside_callers_modes()
    def open(self, seed: int = 0) -> World:
        """A new world with no past, whose noise depends on `seed` and its own clock alone."""
        seed = int(seed) if isinstance(seed, np.integer) else seed
        check_seed(seed)
        slot = self._free_slot()
        self.pipeline.state.reset([slot])
        self.pipeline.histories.reset(slot)
        self._worlds[slot] = World(slot, seed)
        return self._worlds[slot]

    def close(self, world: World) -> None:
        """Give a world's memory back to the pool."""
        self._check_open(world)
        del self._worlds[world._slot]
        world.closed = True

    @outside_callers_modes()
    def prime(self, worlds: Sequence[World], images: Sequence[Any], controls: Controls = None) -> Tensor:
        """Give each world its next frame, at any time, from a uint8 image `[h,w,3]` or 4 frames `[4,h,w,3]`.

        They are tensors or arrays, of any size that is 16:9 or has `frame_size`'s shape. Returns them as the
        autoencoder reproduces them, like `step`.
        """
        vectors = self._control_vectors(controls, worlds)
        _check_one_each("images", images, worlds)
        clips = torch.stack([self.pipeline.shrink(self._read_image(image)) for image in images])
        return self._advance(self.pipeline.prime, worlds, vectors, clips)

    @outside_callers_modes()
    def step(
        self,
        worlds: Sequence[World],
        controls: Controls = None,
        *,
        noise: Tensor | None = None,
        on_frames: OnFrames = None,
    ) -> Tensor:
        """Advance each world by one latent frame. Returns uint8 `[B, 4, *frame_size, 3]` on the model's device.

        Args:
            controls: one for each world. None is idle.
            noise: `[B, *config.latent_shape]`, in place of what the worlds' seeds give.
            on_frames: is given the frames one pass sooner, before they are committed to the worlds' past. It may not
                use the pool. If it raises, the step is still completed.
        """
        vectors = self._control_vectors(controls, worlds)
        if on_frames is None:
            return self._advance(self.pipeline.step, worlds, vectors, self._noise(noise, worlds))
        check_type("on_frames", on_frames, Callable, "be a function")
        return self._advance(self.pipeline.show, worlds, vectors, self._noise(noise, worlds), on_frames=on_frames)

    @outside_callers_modes()
    def step_latents(
        self, worlds: Sequence[World], controls: Controls = None, *, noise: Tensor | None = None
    ) -> Tensor:
        """`step` without the decoder, which never sees these frames. Returns `[B, *config.latent_shape]`."""
        vectors = self._control_vectors(controls, worlds)
        return self._advance(self.pipeline.generate, worlds, vectors, self._noise(noise, worlds))

    @outside_callers_modes()
    def snapshot(self, world: World) -> Snapshot:
        """A copy of a world, on the model's device. Its `save` writes a file."""
        self._check_batch([world])
        return take_snapshot(self.pipeline, world._slot, world.seed, world.clock, world._decoded)

    @outside_callers_modes()
    def restore(self, snapshot: Snapshot | str | os.PathLike[str], *, into: World | None = None) -> World:
        """Open a world that continues from a snapshot or its file; or turn the open world `into` into it."""
        if into is not None:
            self._check_open(into)
        world = World(self._free_slot(), 0) if into is None else into
        if isinstance(snapshot, (str, os.PathLike)):
            snapshot = Snapshot.load(snapshot)
        check_type("snapshot", snapshot, Snapshot, "be a Snapshot or a path")
        check_belongs(snapshot, self.pipeline)
        world._torn = True
        self.pipeline.state.write(world._slot, snapshot.tensors, snapshot.clock)
        self.pipeline.histories.write(world._slot, snapshot.tensors)
        world.seed, world.clock, world._decoded, world._torn = snapshot.seed, snapshot.clock, snapshot.decoded, False
        self._worlds[world._slot] = world
        return world

    def _advance(
        self, function: Capturable, worlds: Sequence[World], *inputs: Tensor, on_frames: OnFrames = None
    ) -> Tensor:
        """Run one of the pipeline's functions. Returns its frames, or its latents if it makes none."""
        slots = torch.tensor([world._slot for world in worlds], device="cpu").to(self.model.device, non_blocking=True)
        run = self._graphs.get(function, slots, *inputs)
        decodes = function != self.pipeline.generate
        starting = [row for row, world in enumerate(worlds) if decodes and not world._decoded]
        # Captured before any world changes, since a capture can run out of memory.
        if starting:
            decode = self._graphs.get(self.pipeline.decode, slots[:1], self._blank_latents(1))
        if on_frames is not None:
            commit = self._graphs.get(self.pipeline.commit, slots, inputs[0], self._blank_latents(len(worlds)))
        for world in worlds:
            world._torn = True
        latents, *decoded = run(slots, *inputs)
        # A world's first latent is decoded four times, to fill the histories. It is decoded alone, so that its bits
        # do not depend on how many others start with it.
        for row in starting:
            for _ in range(TIME - 1):
                decoded[0][row] = decode(slots[row, None], latents[row, None])[0][0]
            worlds[row]._decoded = True
        for world in worlds:
            world.clock, world._torn = world.clock + 1, on_frames is not None
        if on_frames is not None:
            try:
                self._is_showing = True
                on_frames(decoded[0])
            finally:
                self._is_showing = False
                commit(slots, inputs[0], latents)
                for world in worlds:
                    world._torn = False
        return decoded[0] if decoded else latents

    def _blank_latents(self, batch: int) -> Tensor:
        return torch.zeros(batch, *self.model.config.latent_shape, dtype=self.model.dtype, device=self.model.device)

    def _control_vectors(self, controls: Controls, worlds: Sequence[World]) -> Tensor:
        """Checks the worlds too, so it comes first in each call that advances them."""
        self._check_batch(worlds)
        controls = [None] * len(worlds) if controls is None else controls
        _check_one_each("controls", controls, worlds)
        for control in controls:
            check_type("controls", control, CtrlInput | None, "be CtrlInput or None")
        vectors = [(control or CtrlInput()).vector(self.model.config.n_buttons) for control in controls]
        return torch.stack(vectors).to(self.model.device, non_blocking=True)

    def _noise(self, noise: Tensor | None, worlds: Sequence[World]) -> Tensor:
        shape, device = self.model.config.latent_shape, self.model.device
        if noise is None:
            return torch.stack([draw_noise(world.seed, world.clock, shape, device) for world in worlds])
        check_tensor("noise", noise, FLOATS, (len(worlds), *shape), why="a latent for each world")
        return noise.to(device, torch.float32).contiguous()

    def _read_image(self, image: Any) -> Tensor:
        if isinstance(image, np.ndarray):
            image = torch.from_numpy(image.copy())  # torch takes neither read-only nor flipped arrays
        check_tensor("an image", image, [torch.uint8], "h,w,3", "4,h,w,3")
        if image.shape[-1] != 3 or image.shape[:-3] not in ((), (TIME,)) or image.numel() == 0:
            raise ValueError(f"an image must have shape [h,w,3] or [4,h,w,3], got {list(image.shape)}")
        height, width = image.shape[-3:-1]
        if not self.model.config.auto_aspect_ratio:
            if (height, width) not in (self.pipeline.inner_size, self.frame_size):
                raise ValueError(
                    f"without auto_aspect_ratio an image's height and width must be {self.pipeline.inner_size}, "
                    f"got {(height, width)}"
                )
        elif all(height * across != width * down for down, across in ((9, 16), self.frame_size)):
            raise ValueError(
                f"an image must be exactly 16:9, or shaped like the frames, whose height and width are "
                f"{self.frame_size}, got {(height, width)}: crop it first"
            )
        return image if image.dim() == 4 else image[None]

    def _free_slot(self) -> int:
        if not self.free:
            raise ValueError(f"the pool is full, with its capacity of {self.capacity}: close a world first")
        return next(slot for slot in range(self.capacity) if slot not in self._worlds)

    def _check_open(self, world: World) -> None:
        check_type("a world", world, World, "come from WorldPool.open")
        if self._is_showing:
            raise RuntimeError("on_frames may not use the pool, which is half-way through a step")
        if world.closed:
            raise ValueError(f"{world} is closed")
        if self._worlds.get(world._slot) is not world:
            raise ValueError(f"{world} belongs to another pool")

    def _check_batch(self, worlds: Sequence[World]) -> None:
        check_type("worlds", worlds, Sequence, "be a list of worlds")
        if not worlds:
            raise ValueError("worlds must hold at least one world, got none")
        for row, world in enumerate(worlds):
            self._check_open(world)
            if world._torn:
                raise ValueError(
                    f"{world} was interrupted half-way through a change: close it, or restore into it "
                    "(in a WorldEngine, reset or load_state)"
                )
            if world in worlds[:row]:
                raise ValueError(f"{world} is named twice in one batch")


def _check_one_each(name: str, values: Any, worlds: Sequence[World]) -> None:
    check_type(name, values, Sequence, "be a list with one entry for each world")
    if len(values) != len(worlds):
        raise ValueError(f"{name} must have one entry for each of the {len(worlds)} worlds, got {len(values)}")
