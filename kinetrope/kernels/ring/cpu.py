"""Appending to a ring, whose storage `slots.py` describes. A decoding step would spend longer slicing it."""

from typing import Any

import torch
from torch import Tensor

from kinetrope.kernels.ring.call import AppendCall, Slots
from kinetrope.runtime import Plan, named_strides
from kinetrope.runtime.cpu.launch import prepare
from kinetrope.runtime.cpu.vectors import clamp, copy, load_index, store_index


def ring_append_streams(first: int, end: int, call: Any) -> None:
    """One thread takes a whole stream, so that it can advance the clock too."""
    sink, dilation, tokens, slots = call.sink, call.dilation, call.frame_tokens, call.sink + call.cycle
    for sample in range(first, end):
        stream = sample if call.stream_ids is None else load_index(call.stream_ids, sample)
        if not 0 <= stream < call.streams:
            continue
        now = clamp(load_index(call.clock, stream), 0, 2**62)
        for frame in range(now, now + call.frames):
            if frame >= sink and frame % dilation:
                continue
            turn = frame // dilation - (sink + dilation - 1) // dilation
            slot = frame if frame < sink else sink + turn % call.cycle
            for token in range((frame - now) * tokens, (frame - now + 1) * tokens):
                for head in range(call.heads):
                    place = (((stream * call.heads + head) * slots + slot) * tokens + token % tokens) * call.width
                    k = sample * call.k_strides[0] + token * call.k_strides[1] + head * call.k_strides[2]
                    v = sample * call.v_strides[0] + token * call.v_strides[1] + head * call.v_strides[2]
                    copy(call.ring_k, place, call.k, k, call.width)
                    copy(call.ring_v, place, call.v, v, call.width)
        store_index(call.clock, stream, now + call.step)


def plan_append(call: AppendCall) -> Plan:
    samples, length, heads, head_dim = call.k.shape
    names, frames = ("k", "v", "ring_k", "ring_v", "clock", "stream_ids"), length // call.frame_tokens
    sizes = {"frames": frames, "step": frames * call.advance, "heads": heads, "width": head_dim}
    layouts = Slots.of(call)._asdict() | named_strides(3, k=call.k, v=call.v)
    launch = prepare(ring_append_streams, names, call.k, samples, **sizes, **layouts)

    def run(call: AppendCall) -> list[Tensor]:
        launch(call.k, call.v, call.ring_k, call.ring_v, call.clock, call.stream_ids)
        torch.autograd.graph.increment_version((call.ring_k, call.ring_v, call.clock))
        return []

    return run
