"""The base of every network: where its weights are, its config, and its 8-bit layers."""

import torch
from torch import nn

from kinetrope._checks import check_type
from kinetrope.models.building import Device, placement
from kinetrope.models.configs import Config
from kinetrope.models.quantized import eight_bits_of, quantize_layers


class Network(nn.Module):
    """Its device and dtype are those of its first parameter."""

    quant: str | None = None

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

    def _quantize(self, blocks: nn.Module, quant: str | None, device: Device, dtype: torch.dtype | None) -> None:
        """While the model is on the meta device. The layers around the blocks stay as they are."""
        quantize_layers(blocks, eight_bits_of(quant, *placement(device, dtype)))
        self.quant = quant
