"""Recording a model's calls, and replaying them as cases."""

import json
import threading
from pathlib import Path

import pytest
import torch

import kinetrope
from kinetrope import ops
from kinetrope.bench.problem import benchmark_of
from kinetrope.models import Waypoint
from kinetrope.verify.accuracy import outputs_of
from kinetrope.verify.cases import CASES, first_of_each_op
from kinetrope.verify.check import check, verify_case
from kinetrope.verify.problem import Filler
from kinetrope.verify.recording import cases_of, load_cases
from tests.ops.calls import build, every_call

SAMPLE = Path(__file__).parents[1] / "samples" / "calls-v1.json"
CPU = torch.device("cpu")


def test_a_model_is_recorded_on_the_meta_device():
    model = Waypoint(device="meta", dtype=torch.bfloat16)
    noise, controls = torch.empty(1, 32, 32, 64, device="meta"), torch.empty(1, 259, device="meta")
    with kinetrope.record() as calls:
        model.generate(noise, controls, state=model.new_state())
    counts = {}
    for case in cases_of(calls):
        counts[case.op] = counts.get(case.op, 0) + case.count
        assert case.dtype is torch.bfloat16 and case.small.build(Filler(CPU, case.dtype)).least_bytes < 2**21
    assert (counts["ring_attention"], counts["ring_append"], counts["rope"]) == (5 * 24 - 1, 24, 5)


def test_calls_differ_by_layout_and_option_and_not_by_value_or_spelling():
    x = torch.randn(2, 4, 4)
    with kinetrope.record() as calls:
        ops.adaln(x), ops.adaln(x=2 * x, scale=None, norm="layer"), ops.adaln(x.mT), ops.adaln(x, norm="rms")
        with pytest.raises(ValueError):
            ops.adaln(x, norm="none")
        thread = threading.Thread(target=ops.adaln, args=[x])
        thread.start(), thread.join()
    ops.adaln(x)
    assert [(call["count"], call["arguments"]["x"]["stride"]) for call in calls] == [
        *((2, [16, 4, 1]), (1, [16, 1, 4]), (1, [16, 4, 1]))
    ]


def replayed(run, folder):
    with kinetrope.record() as calls:
        run()
    calls.save(folder / "calls.json")
    (case,) = load_cases(folder / "calls.json")
    return calls, case


@every_call
def test_a_call_comes_back_with_its_layout_and_verifies(name, tmp_path):
    calls, case = replayed(build(name, layout="fused").op, tmp_path)
    if not name.startswith("ring"):
        problem = case.real.build(Filler(CPU, case.dtype))
        again, _ = replayed(lambda: problem.op(*problem.inputs), tmp_path)
        assert list(again) == list(calls)
    assert {row.passed for row in verify_case(case, torch.bfloat16, CPU)} == {True}
    timed = benchmark_of(case.small.build(Filler(CPU, torch.float32)))
    found = outputs_of(timed.peers["eager"]()(*timed.inputs))
    torch.testing.assert_close(found, outputs_of(timed.op(*timed.inputs)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "known", [*first_of_each_op(CASES), *(case for case in CASES if case.id.endswith("int8"))], ids=str
)
def test_a_call_of_real_size_is_shrunk_for_the_interpreter(known, tmp_path):
    meta = Filler(torch.device("meta"), torch.bfloat16)
    problem = known.real.build(meta)
    _, case = replayed(lambda: problem.op(*problem.inputs), tmp_path)
    small = case.small.build(meta)
    assert small.least_bytes < problem.least_bytes
    if small.least_bytes < 2**19:
        with kinetrope.backend("torch"):
            assert check(case.small.build(Filler(CPU, torch.bfloat16))).accuracy.passed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_stored_format_opens_whole(tmp_path, encoding):
    (tmp_path / "calls.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert [(case.op, case.count) for case in load_cases(tmp_path / "calls.json")] == [
        *(("adaln", 2), ("rope", 1), ("varlen_attention", 1), ("ring_attention", 1))
    ]


@pytest.mark.parametrize(
    ("number", "change", "message"),
    [
        (2, {"cu_seqlens": {"shape": [10**5], "values": None}}, "with 6 tokens, the spans of cu_seqlens"),
        (2, {"cu_seqlens": {"values": [0] * 10**5}}, "with 6 tokens, the spans of cu_seqlens"),
        (3, {"k": {"shape": [2, 6 * 2**21, 2, 16]}}, "frames must be at most"),
        (3, {"ring": {"window": 2**20, "head_dim": 256, "frame_tokens": 6, "kv_heads": 64}}, "bytes of the ring"),
    ],
    ids=["claimed spans", "listed spans", "frames", "window"],
)
def test_a_size_that_the_call_does_not_bound_is_refused(tmp_path, number, change, message):
    content = json.loads(SAMPLE.read_text())
    for name, values in change.items():
        content["calls"][number]["arguments"][name].update(values)
    (tmp_path / "calls.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=f"call {number + 1} .*{message}"):
        load_cases(tmp_path / "calls.json")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "format version 2"),
        ("kinetrope-calls", "kinetrope-bench", "does not hold calls"),
        ('"adaln"', '"os.system"', "call 1 .*op must be one of"),
        ('"count": 2', '"count": -2', "count must be"),
        ('"rms"', '"other"', "call 1 .*norm must be"),
        ('"stride"', '"steps"', "call 1 .*has no 'stride'"),
        ("48,", "99999999999999,", "call 1 "),
        ("]\n}", "", "not valid JSON"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, old, new, message):
    assert old in SAMPLE.read_text()
    (tmp_path / "calls.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        load_cases(tmp_path / "calls.json")


def test_nothing_recorded_is_not_saved(tmp_path):
    with kinetrope.record() as calls, pytest.raises(ValueError, match="got 0"):
        calls.save(tmp_path / "calls.json")


def test_the_order_of_keys_means_nothing(tmp_path):
    sample = Path(__file__).parents[1] / "samples/calls-v1.json"
    (tmp_path / "sorted.json").write_text(json.dumps(json.loads(sample.read_text()), sort_keys=True))
    found, expected = ([case.real.shape for case in load_cases(path)] for path in (tmp_path / "sorted.json", sample))
    assert found == expected


@pytest.mark.parametrize("samples", [1, 3])
def test_a_mask_of_one_row_comes_back_hiding_keys(samples):
    x = torch.randn(samples, 40, 1, 8)
    with kinetrope.record() as calls:
        ops.attention(x, x, x, key_mask=(torch.arange(40) > 9).expand(samples, 40))
    (case,) = cases_of(calls)
    for workload in (case.real, case.small):
        assert not workload.build(Filler(torch.device("cpu"), torch.float32)).arguments["key_mask"].all(1).any()


def test_a_wide_bias_leaves_a_narrow_result_right():
    with kinetrope.record() as calls:
        ops.activation(torch.randn(3, 16, dtype=torch.bfloat16), "silu", bias=torch.randn(16))
    (case,) = cases_of(calls)
    assert [row.passed for row in verify_case(case, torch.bfloat16, torch.device("cpu"))] == [True]
