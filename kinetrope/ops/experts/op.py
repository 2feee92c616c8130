"""A mixture of experts: routing, the experts' MLPs and their grouped product, and the sum of their outputs."""

import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import _checks
from kinetrope._checks import FLOATS, INDICES, check_choice, check_int, check_optional, check_shape, check_tensor
from kinetrope._tensors import is_readable, realigned, widened
from kinetrope.kernels.experts.call import FEW_ROWS, MOST_EXPERTS, ExpertCall, GroupedCall, RouterCall, WeightedSumCall
from kinetrope.kernels.quantize.call import EIGHT_BITS
from kinetrope.ops.activation.op import activation
from kinetrope.ops.quantize.op import RESULTS, Quantized, check_scales, check_weight, default_result, parts_of
from kinetrope.runtime import Op, cpu_decode_route, library_route, own_routes, public, uses_tf32
from kinetrope.runtime.context import TRITON, context

# In the mean group. With more, torch's product is faster than the CPU kernel, unless it must widen the weights first.
_MOST_CPU_ROWS, _MOST_CPU_ROWS_8BIT = 4, 128
_NO_GROUPED_MM = "it has no kernel for this device, dtype or width"


@public
def route_experts(
    x: Tensor,
    weight: Tensor,
    count: int,
    *,
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int | None = None,
    normalise: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Each token's `count` best experts, int64 `[T,count]` in rising order, and their float32 shares.

    An expert's score is `sigmoid(x · weightᵀ)`, in float32 whatever the dtypes. Ties go to the lower id.

    Args:
        x: `[T,D]`.
        weight: `[E,D]`, for at most 4,096 experts.
        bias: `[E]`. It is added to the scores for the choice, and has no part in the shares.
        groups, kept_groups: the experts lie in equal groups, each worth the sum of its two best. Only those of the
            best `kept_groups` can be chosen, by default all.
        normalise, scale: a share is the score, over the sum of the chosen scores if `normalise`, times `scale`.
    """
    kept_groups = groups if kept_groups is None else kept_groups
    chosen, shares = _ROUTE(RouterCall(x, weight, bias, count, groups, kept_groups, normalise, scale))
    return chosen, shares


@public
def expert_mlp(x: Tensor, chosen: Tensor, gate_up: Tensor | Quantized, down: Tensor | Quantized) -> Tensor:
    """`[T,K,D]`: what the SwiGLU MLPs of the `chosen` experts make of x. An id outside `0…E−1` gives zeros.

    Only the matrices of chosen experts are read, and nothing is read back to the host. Quantised matrices are widened
    to x's dtype as they are read.

    Args:
        x: `[T,D]`.
        chosen: integer `[T,K]`.
        gate_up: `[E,2F,D]`, each expert's gate above its up projection.
        down: `[E,D,F]`.
    """
    (first, first_scales), (second, second_scales) = parts_of(gate_up), parts_of(down)
    return _EXPERTS(ExpertCall(x, chosen, first, second, uses_tf32(x), first_scales, second_scales))[0]


@public
def weighted_sum(values: Tensor, shares: Tensor, *, base: Tensor | None = None) -> Tensor:
    """`base + Σₖ shares[:, k] · values[:, k]` in float32, rounded once to the values' dtype.

    Args:
        values: `[T,K,D]`.
        shares: `[T,K]`.
        base: `[T,D]`, such as a shared expert's output.
    """
    return _WEIGHTED_SUM(WeightedSumCall(values, shares, base))[0]


def _best_first(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)


def _route_twin(call: RouterCall) -> list[Tensor]:
    x = widened(call.x)
    scores = F.linear(x, call.weight.to(x.dtype)).sigmoid()
    merits = (scores if call.bias is None else scores + call.bias.to(x.dtype)).detach()
    if call.kept_groups < call.groups:
        groups = merits.unflatten(1, (call.groups, -1))
        worst = _best_first(groups.topk(2).values.sum(-1))[:, call.kept_groups :]
        merits = groups.scatter(1, worst[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
    chosen = _best_first(merits)[:, : call.count].sort().values.contiguous()
    shares = scores.gather(1, chosen)
    return [chosen, (shares / (shares.sum(1, keepdim=True) + 1e-20) if call.normalise else shares) * call.scale]


def _check_route(call: RouterCall) -> None:
    x, weight = call.x, call.weight
    check_tensor("x", x, FLOATS, "T,D")
    check_tensor("weight", weight, FLOATS, "E,D", beside=("x", x))
    check_shape("weight", weight, (weight.shape[0], x.shape[1]), why="x's width")
    experts = weight.shape[0]
    if weight.numel() == 0 or experts > MOST_EXPERTS:
        raise ValueError(f"weight must have 1 to {MOST_EXPERTS} rows and some columns, got {list(weight.shape)}")
    check_optional("bias", call.bias, FLOATS, (experts,), why="one for each expert", beside=("x", x))
    check_int("groups", call.groups, least=1)
    check_int("kept_groups", call.kept_groups, least=1, most=call.groups)
    if experts % call.groups or (call.kept_groups < call.groups and experts < 2 * call.groups):
        raise ValueError(f"groups must divide the {experts} experts into twos or more, got {call.groups}")
    check_int("count", call.count, least=1, most=experts // call.groups * call.kept_groups)
    _checks.check_type("normalise", call.normalise, bool)
    _checks.check_number("scale", call.scale)


def _fake_route(call: RouterCall) -> list[Tensor]:
    dtypes = torch.int64, torch.promote_types(call.x.dtype, torch.float32)
    return [call.x.new_empty(call.x.shape[0], call.count, dtype=dtype) for dtype in dtypes]


def _sorted_products(call: ExpertCall) -> list[Tensor]:
    """The pairs of token and expert are sorted by expert, so that each expert multiplies one run of rows."""
    x, chosen, count = call.x, call.chosen.flatten(), call.down.shape[0]
    experts, order = chosen.masked_fill(chosen < 0, count).long().sort(stable=True)
    # Not bincount, which waits for the device to learn its own length.
    ends = torch.searchsorted(experts, torch.arange(count, device=x.device), right=True, out_int32=True)
    gate_up = call.gate_up if call.gate_up_scales is None else Quantized(call.gate_up, call.gate_up_scales)
    down = call.down if call.down_scales is None else Quantized(call.down, call.down_scales)
    rows = x.index_select(0, order // call.chosen.shape[1])
    # The CPU kernel has no backward. If it took only this product, rounding would depend on which weights are frozen.
    if x.is_cpu and context.backend != TRITON and torch.is_grad_enabled() and call.down.requires_grad:
        gate, up = _grouped_twin(GroupedCall(rows, call.gate_up, ends, call.tf32, x.dtype))[0].chunk(2, -1)
    else:
        gate, up = grouped_linear(rows, gate_up, ends).chunk(2, -1)
    hidden = activation(gate, "silu", up=up) if x.is_cuda else (F.silu(widened(gate)) * up).to(x.dtype)
    outputs = grouped_linear(hidden, down, ends)
    return [torch.zeros_like(outputs).index_copy(0, order, outputs).unflatten(0, call.chosen.shape)]


def _experts_beyond_torch(call: ExpertCall) -> str | None:
    return None if _grouped_mm_serves(call.gate_up) and _grouped_mm_serves(call.down) else _NO_GROUPED_MM


def _is_short(call: ExpertCall) -> str | None:
    if call.x.is_cuda and call.chosen.numel() >= FEW_ROWS * call.down.shape[0]:
        return None
    return "it is worth its launches only on a GPU, with many rows for each expert"


def _check_experts(call: ExpertCall) -> None:
    x, chosen, gate_up, down = call.x, call.chosen, call.gate_up, call.down
    check_tensor("x", x, FLOATS, "T,D")
    check_tensor("chosen", chosen, INDICES, "T,K", beside=("x", x))
    check_shape("chosen", chosen, (x.shape[0], max(chosen.shape[1], 1)), why="one or more for each token")
    check_weight("down", down, call.down_scales, x, "E,D,F")
    check_shape("down", down, (down.shape[0], x.shape[1], down.shape[2]), why="x's width")
    check_weight("gate_up", gate_up, call.gate_up_scales, x)
    check_shape("gate_up", gate_up, (down.shape[0], 2 * down.shape[2], x.shape[1]), why="[E,2F,D], to suit down")


def _sum_twin(call: WeightedSumCall) -> list[Tensor]:
    values = widened(call.values)
    total = (values * call.shares.to(values.dtype)[..., None]).sum(1)
    return [(total if call.base is None else total + call.base).to(call.values.dtype).contiguous()]


def _check_sum(call: WeightedSumCall) -> None:
    values, beside = call.values, ("values", call.values)
    check_tensor("values", values, FLOATS, "T,K,D")
    tokens, count, width = values.shape
    check_tensor("shares", call.shares, FLOATS, (tokens, count), why="one for each row of values", beside=beside)
    check_optional("base", call.base, [values.dtype], (tokens, width), why="as the result", beside=beside)


_ROUTE = Op(
    "route_experts",
    RouterCall,
    own_routes(_route_twin, "forward:plan_route", "cpu:plan_route"),
    fake=_fake_route,
    check=_check_route,
)
_EXPERTS = Op(
    "expert_mlp",
    ExpertCall,
    [
        library_route("grouped-mm", "torch's grouped_mm", _sorted_products, _experts_beyond_torch, _is_short),
        *own_routes(_sorted_products, "forward:plan_experts"),
    ],
    fake=lambda call: [call.x.new_empty(*call.chosen.shape, call.x.shape[1])],
    check=_check_experts,
    is_8bit=lambda call: call.gate_up_scales is not None or call.down_scales is not None,
)
_WEIGHTED_SUM = Op(
    "weighted_sum",
    WeightedSumCall,
    own_routes(_sum_twin, "forward:plan_weighted_sum"),
    fake=lambda call: [call.values.new_empty(call.values.shape[0], call.values.shape[2])],
    check=_check_sum,
)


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


def _torchs_product(call: GroupedCall) -> list[Tensor]:
    x, ends = call.x, call.ends
    y = F.grouped_mm(realigned(x.contiguous()), realigned(call.weight).mT, offs=realigned(ends.int()))
    if is_readable(ends) and int(ends[-1]) == len(x):
        return [y]
    return [y.masked_fill_(torch.arange(x.shape[0], device=x.device)[:, None] >= ends[-1], 0)]  # it left them undefined


def _grouped_beyond_torch(call: GroupedCall) -> str | None:
    if call.x.shape[0] == 0 or not call.weight.is_contiguous():
        return "it takes some rows, and a contiguous weight"
    return None if _grouped_mm_serves(call.weight) else _NO_GROUPED_MM


def _grouped_mm_serves(weight: Tensor) -> bool:
    """Whether torch's own product takes this weight and its transpose, and on a GPU reads nothing on the host."""
    if weight.dtype not in RESULTS or any(width * weight.dtype.itemsize % 16 for width in weight.shape[1:]):
        return False
    if not weight.is_cuda:
        return weight.dtype is torch.bfloat16 or (weight.is_cpu and not torch.compiler.is_compiling())
    # torch 2.11 has a kernel for Hopper and data-centre Blackwell. Elsewhere it launches a product for each group.
    built = sys.platform == "linux" and torch.version.hip is None and weight.dtype is torch.bfloat16
    return built and weight.shape[0] < 1024 and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)


def _grouped_twin(call: GroupedCall) -> list[Tensor]:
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


def _check_grouped(call: GroupedCall) -> None:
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
        _checks.check_rising("ends", call.ends, len(call.x), f"x's {len(call.x)} rows", starts_at_0=False)


def _has_many_rows(call: GroupedCall) -> str | None:
    most = _MOST_CPU_ROWS if call.weight_scales is None else _MOST_CPU_ROWS_8BIT
    return "the groups have many rows" if call.x.shape[0] > most * call.weight.shape[0] else None


_GROUPED = Op(
    "grouped_linear",
    GroupedCall,
    [
        cpu_decode_route("cpu:plan_grouped_linear", drawback=_has_many_rows),
        library_route("grouped-mm", "torch's grouped_mm", _torchs_product, _grouped_beyond_torch),
        *own_routes(_grouped_twin, "grouped:plan_grouped_linear"),
    ],
    fake=lambda call: [call.x.new_empty(call.x.shape[0], call.weight.shape[1], dtype=call.dtype)],
    check=_check_grouped,
    is_8bit=lambda call: call.weight_scales is not None,
    check_values=_check_ends,
)
