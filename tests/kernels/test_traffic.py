"""Bytes moved, from traced runs at the models' real widths."""

import pytest
import torch

from kinetrope.runtime.context import targeting
from kinetrope.runtime.offline.tracer import tracing
from kinetrope.runtime.targets import TARGETS
from kinetrope.verify.cases import CASES
from kinetrope.verify.cases.attention import SlidingWindow
from kinetrope.verify.cases.confidence import Confidence
from kinetrope.verify.cases.ring import RingAttention
from kinetrope.verify.inspection import trace_bytes
from kinetrope.verify.problem import Filler
from tests.kernels.families import EXPECTED

STREAMING = [case for case in CASES if EXPECTED[case.op].streams]


def traced(workload):
    return trace_bytes(workload, torch.bfloat16, TARGETS["sm_90"])


@pytest.mark.parametrize("case", STREAMING, ids=lambda case: case.id)
def test_each_activation_is_read_once_and_written_once(case):
    found = traced(case.small)
    assert len({each.kernel for each in found.arguments}) == 1
    inputs = [each for each in found.arguments if each.argument in ("source", "branch", "q", "k", "values")]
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


def test_a_window_reads_keys_in_proportion_to_its_size_and_not_to_the_length(launches):
    def rows_read(tokens, window):
        """For each tile of 128 tokens: k's forward and backward, and q's in the kernel that walks the queries."""
        problem = SlidingWindow(tokens, tokens, 1, 1, 16, causal_block=1, window=window, sink=4).build(
            Filler(torch.device("cpu"), torch.bfloat16)
        )
        with targeting(TARGETS["sm_90"]), tracing() as traffic:
            problem.op(*(x.requires_grad_() for x in problem.inputs)).sum().backward()
        read = {(each.kernel, each.argument): each.read for each in traffic}
        walked = ("attention_kernel", "k"), ("attention_q_gradient_kernel", "k"), ("attention_kv_gradient_kernel", "q")
        return [read[each] / (16 * 2) / (tokens / 128) for each in walked]

    for tokens, window in ((512, 64), (1536, 64), (1536, 256)):
        forward, for_q, for_kv = rows_read(tokens, window)
        assert window <= forward == for_q <= window + 128
        assert for_kv <= window + 3 * 128  # every query sees the first tile, which has the sinks
