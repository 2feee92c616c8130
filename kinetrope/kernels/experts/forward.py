"""A mixture of experts: choosing each token's experts, running them, and summing what they make.

A *pair* is a token and one of its experts. Pairs are never copied into sorted order: the products follow a list.
"""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinetrope.kernels.confidence.forward import best_of
from kinetrope.kernels.experts.call import ExpertCall, GroupedCall, RouterCall, WeightedSumCall
from kinetrope.kernels.experts.grouped import prepare_grouped
from kinetrope.kernels.quantize.linear import ProductForm, add_row_products
from kinetrope.kernels.rows import RowForm, aligned, alignment, row_offsets, stride_tuple
from kinetrope.runtime import INTERPRETER, VECTOR, ceil_div, current_target, fit, power_of_2_above
from kinetrope.runtime.launch import Plan, allocator, filling, prepare, strides_of

_FEW_TOKENS = 256
_SORT_BLOCK = tl.constexpr(512)


@triton.jit(do_not_specialize=["tokens"])
def router_logits_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, strides: tl.tuple, tokens: tl.tensor, FORM: tl.constexpr
) -> None:
    """A float32 product that widens its inputs as it loads them."""
    BANDS: tl.constexpr = (FORM.outputs + FORM.band - 1) // FORM.band
    token = (tl.program_id(0) // BANDS).to(tl.int64) * FORM.rows + tl.arange(0, FORM.rows)[:, None]
    expert = tl.program_id(0) % BANDS * FORM.band + tl.arange(0, FORM.band)
    x += token * aligned(strides.x[0], FORM.align)
    weight += expert[:, None] * aligned(strides.weight[0], FORM.align)
    total = tl.full((FORM.rows, FORM.band), 0, tl.float32)
    for done in range(0, FORM.inputs, FORM.depth):
        channel = done + tl.arange(0, FORM.depth)[None, :]
        left = tl.load(x + channel, mask=(token < tokens) & (channel < FORM.inputs), other=0.0)
        right = tl.load(weight + channel, mask=(expert[:, None] < FORM.outputs) & (channel < FORM.inputs), other=0.0)
        total = add_row_products(total, left.to(tl.float32), right.to(tl.float32), FORM)
    valid = (token < tokens) & (expert[None, :] < FORM.outputs)
    tl.store(out + token * FORM.outputs + expert[None, :], total, mask=valid)


@triton.jit
def _take_best(merits: tl.tensor, free: tl.tensor, number: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Marks the COUNT best of each row's free places. Ties go to the lower number."""
    left = free
    for _ in range(COUNT):
        _, best = best_of(tl.where(left, merits, float("-inf")), tl.where(left, number, 2**31 - 1))
        left &= number != best
    return free & ~left


@triton.jit
def _nan_first(x: tl.tensor) -> tl.tensor:
    return tl.where(x != x, float("inf"), x)  # a GPU's max skips NaN, which would leave a token too few experts


@triton.jit
def route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    out_chosen: tl.tensor,
    out_shares: tl.tensor,
    scale: tl.float32,
    COUNT: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    SIZE: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> None:
    """One warp takes one token, so that no reduction needs a barrier. Its experts lie as GROUPS rows of SIZE."""
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, triton.next_power_of_2(GROUPS)), tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    expert, free = group[:, None] * SIZE + member, (group[:, None] < GROUPS) & (member < SIZE)
    scores = tl.sigmoid(tl.load(logits + token * (GROUPS * SIZE) + expert, mask=free, other=0.0))
    merits = scores
    if bias is not None:
        merits += tl.load(bias + expert, mask=free, other=0.0).to(tl.float32)
    merits = _nan_first(merits)
    if KEPT < GROUPS:
        worth = _nan_first(tl.sum(tl.where(_take_best(merits, free, member, 2), merits, 0.0), 1))
        free &= tl.trans(_take_best(worth[None, :], group[None, :] < GROUPS, group[None, :], KEPT))

    ROW: tl.constexpr = (1, expert.numel)
    expert, scores = tl.reshape(expert, ROW), tl.reshape(scores, ROW)
    chosen = _take_best(tl.reshape(merits, ROW), tl.reshape(free, ROW), expert, COUNT)
    if NORMALISE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    place = token * COUNT + tl.cumsum(chosen.to(tl.int32), 1) - 1
    tl.store(out_chosen + place, expert, mask=chosen)
    tl.store(out_shares + place, scores * scale, mask=chosen)


def plan_route(call: RouterCall) -> Plan:
    x, weight, groups = call.x, call.weight, call.groups
    tokens, (experts, width) = len(x), weight.shape
    # Few tokens take small tiles, or a handful of SMs would do all the work.
    block, depth = (16, 64) if tokens <= _FEW_TOKENS else (64, 16)
    block, depth = (64, 256) if current_target(x.device) is INTERPRETER else (block, depth)
    strides = stride_tuple(1, x=x, weight=weight)
    form = ProductForm(block, block, depth, width, experts, "ieee", alignment(*strides.x, *strides.weight))
    programs, sizes = ceil_div(tokens, block) * ceil_div(experts, block), {"strides": strides, "tokens": tokens}
    multiply = prepare(router_logits_kernel, x.device, programs, warps=4, stages=2, **sizes, FORM=form)
    rule: Any = {"COUNT": call.count, "GROUPS": groups, "KEPT": call.kept_groups, "NORMALISE": call.normalise}
    choose = prepare(route_kernel, x.device, tokens, warps=1, scale=float(call.scale), SIZE=experts // groups, **rule)
    new_logits = allocator(x, [tokens, experts], dtype=torch.float32)
    allocators = [allocator(x, [tokens, call.count], dtype=dtype) for dtype in (torch.int64, torch.float32)]

    def run(call: RouterCall) -> list[Tensor]:
        logits, outputs = new_logits(), [new() for new in allocators]
        multiply(call.x, call.weight, logits)
        choose(logits, call.bias, *outputs)
        return outputs

    return run


@triton.jit
def _load_experts(chosen: tl.tensor, pair: tl.tensor, pairs: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """Every id that is out of range counts as one more expert."""
    ids = tl.load(chosen + pair, mask=pair < pairs, other=-1)
    return tl.where((ids >= 0) & (ids < EXPERTS), ids, EXPERTS).to(tl.int32)


@triton.jit(do_not_specialize=["pairs"], do_not_specialize_on_alignment=["chosen"])
def sort_pairs_kernel(
    chosen: tl.tensor, out_order: tl.tensor, out_ends: tl.tensor, pairs: tl.tensor, EXPERTS: tl.constexpr
) -> None:
    """A counting sort. Each program lists one expert's pairs, after as many places as the lower experts take."""
    expert, end = tl.program_id(0), 0
    for first in range(0, pairs, _SORT_BLOCK):
        end += tl.sum((_load_experts(chosen, first + tl.arange(0, _SORT_BLOCK), pairs, EXPERTS) < expert).to(tl.int32))
    for first in range(0, pairs, _SORT_BLOCK):
        pair = first + tl.arange(0, _SORT_BLOCK)
        mine = (_load_experts(chosen, pair, pairs, EXPERTS) == expert) & (pair < pairs)
        tl.store(out_order + end + tl.cumsum(mine.to(tl.int32), 0) - 1, pair, mask=mine)
        end += tl.sum(mine.to(tl.int32))
    tl.store(out_ends + expert, end, mask=expert < EXPERTS)


def plan_experts(call: ExpertCall) -> Plan:
    x, pairs, (experts, width, hidden) = call.x, call.chosen.numel(), call.down.shape
    sort = prepare(sort_pairs_kernel, x.device, (experts + 1) * (pairs > 0), warps=4, pairs=pairs, EXPERTS=experts)
    first = GroupedCall(x, call.gate_up, call.chosen, call.tf32, x.dtype, weight_scales=call.gate_up_scales)
    hidden_rows = x.new_empty(pairs, hidden, device="meta")
    second = replace(first, x=hidden_rows, weight=call.down, weight_scales=call.down_scales)
    expand, contract = prepare_grouped(first, call.chosen.shape[1], gated=True), prepare_grouped(second)
    new_order, new_ends = (allocator(x, [size], dtype=torch.int32) for size in (pairs, experts))
    new_hidden, new_output = allocator(x, [pairs, hidden]), allocator(x, [*call.chosen.shape, width])

    def run(call: ExpertCall) -> list[Tensor]:
        order, ends, activations, out = new_order(), new_ends(), new_hidden(), new_output()
        sort(call.chosen.contiguous(), order, ends)
        expand(call.x, call.gate_up, ends, None, call.gate_up_scales, order, None, activations)
        contract(activations, call.down, ends, None, call.down_scales, None, order, out)
        return [out]

    return run


@triton.jit(do_not_specialize=["tokens"])
def weighted_sum_kernel(
    values: tl.tensor,
    shares: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    tokens: tl.tensor,
    COUNT: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (FORM.width + FORM.block - 1) // FORM.block
    token = (tl.program_id(0) // BLOCKS).to(tl.int64) * FORM.rows + tl.arange(0, FORM.rows)[:, None]
    channel = tl.program_id(0) % BLOCKS * FORM.block + tl.arange(0, FORM.block)[None, :]
    valid = (token < tokens) & (channel < FORM.width)
    total = tl.full((FORM.rows, FORM.block), 0, tl.float32)
    if base is not None:
        total = tl.load(base + token * aligned(strides.base[0], FORM.align) + channel, mask=valid).to(tl.float32)
    for i in tl.range(0, COUNT, loop_unroll_factor=8):  # so that the loads are in flight together
        share = tl.load(shares + token * strides.shares[0] + i, mask=token < tokens).to(tl.float32)
        value = tl.load(values + row_offsets(strides.pairs, token, i, FORM.align) + channel, mask=valid)
        total += value.to(tl.float32) * share
    tl.store(out + token * FORM.width + channel, total, mask=valid)


def plan_weighted_sum(call: WeightedSumCall) -> Plan:
    values, target = call.values, current_target(call.values.device)
    tokens, count, width = values.shape
    elements = 2**16 if target is INTERPRETER else 4 * target.warp_size * VECTOR
    block = min(power_of_2_above(width), elements)
    strides = stride_tuple(1, pairs=strides_of(values, 2), shares=call.shares, base=call.base)
    form = RowForm(width, block, fit(elements // block, tokens, target), alignment(*strides.pairs, *strides.base))
    sizes = {"strides": strides, "tokens": tokens, "COUNT": count, "FORM": form}
    launch = prepare(weighted_sum_kernel, values.device, form.count_blocks(tokens), warps=4, **sizes)
    return filling(launch, call, allocator(values, [tokens, width]))
