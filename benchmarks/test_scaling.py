"""Ten times the tokens, frames, images or streams: the time is shown as a ratio, and the memory is checked."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from kinetrope.bench.cases import CASES
from kinetrope.bench.model_cases import MODEL_CASES
from kinetrope.bench.workloads.problem import Filler

BY_ID = {case.id: case for case in (*CASES, *MODEL_CASES)}

# A case, and the size that grows. A tuple of images or spans is repeated.
JOBS = [
    ("rope:navit", "tokens"),
    ("residual_adaln:navit", "tokens"),
    ("varlen_attention:navit/window", "lengths"),
    ("ring_attention:waypoint/360p", "streams"),
    ("ring_attention:waypoint/360p", "clock"),
    ("ring_append:waypoint", "frames"),
    ("pixel_shuffle_downsample:smolvlm", "grids"),
    ("token_confidence:llada2", "tokens"),
    ("grouped_linear:llada2/down", "rows"),
    ("step:waypoint/360p", "worlds"),
    ("encode:navit/mixed", "images"),
    ("encode:navit/mixed", "frames"),
]
each_job = pytest.mark.parametrize(("name", "size"), JOBS)


def job(name, size, times):
    case = BY_ID[name]
    usual = case.medium if case in CASES else case.small
    problem = replace(usual, **{size: times * getattr(usual, size)}).build(Filler(torch.device("cpu"), torch.float32))
    return torch.no_grad()(partial(problem.op, *problem.inputs))


def allocated(call):
    """Every byte asked for, which bounds the peak and follows the work too."""
    call()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        call()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profiled.events())


@each_job
def test_memory(name, size):
    usual, tenfold = (allocated(job(name, size, times)) for times in (1, 10))
    assert 0 < tenfold <= 10 * usual


@each_job
@pytest.mark.parametrize("times", [1, 10])
def test_time(benchmark, name, size, times):
    benchmark.group = f"{name}, ten times the {size}"
    benchmark.pedantic(job(name, size, times), rounds=5, warmup_rounds=1)
