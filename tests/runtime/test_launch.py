"""The path of a GPU launch, up to the driver's call."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from kinetrope import ops
from kinetrope.bench.timing import stubbed_launches
from kinetrope.kernels.attention.forward import attention_kernel
from kinetrope.kernels.rope.forward import rope_kernel
from kinetrope.runtime.targets import target_of
from kinetrope.verify.cases import select
from kinetrope.verify.problem import Filler


def described(arguments):
    """The driver's arguments, but for the launch's own metadata."""
    grid, values = arguments[:3], arguments[9:]
    return [*grid, *((x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x for x in tree_leaves(values))]


@pytest.mark.parametrize(
    "case", select(["ring_attention", "rope", "ring_append"], ["dreamzero"]), ids=lambda case: case.id
)
def test_a_direct_launch_passes_what_the_jit_passes(case):
    problem = case.real.build(Filler(torch.device("meta"), torch.bfloat16))
    with stubbed_launches() as latest:
        problem.op(*problem.inputs)
        through_jit = described(latest)
        latest.clear()
        problem.op(*problem.inputs)
    assert len(through_jit) > 6
    assert described(latest) == through_jit


def test_a_misaligned_tensor_in_a_group_gets_a_binary_of_its_own(monkeypatch):
    asked, storage = [], torch.empty(64 + 8, dtype=torch.bfloat16)
    monkeypatch.setattr(attention_kernel, "run", lambda *args, **kwargs: asked.append(args) or MagicMock())
    aligned, misaligned = (storage[offset:][:64].view(1, 1, 1, 64) for offset in (0, 1))
    with stubbed_launches():
        for v in (aligned, aligned, misaligned, aligned, misaligned):
            ops.attention(aligned, aligned, v)
    assert [inputs.v is misaligned for inputs, *_ in asked] == [False, True]


def test_the_jit_is_asked_once_for_each_alignment(monkeypatch):
    asked, run = [], rope_kernel.run
    monkeypatch.setattr(rope_kernel, "run", lambda *args, **kwargs: asked.append(run(*args, **kwargs)) or asked[-1])
    storage, table = torch.empty(4 * 64 + 8, dtype=torch.bfloat16), torch.empty(4, 32)
    with stubbed_launches() as latest:
        for offset in (0, 8, 1, 0, 3):
            ops.rope(storage[offset : offset + 256].view(4, 1, 64), None, table, table)
            assert latest[9].data_ptr() == storage[offset:].data_ptr()
    assert len(asked) == 2
    assert asked[0].hash != asked[1].hash


@pytest.mark.parametrize(
    ("capability", "name"),
    [
        ((8, 0), "sm_80"),
        ((8, 6), "sm_89"),
        ((9, 0), "sm_90"),
        ((10, 3), "sm_100"),
        ((12, 1), "sm_120"),
        ((13, 0), "sm_120"),
    ],
)
def test_a_card_takes_the_nearest_tiles_and_its_own_size(monkeypatch, capability, name):
    card = SimpleNamespace(major=capability[0], minor=capability[1], multi_processor_count=46, name="Card")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    target = target_of(torch.device("cuda", 0))
    assert (target.name, target.processors, target.gpu) == (name, 46, "Card")
