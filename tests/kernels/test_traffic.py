"""Bytes moved, from traced runs at the models' real widths."""

import pytest
import torch

from kinetrope.bench.cases import CASES
from kinetrope.bench.inspection import trace_bytes
from kinetrope.bench.workloads.confidence import Confidence
from kinetrope.bench.workloads.ring import RingAttention
from kinetrope.kernels.runtime.targets import TARGETS

STREAMING = [case for case in CASES if not case.op.endswith(("attention", "append", "confidence", "linear"))]


def traced(workload):
    return trace_bytes(workload, torch.bfloat16, TARGETS["sm_90"])


@pytest.mark.parametrize("case", STREAMING, ids=lambda case: case.id)
def test_each_activation_is_read_once_and_written_once(case):
    found = traced(case.small)
    assert len({each.kernel for each in found.arguments}) == 1
    inputs = [each for each in found.arguments if each.argument in ("source", "branch", "q", "k")]
    outputs = [each for each in found.arguments if each.argument.startswith("out")]
    assert inputs and outputs
    assert all((each.read, each.distinct_read, each.written) == (each.size, each.size, 0) for each in inputs)
    assert all((each.written, each.distinct_written, each.read) == (each.size, each.size, 0) for each in outputs)
    assert all(each.written == 0 for each in found.arguments if each not in outputs)


def test_the_logits_are_read_once_and_little_else_moves():
    found = traced(Confidence(2, 157184))
    (logits,) = (each for each in found.arguments if each.argument == "source")
    assert logits.read == logits.distinct_read == logits.size == 2 * 157184 * 2
    assert found.requested < 1.01 * found.least


@pytest.mark.parametrize("clock", [0, 2, 9, 16, 23, 40])
def test_attention_reads_only_visible_frames_and_once_for_grouped_heads(clock):
    workload = RingAttention(12, 10, 2, 64, clock=clock, sink=1, dilation=2, frames=1, group=4)
    read = {each.argument: each.read for each in traced(workload).arguments if each.kernel == "attention_kernel"}
    frame_bytes = 10 * 2 * 64 * 2
    assert read["ring_k"] == read["ring_v"] == len(workload.visible) * frame_bytes
    assert read["k"] == read["v"] == frame_bytes
