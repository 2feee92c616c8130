"""A linear layer with a matrix for each run of rows."""

import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope._checks import FLOATS, INDICES, check_choice, check_int, check_rising, check_shape, check_tensor
from kinetrope._tensors import is_readable, realigned, widened
from kinetrope.kernels.experts.call import GroupedCall
from kinetrope.kernels.quantize.call import EIGHT_BITS
from kinetrope.ops.quantize.op import RESULTS, Quantized, check_scales, check_weight, default_result, parts_of
from kinetrope.runtime import Op, cpu_decode_route, library_route, own_routes, uses_tf32
from kinetrope.runtime.public import public

# In the mean group. With more, torch's product is faster than the CPU kernel, unless it must widen the weights first.
_MOST_CPU_ROWS, _MOST_CPU_ROWS_8BIT = 4, 128
NO_GROUPED_MM = "it has no kernel for this device, dtype or width"


@public
def grouped_linear(
    x: Tensor | Quantized, weight: Tensor | Quantized, ends: Tensor, *, dtype: torch.dtype | None = None
) -> Tensor:
    """`y[i] = weight[g] @ x[i]`, for the rows i from `ends[g − 1]` up to `ends[g]`. Rows past the last end give zeros.

    This is torch's `grouped_mm(x, weight.mT, offs=ends)` for any GPU, dtype and width, with no host read. The kernel
    does not read the matrix of a group without rows. Products are in the inputs' dtype (float32 follows torch's TF32
    setting) and accumulate in float32.

    Args:
        x: `[T,K]`, sorted by group. If it is quantised, the weight is too, and K is at most 65,536.
        weight: `[G,N,K]`, the weights of G `nn.Linear` layers. Quantised ones are widened to a float x's dtype.
        ends: `[G]`, rising to at most T, on x's device.
        dtype: of the result, for a quantised x, with `quantized_linear`'s default. Otherwise it is x's.
    """
    (rows, x_scales), (matrices, weight_scales) = parts_of(x), parts_of(weight)
    if dtype is None:
        dtype = x.dtype if isinstance(x, Tensor) else default_result(rows)
    return _GROUPED(GroupedCall(rows, matrices, ends, uses_tf32(x), dtype, x_scales, weight_scales))[0]


def grouped_twin(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return _twin(GroupedCall(x, weight, ends, uses_tf32(x), x.dtype))[0]


def _torchs_product(call: GroupedCall) -> list[Tensor]:
    x, ends = call.x, call.ends
    y = F.grouped_mm(realigned(x.contiguous()), realigned(call.weight).mT, offs=realigned(ends.int()))
    if is_readable(ends) and int(ends[-1]) == len(x):
        return [y]
    return [y.masked_fill_(torch.arange(x.shape[0], device=x.device)[:, None] >= ends[-1], 0)]  # it left them undefined


def _beyond_torch(call: GroupedCall) -> str | None:
    if call.x.shape[0] == 0 or not call.weight.is_contiguous():
        return "it takes some rows, and a contiguous weight"
    return None if grouped_mm_serves(call.weight) else NO_GROUPED_MM


def grouped_mm_serves(weight: Tensor) -> bool:
    """Whether torch's own product takes this weight and its transpose, and on a GPU reads nothing on the host."""
    if weight.dtype not in RESULTS or any(width * weight.dtype.itemsize % 16 for width in weight.shape[1:]):
        return False
    if not weight.is_cuda:
        return weight.dtype is torch.bfloat16 or (weight.is_cpu and not torch.compiler.is_compiling())
    # torch 2.11 has a kernel for Hopper and data-centre Blackwell. Elsewhere it launches a product for each group.
    built = sys.platform == "linux" and torch.version.hip is None and weight.dtype is torch.bfloat16
    return built and weight.shape[0] < 1024 and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)


