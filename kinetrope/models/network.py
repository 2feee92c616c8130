"""The base of every network: where its weights are, its config, and its 8-bit layers."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from kinetrope._checks import check_type
from kinetrope.models.building import Device, placement
from kinetrope.models.configs import Config
from kinetrope.models.quantized import eight_bits_of, quantize_layers
from kinetrope.models.tokens import TokenShare, average_gradients


class Network(nn.Module):
    """Its device and dtype are those of its first parameter."""

    quant: str | None = None
    mesh: DeviceMesh | None = None
    token_mesh: DeviceMesh | None = None  # the same, if it splits the tokens and not the weights

    @property
    def device(self) -> torch.device:
        return self._first_weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self._first_weight.dtype

    @property
    def _first_weight(self) -> torch.Tensor:
        return next(self.parameters())

    @property
    def _ranks(self) -> int:
        return 1 if self.mesh is None else self.mesh.size()

    @property
    def _is_trained(self) -> bool:
        return torch.is_grad_enabled() and any(weight.requires_grad for weight in self.parameters())

    def _share_of(self, tokens: int) -> TokenShare:
        if self.token_mesh is not None and self._is_trained:
            average_gradients(self, self.token_mesh)
        return TokenShare(self.token_mesh, tokens)

    @staticmethod
    def _config_or_default(config: Config | None, kind: type[Config]) -> Config:
        config = kind() if config is None else config
        check_type("config", config, kind, f"be a {kind.__name__} (see its from_dict)")
        return config

    def _quantize(self, blocks: nn.Module, quant: str | None, device: Device, dtype: torch.dtype | None) -> None:
        """While the model is on the meta device. The layers around the blocks stay as they are."""
        quantize_layers(blocks, eight_bits_of(quant, *placement(device, dtype)))
        self.quant = quant
