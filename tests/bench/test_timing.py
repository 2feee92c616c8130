"""The timing logic, against clocks that the test controls."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from kinetrope.bench import timing
from kinetrope.bench.results import CaseResult, Ceilings, Results, Timing
from kinetrope.cli.kernels.bench_report import print_results
from kinetrope.verify.machine import Machine


class PretendGPU:
    """Work takes device time when it is run or replayed, and none while it is captured."""

    def __init__(self, monkeypatch):
        self.now, self.capturing, self.replayed, self.allocated = 0.0, None, [], 1000
        for name, value in {
            "CUDAGraph": self.new_graph,
            "graph": self.capture,
            "graph_pool_handle": object,
            "current_device": object,
            "Event": self.new_event,
            "synchronize": lambda: None,
            "reset_peak_memory_stats": lambda: None,
            "memory_allocated": lambda: 1000,
            "max_memory_allocated": lambda: 1512,
            "get_device_properties": lambda device: SimpleNamespace(L2_cache_size=50_000_000),
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr("kinetrope.pipelines.graphs._new_stream", object)

    def work(self, label, milliseconds):
        if self.capturing is not None:
            self.capturing.append((label, milliseconds))
        else:
            self.now += milliseconds

    def new_graph(self):
        def replay():
            self.replayed += [label for label, _ in graph.work]
            self.now += sum(milliseconds for _, milliseconds in graph.work)

        graph = SimpleNamespace(work=[], replay=replay)
        return graph

    @contextmanager
    def capture(self, graph, *pool_and_stream, capture_error_mode):
        self.capturing = graph.work
        yield
        self.capturing = None

    def new_event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None)
        event.record = lambda: setattr(event, "at", self.now)
        event.elapsed_time = lambda end: end.at - event.at
        return event


def test_graphs_give_the_time_of_one_call_over_rotating_inputs_in_interleaved_rounds(monkeypatch):
    gpu, cuda = PretendGPU(monkeypatch), torch.device("cuda")
    watches = {
        name: timing.stopwatch([lambda label=f"{name}{i}", cost=cost: gpu.work(label, cost) for i in range(5)], cuda)
        for name, cost in (("a", 0.25), ("b", 1.0))
    }
    timings = timing.race(watches)
    assert [(each.median_us, each.spread, each.peak_bytes) for each in timings.values()] == [
        (250, 0, 512),
        (1000, 0, 512),
    ]
    one_round = [f"{name}{i}" for name in "aabb" for i in range(5)]
    assert gpu.replayed[:40] == one_round * 2


def test_a_graph_keeps_its_inputs_alive(monkeypatch):
    PretendGPU(monkeypatch)
    cache = torch.ones(1)
    watch, alive = timing.stopwatch([cache.sum], torch.device("cuda")), weakref.ref(cache)
    del cache
    assert alive() is not None
    del watch
    assert alive() is None


@pytest.mark.parametrize("least_bytes", [300_000, 4_000_000, 49_000_000, 99_000_000])
def test_enough_inputs_rotate_to_flush_l2_twice(monkeypatch, least_bytes):
    PretendGPU(monkeypatch)
    assert timing.input_sets(least_bytes, torch.device("cuda")) * least_bytes > 100_000_000


def made_up(name, least_bytes=0, flops=0, **times):
    timings = {peer.replace("_", "-"): Timing(time, time, time, 9.0, 2**20) for peer, time in times.items()}
    return CaseResult(name, "bfloat16", "shape", "", least_bytes, flops, Ceilings(3000, 800), timings)


def test_rates_and_ceilings(capsys):
    cases = [
        made_up("rope:h3", 240_000_000, kinetrope=100, eager=800, compile=200),
        made_up("adaln:llada2", 1000, kinetrope=4, eager=8, compile=2),
        made_up("ring_attention:waypoint/720p", 1000, 40e9, kinetrope=100, eager=150, sdpa_cudnn=90, flex=140),
    ]
    results = Results(Machine("A card", True, "0", None, "0", "2", "3", "3"), cases)
    assert [case.ceiling_share for case in (cases[0], cases[2])] == pytest.approx([0.8, 0.5])
    print_results(results)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("2400 GB/s", "400 TFLOP/s", "9.00 µs", "1.0 MiB", "8.00×"))


def test_a_long_call_is_run_seven_times(monkeypatch):
    gpu, runs = PretendGPU(monkeypatch), []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: gpu.now / 1e3)

    def block():
        runs.append(gpu.capturing is None)
        gpu.work("block", 250)

    assert timing.race({"ours": timing.stopwatch([block], torch.device("cuda"))})["ours"].median_us == 250_000
    assert sum(runs) + len(gpu.replayed) == 7
