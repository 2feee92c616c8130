"""The three steps of a mixture of experts: routing, the experts' MLPs, and the sum of their outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import _checks
from kinetrope._checks import FLOATS, INDICES, check_int, check_number, check_optional, check_shape, check_tensor
from kinetrope._tensors import widened
from kinetrope.kernels.experts.call import FEW_ROWS, MOST_EXPERTS, ExpertCall, RouterCall, WeightedSumCall
from kinetrope.ops.activation.op import activation
from kinetrope.ops.experts.grouped import NO_GROUPED_MM, grouped_linear, grouped_mm_serves, grouped_twin
from kinetrope.ops.quantize.op import Quantized, check_weight, parts_of
from kinetrope.runtime import Op, library_route, own_routes, uses_tf32
from kinetrope.runtime.context import TRITON, context
from kinetrope.runtime.public import public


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
    check_number("scale", call.scale)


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
    trained = x.is_cpu and context.backend != TRITON and torch.is_grad_enabled() and call.down.requires_grad
    gate, up = (grouped_twin(rows, call.gate_up, ends) if trained else grouped_linear(rows, gate_up, ends)).chunk(2, -1)
    hidden = activation(gate, "silu", up=up) if x.is_cuda else (F.silu(widened(gate)) * up).to(x.dtype)
    outputs = grouped_linear(hidden, down, ends)
    return [torch.zeros_like(outputs).index_copy(0, order, outputs).unflatten(0, call.chosen.shape)]


def _beyond_torch(call: ExpertCall) -> str | None:
    return None if grouped_mm_serves(call.gate_up) and grouped_mm_serves(call.down) else NO_GROUPED_MM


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
        library_route("grouped-mm", "torch's grouped_mm", _sorted_products, _beyond_torch, _is_short),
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
