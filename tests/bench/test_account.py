"""Where a model's step goes, counted and timed."""

import json

import pytest
import torch
import torch.nn.functional as F

from kinetrope import ops
from kinetrope.bench import results
from kinetrope.bench.account import ATTENTION, PRODUCTS, REST, UNTIL_FRAMES, Tally, count_parts, replays
from kinetrope.bench.measure import measure
from kinetrope.bench.models import MODEL_CASES
from kinetrope.bench.problem import Benchmark
from kinetrope.cli import main
from kinetrope.cli.kernels.bench_report import print_results
from kinetrope.verify.machine import describe
from kinetrope.verify.problem import Case, Filler, Workload
from tests.ops.support import H100

BY_ID, CPU = {case.id: case for case in MODEL_CASES}, torch.device("cpu")


class Layer(Workload):
    shape = ""

    def build(self, fill):
        def step(x, weight):
            q = F.linear(ops.adaln(x), weight).view(1, 8, 2, 16)
            return F.scaled_dot_product_attention(q, q, q) + ops.attention(q, q, q, causal_block=1)

        return Benchmark((fill.normal(8, 64), fill.normal(32, 64)), step, step, 0)


def test_a_small_layer_is_counted_as_by_hand():
    x, weight, q = 2 * 8 * 64, 2 * 32 * 64, 2 * 8 * 32
    assert count_parts(Layer(), torch.bfloat16, H100) == {
        PRODUCTS: Tally(1, x + weight + q, 2 * 8 * 64 * 32),
        ATTENTION: Tally(2, 8 * q, 4 * 8 * 32 * (2 + 8)),
        REST: Tally(2, 2 * x + 3 * q, 0),
    }


@pytest.mark.parametrize(("name", "most"), [("step:waypoint/720p", 1400), ("pass:llada2/mini", 330)])
def test_launches(name, most):
    workload = BY_ID[name].real
    counts = count_parts(workload, torch.bfloat16, H100).values()
    assert 0.9 * most < sum(count.launches for count in counts) <= most
    flops = workload.build(Filler(torch.device("meta"), torch.bfloat16)).flops
    assert sum(count.flops for count in counts) == pytest.approx(flops, rel=0.02)


def test_a_replay_repeats_only_its_own_part():
    found = replays(Layer().build(Filler(CPU, torch.float32)), CPU)
    for part, expected in ((PRODUCTS, {"aten::linear": 1}), (ATTENTION, {"aten::scaled_dot_product_attention": 2})):
        with torch.profiler.profile() as profile:
            found[part]()
        watched = ("aten::linear", "aten::scaled_dot_product_attention")
        assert {each.key: each.count for each in profile.key_averages() if each.key in watched} == expected


def test_a_replay_tells_apart_calls_whose_tensors_are_given_by_name():
    def step(q, *keys):
        return [F.scaled_dot_product_attention(query=q, key=k, value=k) for k in keys]

    found = replays(Benchmark(tuple(torch.randn(1, 1, tokens, 8) for tokens in (2, 3, 5)), step, step, 0), CPU)
    with torch.profiler.profile(record_shapes=True) as profile:
        found[ATTENTION]()
    calls = [each for each in profile.events() if each.name == "aten::scaled_dot_product_attention"]
    assert [each.input_shapes[1][2] for each in calls] == [3, 5]


def test_bench_stores_and_prints_the_parts(tmp_path, capsys):
    small = BY_ID["step:waypoint/720p"].small
    result = measure(Case("step", "waypoint", small, small, small), torch.float32, CPU, [])
    assert set(result.parts) == {PRODUCTS, ATTENTION, UNTIL_FRAMES}
    results.Results(describe(), [result]).save(tmp_path / "run.json")
    print_results(loaded := results.load(tmp_path / "run.json"))
    assert loaded.cases == [result]
    assert UNTIL_FRAMES in capsys.readouterr().out


def test_inspect_says_that_they_are_counts(capsys):
    def run(*more):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["inspect", "--models", "--shapes", "llada2/mini,llada2/narrow,smolvlm", *more])
        return capsys.readouterr().out

    assert "counts and not times" in run()
    assert ["absent" in case for case in json.loads(run("--json"))["cases"]] == [True, False, True]
