"""A pass is one fixed piece of device work, and a step reads the device once."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from kinetrope.pipelines import LLaDA2
from kinetrope.pipelines.llada2.loop import Sampler
from kinetrope.pipelines.llada2.model import CachedPasses
from tests.models.llada2 import tiny
from tests.pipelines import fake_cuda

DECODINGS = [{}, {"editing_threshold": 0.05, "max_post_steps": 1}, {"do_sample": True, "top_k": 9, "top_p": 0.9}]


class Reads(TorchDispatchMode):
    """Lists what makes a GPU's host wait. Under it the ops, too, treat CPU tensors as unreadable."""

    def __init__(self):
        super().__init__()
        self.found = found = []

        class Methods(TorchFunctionMode):  # these take a CPU tensor's values without any operator
            def __torch_function__(self, func, types, args=(), kwargs=None):
                found.extend({getattr(func, "__name__", "")} & {"tolist", "numpy", "cpu"})
                return func(*args, **kwargs or {})

        self.methods = Methods()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if func is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on values
            waits = any(index is not None and index.dtype is torch.bool for index in args[1])
        if waits:
            self.found.append(str(func))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("decoding", DECODINGS)
def test_a_step_reads_the_device_once(decoding, cache):
    model = tiny.model()
    # Without inference mode, composite operators such as `item` are taken apart before they are seen.
    with pytest.MonkeyPatch.context() as patch, Reads() as reads, reads.methods:
        patch.setattr(CachedPasses, "__call__", CachedPasses.__call__.__wrapped__)
        _, records = tiny.generate(model, gen_length=4, steps=2, prefix_cache=cache, **decoding)
    assert records and reads.found == ["tolist"] * len(records)


def test_the_counter_sees_reads():
    x = torch.ones(2).long()
    with Reads() as reads, reads.methods:
        x[0].item(), x.bincount(), x[x > 0], x.cpu()
    assert len(reads.found) == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_real_size_runs_where_nothing_can_be_read(dtype):
    model = LLaDA2(replace(LLaDA2(device="meta").config, num_hidden_layers=2), device="meta", dtype=dtype)
    config = replace(tiny.SETTINGS, block_length=32, gen_length=64, **DECODINGS[2])
    run = model.start_generation(config, [0] * 100)
    for length in (128, 160):
        assert [x.shape for x in Sampler(config, None)(run(torch.zeros(length).long(), False))] == [(32,), (32,)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["grouped_mm", "grouped_linear"])
def test_two_graphs_serve_a_generation(monkeypatch, dtype):
    model = tiny.model(dtype)
    expected, _ = tiny.generate(model, steps=2)
    graphs = fake_cuda.install(monkeypatch)
    monkeypatch.setattr(LLaDA2, "_can_capture", lambda model: True)
    assert tiny.generate(model, steps=1, cuda_graphs=False) and not graphs
    tokens, records = tiny.generate(model, steps=2)
    assert tokens == expected
    assert [graph.replays for graph in graphs] == [len(records) - 2, 2]


def test_offload_is_never_captured():
    def on_a_gpu(gpu_experts):
        return SimpleNamespace(device=torch.device("cuda"), offload=tiny.model(gpu_experts=gpu_experts).offload)

    assert [LLaDA2._can_capture(on_a_gpu(n)) for n in (None, 8, 7)] == [True, True, False]


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.thorough)])
def test_a_pass_compiles_whole(dtype):
    model, ids = tiny.model(dtype, num_hidden_layers=1, first_k_dense_replace=0), tiny.ids(1, 8)
    states = [model.new_state(block_length=4, length=8) for _ in range(2)]
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with Reads():  # so that the ring's twin skips no work, as when compiled, and rounds alike
        expected = model(ids, state=states[1], commit=True, draft=1)
    assert_close(compiled(ids, state=states[0], commit=True, draft=1), expected)
    assert states[0].clock.tolist() == [1]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_real_graphs_give_what_eager_passes_give(backend, dtype):
    model = tiny.model(dtype, "cuda")
    assert tiny.generate(model)[0] == tiny.generate(model, cuda_graphs=False)[0]


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_experts", [None, 0, 5])
def test_a_gpu_gives_the_cpus_tokens(gpu_experts):
    cpu = LLaDA2.from_pretrained(tiny.CHECKPOINT)
    gpu = LLaDA2.from_pretrained(tiny.CHECKPOINT, device="cuda", dtype=torch.float32, gpu_experts=gpu_experts)
    assert tiny.generate(gpu, predictive_offload_enabled=True)[0] == tiny.generate(cpu)[0]
    assert gpu_experts is None or all(store.is_pinned() for store in gpu.layers[1].mlp.experts.host)
