"""One world behind the calls of Overworld's `world_engine`, so that its scripts run after changing their import."""

import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NoReturn

import torch
from torch import Tensor

from kinetrope._checks import check_choice, check_seed, check_type
from kinetrope.models import TAEHV, Waypoint, WaypointConfig
from kinetrope.models.building import Device
from kinetrope.models.checkpoint import Checkpoint
from kinetrope.models.waypoint.config import config_of
from kinetrope.pipelines.waypoint.controls import CtrlInput
from kinetrope.pipelines.waypoint.pool import WorldPool
from kinetrope.pipelines.waypoint.snapshot import Snapshot

_OUR_QUANTS = {None: None, "intw8a8": "int8", "fp8w8a8": "fp8"}
QUANTS = list(_OUR_QUANTS)  # the values that `quant` may take


class WorldEngine:
    """A Waypoint model, its autoencoder and one world. Scripts for `world_engine` run after changing their import.

    Args:
        model_uri: a hub name, or a folder with `config.yaml` and `model.safetensors`.
        quant: "intw8a8" or "fp8w8a8" for products in INT8 or FP8.
        model_config_overrides: merged over the config. Its `ae_uri` says where the autoencoder is.
        device: by default a GPU if there is one.
        load_weights: if false, the transformer's weights are random.
        seed: by default noise comes from torch's global generator, as upstream. With a seed it depends on that and
            the clock alone, so that `load_state` repeats a rollout.
        storage: `torch.int8` or `torch.float8_e4m3fn` holds the world's keys and values in 8 bits.
    """

    model: Waypoint
    model_cfg: WaypointConfig
    vae: TAEHV
    device: torch.device
    dtype: torch.dtype
    frm_shape: tuple[int, ...]

    def __init__(
        self,
        model_uri: str | os.PathLike[str],
        quant: str | None = None,
        model_config_overrides: Mapping[str, Any] | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.bfloat16,
        load_weights: bool = True,
        *,
        seed: int | None = None,
        storage: torch.dtype | None = None,
    ) -> None:
        if quant == "nvfp4":
            raise ValueError("quant='nvfp4' is not supported, since Kinetrope has no 4-bit kernels: use 'fp8w8a8'")
        check_choice("quant", quant, QUANTS)
        quant = _OUR_QUANTS[quant]
        overrides = {} if model_config_overrides is None else model_config_overrides
        check_type("model_config_overrides", overrides, Mapping, "be a dict")
        if seed is not None:
            check_seed(seed)
        if device is None and torch.cuda.is_available():
            device = "cuda"
        self.model_cfg = config_of(Checkpoint(model_uri), **overrides)
        self.vae = TAEHV.from_pretrained(self.model_cfg.ae_uri, device=device, dtype=dtype)
        if load_weights:
            self.model = Waypoint.from_pretrained(model_uri, device=device, dtype=dtype, quant=quant, **overrides)
        else:
            self.model = Waypoint(self.model_cfg, device=device, dtype=dtype, quant=quant)
        self.device, self.dtype = self.model.device, self.model.dtype
        self.frm_shape = (1, 1, *self.model_cfg.latent_shape)
        self._seed = seed
        self._pool = WorldPool(self.model, self.vae, storage=storage)
        self._world = self._pool.open(seed or 0)

    def gen_frame(self, ctrl: CtrlInput | None = None, return_img: bool = True) -> Tensor:
        """The next 4 frames, uint8 `[4,H,W,3]`; or their latent `[1,C,h,w]`, which the decoder then never sees."""
        self._pool._control_vectors([ctrl], [self._world])  # so that a refused call draws no noise
        noise = None if self._seed is not None else torch.randn(self.frm_shape, device=self.device, dtype=self.dtype)[0]
        if return_img:
            return self._pool.step([self._world], [ctrl], noise=noise)[0]
        return self._pool.step_latents([self._world], [ctrl], noise=noise)

    def append_frame(self, img: Tensor, ctrl: CtrlInput | None = None) -> Tensor:
        """Continue from 16:9 uint8 frames `[4,h,w,3]` or one image `[h,w,3]`. Returns them decoded."""
        return self._pool.prime([self._world], [img], [ctrl])[0]

    def reset(self) -> None:
        self._pool.close(self._world)
        self._world = self._pool.open(self._seed or 0)

    def get_state(self) -> dict[str, Any]:
        """A copy of the world, the autoencoder's histories included, that `torch.save` can write."""
        return dict(vars(self._pool.snapshot(self._world)))

    def load_state(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or set(state) != {field.name for field in fields(Snapshot)}:
            raise ValueError("state must come from the get_state of Kinetrope's WorldEngine")
        self._pool.restore(Snapshot(**state), into=self._world)

    def set_prompt(self, prompt: str) -> NoReturn:
        raise RuntimeError("Waypoint-1.5 has no text input, so it takes no prompt: start from an image instead")
