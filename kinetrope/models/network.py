"""The base of every network: where its weights are, its config, and how it begins to load."""

from collections.abc import Callable
from typing import Self

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from kinetrope._checks import check_type
from kinetrope.models.building import Device
from kinetrope.models.checkpoint import Checkpoint, Source
from kinetrope.models.configs import Config
from kinetrope.models.parallel import rank_placement


class Network(nn.Module):
    """Its device and dtype are those of its first parameter."""

    @property
    def device(self) -> torch.device:
        return self._first_weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self._first_weight.dtype

    @property
    def _first_weight(self) -> torch.Tensor:
        return next(self.parameters())

    @staticmethod
    def _config_or_default(config: Config | None, kind: type[Config]) -> Config:
        config = kind() if config is None else config
        check_type("config", config, kind, f"be a {kind.__name__} (see its from_dict)")
        return config

    @classmethod
    def _lay_out(
        cls,
        read: Callable[[Checkpoint], object],
        source: Source,
        revision: str | None,
        device: Device,
        dtype: torch.dtype | None,
        mesh: DeviceMesh | None = None,
    ) -> tuple[Self, Checkpoint, torch.device]:
        """For `from_pretrained`: a model of the config that `read` finds, on the meta device; its files; its device."""
        device, dtype = rank_placement(device, dtype, mesh)
        checkpoint = Checkpoint(source, revision)
        return cls(read(checkpoint), device="meta", dtype=dtype), checkpoint, device
