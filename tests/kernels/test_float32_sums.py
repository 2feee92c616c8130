"""A compiled float32 product is one chain of FMAs, which the interpreter's BLAS hides."""

import re

import pytest
import torch

from kinetrope import backend, ops
from kinetrope.runtime.offline.binary import compiling
from kinetrope.runtime.targets import TARGETS

CALLS = {
    "grouped_linear": lambda x: ops.grouped_linear(x[0, :, 0], x[:, :, 0], x.new_empty(1, dtype=torch.int32)),
    "attention": lambda x: ops.attention(x, x, x),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_step_of_a_loop_starts_its_own_chain(name):
    with torch.device("meta"), backend("triton"), compiling(TARGETS["sm_90"]) as compiled:
        CALLS[name](torch.empty(1, 64, 1, 64))
    code = compiled[0].binary.asm["ttgir"]
    zeros = re.findall(r"(%\w+) = arith.constant dense<0.0+e\+00>", code)
    accumulators = re.findall(r"tt.dot %\S+, %\S+, (%\w+)", code)
    assert accumulators and set(accumulators) <= set(zeros)
