"""The keys and values of a call with `quant`, rounded once for all its queries.

Whatever the call sees is laid end to end, oldest first: a ring's past, of any storage, and then those of its own keys
that the mask leaves. So the kernels that follow need no mask and no ring. k loses its mean, which changes no softmax,
and has a scale for each tile. v has one for each channel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from kinetrope.kernels.attention import keys
from kinetrope.kernels.attention.call import AttentionCall, PackedCall
from kinetrope.kernels.attention.eight_bits import PACKED_TILE, widened
from kinetrope.kernels.quantize.call import bits_of
from kinetrope.kernels.quantize.forward import largest_bits, rounded_under
from kinetrope.kernels.ring.call import Slots
from kinetrope.kernels.rows import head_offsets, load_floats, load_pieces, load_shared_row, store_pieces, whole
from kinetrope.runtime import Plan, ceil_div, prepare


class Packed(NamedTuple):
    """What goes with the packed k and v, `[B,Hk,S,D]`."""

    k_scales: tl.tensor  # [B,Hk,tiles]
    v_units: tl.tensor  # [B,Hk,D]
    totals: tl.tensor  # [B,Hk,D+1]: the sum of the keys, and then their number
    hidden: tl.tensor  # [B,Sq], or None: how many of the last keys each query does not see


@triton.jit(**keys.UNSPECIALISED)
def attention_pack_kernel(
    inputs: keys.Inputs,
    storage: keys.Storage,
    stream_ids: tl.tensor,
    order: tl.tensor,
    totals: tl.tensor,
    v_units: tl.tensor,
    out_k: tl.tensor,
    out_v: tl.tensor,
    out_scales: tl.tensor,
    strides: tl.tuple,
    slots: Slots,
    k_tokens: tl.tensor,
    tiles: tl.tensor,
    lookback: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """A first launch, with no `totals`, writes instead each tile's share of those, and of `v_units`."""
    D: tl.constexpr = FORM.head_dim
    tile, place = tl.program_id(0).to(tl.int64), tl.arange(0, PACKED_TILE)[:, None]
    head, one_row, first = tile // tiles, tl.zeros((1, 1), tl.int32), tile % tiles * PACKED_TILE
    sequence, past = keys.Sequence(head // FORM.kv_heads, head % FORM.kv_heads, 0, 0, 0, k_tokens), None
    if slots is not None:
        past = keys.find_past(keys.Ring(storage, slots, stream_ids, None, lookback), sequence, True, FORM)
    k, present = _gather((inputs.k, strides.k, order), past, sequence, first + place, 0, FORM)
    FP8: tl.constexpr = out_v.dtype.element_ty == tl.float8e4nv
    # FP8 wgmma needs v transposed. Its keys then go in the order in which a thread already holds their weights.
    v_place = place // 16 * 16 + place % 4 // 2 * 8 + place % 16 // 4 * 2 + place % 2 if FP8 else place
    v, _ = _gather((inputs.v, strides.v, order), past, sequence, first + v_place, 1, FORM)
    if totals is None:
        store_pieces(out_k + tile * (D + 1) + one_row, (tl.sum(k, 0, keep_dims=True),), one_row == 0, FORM)
        tl.store(out_k + tile * (D + 1) + D, tl.sum(present.to(tl.float32)))
        unit = tl.maximum(tl.max(tl.abs(v), 0, keep_dims=True) / 448, 2.0**-120)  # 128 times 448 fits float16 too
        store_pieces(out_v + tile * D + one_row, (unit,), one_row == 0, FORM)
    else:
        totals += head * (D + 1)
        mean = load_shared_row(totals, FORM)[0] / tl.maximum(tl.load(totals + D), 1).to(tl.float32)
        k = tl.where(present, k - mean.to(tl.bfloat16).to(tl.float32), 0.0)  # so that the order of summing is lost
        rounded, scale = rounded_under((k,), tl.max(largest_bits(k)), "int8")
        store_pieces(out_k + (tile * PACKED_TILE + place) * D, rounded, place >= 0, FORM)
        tl.store(out_scales + tile, scale)
        v = (v / load_shared_row(v_units + head * D, FORM)[0]).to(out_v.dtype.element_ty)
        if FP8:
            tl.store(out_v + tile * (PACKED_TILE * D) + tl.arange(0, D)[None, :] * PACKED_TILE + place, v)
        else:
            store_pieces(out_v + (tile * PACKED_TILE + place) * D, (v,), place >= 0, FORM)


@triton.jit
def _gather(
    own: tl.tuple, past: keys.Past, sequence: keys.Sequence, key: tl.tensor, SIDE: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """The keys, or for side 1 the values, that go to these places, and whether any do."""
    token = key if past is None else key - past.low - past.high
    present = (token >= 0) & (token < sequence.keys)
    if own[2] is not None:
        token = tl.load(own[2] + sequence.sample * sequence.keys + token, mask=present, other=-1)
        present = token >= 0
    rows = own[0] + head_offsets(own[1], sequence.sample, token, sequence.kv_head, FORM.align)
    x = load_floats(rows, present, FORM)[0]
    if past is not None:
        row = tl.where(key - past.apart < past.high, past.high_start + key - past.apart, key - past.high)
        row = tl.where(key < past.apart, key, row)
        held = load_pieces(past[SIDE] + row * FORM.head_dim, token < 0, FORM)
        if FORM.past is not None:
            held = widened(held, tl.sum(tl.load(past[2 + SIDE] + row, mask=token < 0, other=0.0), 1), tl.float32, FORM)
            if SIDE == 0:
                held = (held[0] + tl.where(token < 0, load_shared_row(past.k_offsets, FORM)[0], 0.0),)
        x, present = x + held[0].to(tl.float32), present | (token < 0)
    return x, present


@triton.jit
def find_packed(packed: Packed, sequence: keys.Sequence, FORM: tl.constexpr) -> tl.tuple:
    """A head's first tile, the units of its values, and how many keys it has."""
    head = sequence.sample * FORM.kv_heads + sequence.kv_head
    count = tl.load(packed.totals + head * (FORM.head_dim + 1) + FORM.head_dim).to(tl.int32)
    return head * (sequence.keys // PACKED_TILE), packed.v_units + head * FORM.head_dim, count


def packing(call: AttentionCall, values: torch.dtype, general: dict[str, Any], planner: Callable[[Any], Plan]) -> Plan:
    """`general` are the general kernel's arguments, and `planner` takes the `PackedCall`."""
    q, (batch, _, kv_heads, head_dim) = call.q, call.k.shape
    tiles, past = max(ceil_div(call.longest[1], PACKED_TILE.value), 1), call.storage and bits_of(call.storage)
    arguments = {name: general[name] for name in ("strides", "slots", "k_tokens", "lookback")}
    arguments |= {"tiles": tiles, "FORM": general["FORM"]._replace(past=past, wgmma=True, pieces=whole(head_dim))}
    launch = partial(prepare, attention_pack_kernel, q.device, batch * kv_heads * tiles, 8, **arguments)
    summarise, pack = launch(), launch()
    shape, forms = (batch, kv_heads, tiles * PACKED_TILE.value, head_dim), (torch.int8, values)
    new_floats = partial(torch.empty, batch, kv_heads, tiles, dtype=torch.float32, device=q.device)

    k, v = (torch.empty(shape, dtype=dtype, device="meta").transpose(1, 2) for dtype in forms)
    attend = planner(PackedCall(q, k, v, call.scale, None, False, False, None, None))

    def run(call: AttentionCall) -> list[Tensor]:
        order = None
        if call.key_mask is not None:
            counts, tokens = call.key_mask.sort(dim=1, descending=True, stable=True)
            order = tokens.where(counts, -1).contiguous()
        given = *keys.kernel_tensors(call)[:2], call.stream_ids, order
        sums, units = new_floats(head_dim + 1), new_floats(head_dim)
        summarise(*given, None, None, sums, units, None)
        packed = Packed(new_floats(), units.amax(2), sums.sum(2, dtype=torch.float64), _hidden(call))
        k, v = (call.q.new_empty(shape, dtype=dtype) for dtype in forms)
        pack(*given, packed.totals, packed.v_units, k, v, packed.k_scales)
        return attend(PackedCall(call.q, k, v, None, None, False, False, None, packed))  # only its tensors count

    return run


def _hidden(call: AttentionCall) -> Tensor | None:
    if (block := call.causal_block) is None:
        return None
    (batch, own), queries, device = call.k.shape[:2], call.q.shape[1], call.q.device
    ends = ((torch.arange(own - queries, own, device=device) // block + 1) * block).clamp(0, own).expand(batch, -1)
    if call.key_mask is None:
        return (own - ends).contiguous()
    before = F.pad(call.key_mask.cumsum(1), (1, 0))
    return before[:, -1:] - before.gather(1, ends)