def _twin(call: GroupedCall) -> list[Tensor]:
    x, weight, ends, scales = call.x, call.weight, call.ends, call.weight_scales
    if scales is not None:
        x = widened(x) if call.x_scales is None else Quantized(x, call.x_scales).dequantize()

    def wide(matrices: Tensor, groups: Any) -> Tensor:
        return matrices if scales is None else Quantized(matrices, scales[groups]).dequantize(x.dtype)

    if not is_readable(ends):
        return [_multiply_tiles(x, weight, ends, wide).to(call.dtype)]
    # One split and one unbind: the gradient of each slice taken apart would be as large as the whole.
    *runs, rest = x.split([end - start for start, end in pairwise([0, *ends.tolist(), len(x)])])
    pairs = enumerate(zip(runs, weight.unbind(), strict=True))
    # Group 0 is kept even if empty, so that autograd can always follow the result.
    products = [F.linear(run, wide(matrix, group)) for group, (run, matrix) in pairs if len(run) or not group]
    return [torch.cat([*products, x.new_zeros(len(rest), weight.shape[1])]).to(call.dtype)]


def _multiply_tiles(x: Tensor, weight: Tensor, ends: Tensor, wide: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Cuts each group into tiles of about the mean group's rows, so that 2G tiles hold them wherever the ends fall."""
    rows, groups = x.shape[0], weight.shape[0]
    size = rows // groups + 2  # never 1, for which torch.compile would make a graph of its own
    starts, ends = F.pad(ends.long().clamp(0, rows), (1, 0)).unfold(0, 2, 1).unbind(1)
    tiles = ((ends - starts + size - 1) // size).clamp(min=0)
    tile_ends = tiles.cumsum(0)
    tile = torch.arange(2 * groups, device=x.device)
    group = torch.searchsorted(tile_ends, tile, right=True).clamp(max=groups - 1)
    first = starts[group] + (tile - (tile_ends - tiles)[group]) * size
    row = first[:, None] + torch.arange(size, device=x.device)
    row = row.masked_fill(row >= ends[group, None], rows)  # a spare row, which pads the tiles and is then dropped
    products = torch.bmm(F.pad(x, (0, 0, 0, 1))[row], wide(weight[group], group).mT)
    return x.new_zeros(rows + 1, weight.shape[1]).index_put((row,), products)[:rows]


def _check(call: GroupedCall) -> None:
    x, weight, ends = call.x, call.weight, call.ends
    check_tensor("x", x, FLOATS if call.x_scales is None else list(EIGHT_BITS), "T,K")
    check_choice("dtype", call.dtype, [x.dtype] if call.x_scales is None else RESULTS)
    if call.x_scales is not None:
        check_scales("x", x, call.x_scales)
        check_int("a quantised x's width", x.shape[1], least=0, most=2**16)  # or int32 could overflow
    check_weight("weight", weight, call.weight_scales, x, "G,N,K")
    check_shape("weight", weight, (*weight.shape[:2], x.shape[1]), why="x's width")
    check_tensor("ends", ends, INDICES, weight.shape[:1], why="one for each matrix", beside=("x", x))


def _check_ends(call: GroupedCall) -> None:
    if is_readable(call.ends):
        check_rising("ends", call.ends, len(call.x), f"x's {len(call.x)} rows", starts_at_0=False)


def _has_many_rows(call: GroupedCall) -> str | None:
    most = _MOST_CPU_ROWS if call.weight_scales is None else _MOST_CPU_ROWS_8BIT
    return "the groups have many rows" if call.x.shape[0] > most * call.weight.shape[0] else None


_GROUPED = Op(
    "grouped_linear",
    GroupedCall,
    [
        cpu_decode_route("cpu:plan_grouped_linear", drawback=_has_many_rows),
        library_route("grouped-mm", "torch's grouped_mm", _torchs_product, _beyond_torch),
        *own_routes(_twin, "grouped:plan_grouped_linear"),
    ],
    fake=lambda call: [call.x.new_empty(call.x.shape[0], call.weight.shape[1], dtype=call.dtype)],
    check=_check,
    is_8bit=lambda call: call.weight_scales is not None,
    check_values=_check_ends,
)
