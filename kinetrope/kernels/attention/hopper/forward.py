"""Unmasked attention for sm_90 in Gluon, the lower-level half of Triton, in which warps can have different jobs.

A program takes 128 queries. One warp feeds it keys and values, and two warpgroups, the *consumers*, take 64 queries
each. It finds its work as the general kernel does, and leaves the same parts for the same merge.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from kinetrope import _torch
from kinetrope.kernels.attention import keys
from kinetrope.kernels.attention.call import AttentionCall, DenseCall, PackedCall, RingCall
from kinetrope.kernels.attention.forward import find_work, plan_forward, plan_packed, shared_arguments
from kinetrope.kernels.attention.hopper import pipes as producer
from kinetrope.kernels.attention.hopper.loop import ROWS, Work, attend, attend_8bit, scale_rows
from kinetrope.kernels.attention.hopper.pipes import CONSUMERS, KEYS, allocate_pieces, index_pieces, open_pipe
from kinetrope.kernels.attention.hopper.walk import count_steps, locate, plan_walk
from kinetrope.kernels.attention.keys import Inputs, Ring, Sequence, Storage, find_past, output_rows, query_rows
from kinetrope.kernels.attention.loop import Scale, log_sum_exp
from kinetrope.kernels.attention.packing import find_packed
from kinetrope.kernels.attention.tiles import AttentionTile, hopper_tile
from kinetrope.kernels.quantize.forward import quantize_rows
from kinetrope.kernels.ring.call import Slots
from kinetrope.kernels.rows import Pieces, head_offsets
from kinetrope.runtime import TARGETS, Launch, Plan, Runner, current_target
from kinetrope.runtime.context import replanning

# All three warpgroups start alike, and then the producer's gives most of its registers to the consumers. One that
# asks for more than the others have given up waits for ever.
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = gl.constexpr(240), gl.constexpr(24)
_REGISTERS = (2 * _CONSUMER_REGISTERS.value + _PRODUCER_REGISTERS.value) // 3

_barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed after Triton 3.6


class Queries(NamedTuple):
    inputs: Inputs
    strides: tl.tuple
    sequence: Sequence
    first_row: tl.tensor
    tokens: tl.tensor  # of a sample
    lost: tl.tensor  # the ring no longer holds what they should see
    packed: tl.tuple  # see `attend_8bit`


class Outputs(NamedTuple):
    out: tl.tensor  # or None, as are the next two
    lse: tl.tensor
    parts: tl.tensor
    part: tl.tensor
    # Each query's row of `out`, or -1. The loop has no registers for them, so they are in shared memory.
    places: tl.tensor
    staging: tl.tuple  # shared memory for the results, which in 16 bits is that of the queries


@gluon.jit(**keys.UNSPECIALISED)
def attention_hopper_kernel(
    inputs: Inputs,
    storage: tl.tuple,
    key_mask: None,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    stream_ids: tl.tensor,
    at: tl.tensor,
    out: tl.tensor,
    out_lse: tl.tensor,
    parts: tl.tensor,
    # The descriptors of each piece of a head. Triton 3.6 takes none inside a tuple.
    k_0: tl.tensor,
    k_1: tl.tensor,
    v_0: tl.tensor,
    v_1: tl.tensor,
    ring_k_0: tl.tensor,
    ring_k_1: tl.tensor,
    ring_v_0: tl.tensor,
    ring_v_1: tl.tensor,
    strides: tl.tuple,
    slots: Slots,
    samples: tl.tensor,
    q_tokens: tl.tensor,
    k_tokens: tl.tensor,
    tiles: tl.tensor,
    whole: tl.tensor,
    splits: tl.tensor,
    lookback: tl.tensor,
    scale: Scale,
    FORM: gl.constexpr,
    PIECES: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    batch = cu_seqlens_q, cu_seqlens_k, samples, q_tokens, k_tokens
    sequence, first_row, part, split = find_work(batch, (tiles, whole, splits), parts is not None, FORM)
    past, stream, lost = None, gl.to_tensor(0), gl.to_tensor(False)
    if slots is not None:
        past = find_past(Ring(storage, slots, stream_ids, at, lookback), sequence, inputs.sink_q is not None, FORM)
        stream, lost = past.stream.to(gl.int32), past.lost
    visible = sequence
    packed: tl.tuple = ()
    if FORM.past == "packed":
        tile, units, count = find_packed(storage, sequence, FORM)
        visible = Sequence(sequence.sample, sequence.kv_head, 0, 0, 0, count)
    walk = plan_walk(visible, past, split, inputs.sink_q is not None, KEYS)
    if FORM.past == "packed":
        first, ragged = locate(walk, walk.first, KEYS)[1] // KEYS, (count % KEYS != 0).to(gl.int32)
        packed = storage.k_scales + tile + first, storage.k_scales + tile + walk.first - ragged, units

    DTYPE: gl.constexpr = inputs.k.dtype.element_ty
    pipes = open_pipe(DTYPE, SLOTS, PIECES), open_pipe(inputs.v.dtype.element_ty, SLOTS, PIECES)
    q_tiles = allocate_pieces(DTYPE, CONSUMERS if inputs.sink_q is None else 2 * CONSUMERS, ROWS, PIECES)
    staging = q_tiles if FORM.past is None else allocate_pieces(inputs.q.dtype.element_ty, CONSUMERS, ROWS, PIECES)
    places = gl.allocate_shared_memory(gl.int64, [CONSUMERS, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    fence_async_shared()
    own = (k_0, k_1), (v_0, v_1), sequence.sample.to(gl.int32)
    held = (ring_k_0, ring_k_1), (ring_v_0, ring_v_1), stream
    queries = Queries(inputs, strides, sequence, first_row, q_tokens, lost, packed)
    outputs = Outputs(out, out_lse, parts, part, places, staging)
    work = Work(pipes, q_tiles, queries, outputs, count_steps(walk, KEYS), scale)
    RUNS: gl.constexpr = len(walk.lengths)
    gl.warp_specialize(
        [
            (_consume, (work, 0, FORM, RUNS)),
            (_consume, (work, 1, FORM, RUNS)),
            (producer.produce, (pipes, own, held, sequence.kv_head, walk, PIECES)),
        ],
        [4, 1],
        [_CONSUMER_REGISTERS, _PRODUCER_REGISTERS],
    )


@gluon.jit
def _consume(work: Work, ME: gl.constexpr, FORM: gl.constexpr, RUNS: gl.constexpr) -> None:
    q_tiles, queries, outputs = work.q_tiles, work.queries, work.outputs
    mine, places = index_pieces(q_tiles, ME), outputs.places.index(ME)
    inputs, strides = queries.inputs, queries.strides
    q_scales = _load_queries(mine, inputs.q, strides.q, queries, ME, FORM)
    if inputs.sink_q is not None:
        _load_queries(index_pieces(q_tiles, CONSUMERS + ME), inputs.sink_q, strides.sink_q, queries, ME, FORM)
    rows = _my_rows(queries, gl.BlockedLayout([1], [32], [4], [0]), ME, FORM)
    places.store(gl.where(rows[2], output_rows(queries.sequence, rows, queries.tokens, FORM), -1))
    fence_async_shared()
    _barrier()

    if FORM.past is None:
        weighted, highest, total = attend(work, queries.lost, ME, FORM, RUNS)
    else:
        q = mine[0], gl.sum(q_scales, 1) * work.scale.exact
        weighted, highest, total = attend_8bit(work, q, queries.packed, ME, FORM)

    result = scale_rows(weighted, 1.0 / gl.where(total == 0, 1.0, total))
    if outputs.parts is not None and outputs.part >= 0:
        _store_part(outputs, result, highest + gl.log2(total), ME, FORM)
    elif outputs.out is not None:
        _store_result(outputs.out, result, index_pieces(outputs.staging, ME), places, FORM)
        if outputs.lse is not None:
            place = places.load(total.type.layout)
            gl.store(outputs.lse + place, log_sum_exp(highest, total, work.scale), mask=place >= 0)


@gluon.constexpr_function
def _vector_layout(width: int) -> gl.BlockedLayout:
    """Each thread moves 128 bits of a row."""
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])


@gluon.jit
def _my_rows(queries: Queries, LAYOUT: gl.constexpr, ME: gl.constexpr, FORM: gl.constexpr) -> tl.tuple:
    return query_rows(queries.sequence, queries.first_row + ME * ROWS + gl.arange(0, ROWS, LAYOUT), FORM)


@gluon.jit
def _load_queries(
    tiles: tl.tuple, q: tl.tensor, strides: tl.tuple, queries: Queries, ME: gl.constexpr, FORM: gl.constexpr
) -> tl.tensor:
    """Returns their scales, if the tiles are of INT8."""
    PIECES: gl.constexpr = FORM.pieces
    sequence, scales = queries.sequence, 1.0
    for i in gl.static_range(len(PIECES)):
        token, head, exists = _my_rows(queries, gl.SliceLayout(1, _vector_layout(PIECES[i][2])), ME, FORM)
        token += sequence.first_query
        rows = q + head_offsets(strides, sequence.sample, token[:, None], head[:, None], FORM.align)
        channel = gl.arange(0, PIECES[i][2], gl.SliceLayout(0, _vector_layout(PIECES[i][2])))[None, :]
        values = gl.load(rows + PIECES[i][0] + channel, mask=exists[:, None] & (channel < PIECES[i][1]), other=0.0)
        if FORM.past is not None:
            rounded, scales = quantize_rows((values.to(gl.float32),), "int8")
            values = rounded[0]
        tiles[i].store(-values if FORM.negate else values)
    return scales


@gluon.jit
def _store_result(out: tl.tensor, result: tl.tuple, tiles: tl.tuple, places: tl.tensor, FORM: gl.constexpr) -> None:
    """By way of shared memory, for 128-bit stores."""
    PIECES: gl.constexpr = FORM.pieces
    _barrier()
    for i in gl.static_range(len(PIECES)):
        tiles[i].store(result[i].to(tiles[i].dtype))
    _barrier()
    for i in gl.static_range(len(PIECES)):
        place = places.load(gl.SliceLayout(1, _vector_layout(PIECES[i][2])))[:, None]
        channel = gl.arange(0, PIECES[i][2], gl.SliceLayout(0, _vector_layout(PIECES[i][2])))[None, :]
        exists = (place >= 0) & (channel < PIECES[i][1])
        values = tiles[i].load(_vector_layout(PIECES[i][2]))
        gl.store(out + place * FORM.head_dim + PIECES[i][0] + channel, values, mask=exists)


@gluon.jit
def _store_part(outputs: Outputs, result: tl.tuple, log_total: tl.tensor, ME: gl.constexpr, FORM: gl.constexpr) -> None:
    PIECES: gl.constexpr = FORM.pieces
    parts = outputs.parts + outputs.part.to(gl.int64) * (FORM.queries * (FORM.head_dim + 1))
    for i in gl.static_range(len(PIECES)):
        row = ME * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, result[i].type.layout))[:, None]
        channel = gl.arange(0, PIECES[i][2], gl.SliceLayout(0, result[i].type.layout))[None, :]
        gl.store(parts + row * FORM.head_dim + PIECES[i][0] + channel, result[i], mask=channel < PIECES[i][1])
    gl.store(parts + FORM.queries * FORM.head_dim + ME * ROWS + gl.arange(0, ROWS, log_total.type.layout), log_total)


def plan_attention(call: AttentionCall) -> Plan:
    if call.quant is not None:
        return plan_packed(call, torch.float8_e4m3fn, plan_attention)
    target = current_target(call.q.device)
    in_8_bits = {"past": "packed", "headroom": 8} if isinstance(call, PackedCall) else {}  # to use FP8's range
    tile, sizes = hopper_tile(call, target), AttentionTile(CONSUMERS.value * ROWS.value, KEYS.value, warps=4, stages=1)
    general = shared_arguments(call, sizes, target)
    schedule = {"take_turns": tile.take_turns, "overlapped": tile.overlap, "emulated": tile.emulated}
    arguments = {name: general[name] for name in attention_hopper_kernel.arg_names if name in general} | {
        "warps": sizes.warps,  # those of the first consumer, to which the others are added
        "registers": _REGISTERS,
        "describe": _describer(call, general["PIECES"]),
        "FORM": general["FORM"]._replace(bounded=call.is_bounded, **schedule, **in_8_bits),
        "SLOTS": tile.stages,
    }
    return plan_forward(attention_hopper_kernel, call, arguments, target.processors)


def _describer(call: AttentionCall, pieces: Pieces) -> Callable[..., tuple[Any, ...]]:
    own = [(x if x.dim() == 4 else x[None]).transpose(1, 2) for x in (call.k, call.v)]
    held = (call.ring_k, call.ring_v) if isinstance(call, RingCall) else (None, None)
    of_k, of_v, of_ring_k, of_ring_v = (producer.describer(x, pieces) for x in (*own, *held))

    def describe(inputs: Inputs, storage: Storage | None, *others: Any) -> tuple[Any, ...]:
        ring_k, ring_v = storage[:2] if isinstance(storage, Storage) else (None, None)
        return *of_k(inputs.k), *of_v(inputs.v), *of_ring_k(ring_k), *of_ring_v(ring_v)

    return describe


def compile_sample(device: torch.device) -> None:
    """Compile a small call for this GPU, and launch nothing."""

    def compile_instead(launch: Launch, run: Runner) -> Runner:
        return lambda *tensors: launch.compile(tensors)

    hooks = {Launch: (compile_instead,)}  # and no others, so that no tool sees this call
    with torch.cuda.device(device), _torch.outside_dispatch_modes(), replanning(target=TARGETS["sm_90"], hooks=hooks):
        x = torch.empty(1, 1, 1, 64, dtype=torch.bfloat16, device="meta")
        call = DenseCall(x, x, x, None, None, False, False, None)
        plan_attention(call)(call)
