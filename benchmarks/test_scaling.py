"""Ten times the tokens, frames, images or streams: the time is shown as a ratio, and the memory is checked."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from kinetrope.bench.models import MODEL_CASES
from kinetrope.verify.cases import CASES
from kinetrope.verify.problem import Filler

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
    ("block:dreamzero", "width"),
    ("generate:llada2/narrow", "prompt"),
]
# Each pass attends to all the tokens before it, so the work outgrows the length. Only the peak must not.
GENERATION = ("generate:llada2/narrow", "new_tokens")


def job(name, size, times):
    case = BY_ID[name]
    usual = case.medium if case in CASES else case.small
    problem = replace(usual, **{size: times * getattr(usual, size)}).build(Filler(torch.device("cpu"), torch.float32))
    return torch.no_grad()(partial(problem.op, *problem.inputs))


def allocations(call):
    """The bytes taken and, as negative numbers, given back, in order."""
    call()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        call()
    events = sorted(profiled.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return [event.nbytes() for event in events if event.name() == "[memory]"]


@pytest.mark.parametrize(("name", "size"), JOBS)
def test_all_bytes_asked_for(name, size):
    """They bound the peak, and follow the work too."""
    usual, tenfold = (sum(max(taken, 0) for taken in allocations(job(name, size, times))) for times in (1, 10))
    assert tenfold <= 10 * usual
    assert tenfold > 0 or name.startswith("ring_append")  # which writes in place


def test_peak_of_a_generation():
    usual, tenfold = (max(accumulate(allocations(job(*GENERATION, times)))) for times in (1, 10))
    assert 0 < tenfold <= 10 * usual


@pytest.mark.parametrize(("name", "size"), [*JOBS, GENERATION])
@pytest.mark.parametrize("times", [1, 10])
def test_time(benchmark, name, size, times):
    benchmark.group = f"{name}, ten times the {size}"
    benchmark.pedantic(job(name, size, times), rounds=5, warmup_rounds=1)
