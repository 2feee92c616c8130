"""`adaln` as a module, for places where a model holds one."""

import torch
from torch import Tensor, nn

from kinetrope._checks import FLOATS, WIDEST_ROW, check_choice, check_int, check_number, check_tensor
from kinetrope.ops.adaln.op import NORMS, adaln


class AdaLN(nn.Module):
    """`adaln`. With `affine` it has `nn.LayerNorm`'s or `nn.RMSNorm`'s parameters, and loads their state dicts.

    `bias` defaults to what those have: one for `"layer"`, none for `"rms"`.
    """

    def __init__(
        self,
        width: int,
        *,
        norm: str = "layer",
        affine: bool = False,
        bias: bool | None = None,
        eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("width", width, least=1, most=WIDEST_ROW)
        check_choice("norm", norm, NORMS)
        check_number("eps", eps, least=0)
        self.width, self.norm, self.eps = width, norm, eps
        biased = affine and norm == "layer" if bias is None else bias
        self.weight = nn.Parameter(torch.ones(width, device=device, dtype=dtype)) if affine else None
        self.bias = nn.Parameter(torch.zeros(width, device=device, dtype=dtype)) if biased else None

    def forward(
        self, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None, *, index: Tensor | None = None
    ) -> Tensor:
        check_tensor("x", x, FLOATS)
        if x.shape[-1:] != (self.width,):
            raise ValueError(f"x must have shape [...,{self.width}], got {list(x.shape)}")
        if x.dim() not in (2, 3) and scale is None and shift is None and index is None:
            return self.forward(x.reshape(-1, self.width)).view(x.shape)  # a plain norm takes any rank, as torch's does
        return adaln(x, scale, shift, norm=self.norm, weight=self.weight, bias=self.bias, eps=self.eps, index=index)

    def extra_repr(self) -> str:
        return f"{self.width}, norm={self.norm!r}, affine={self.weight is not None}, eps={self.eps}"
