"""Real gloo processes, on the loopback interface, give the one-process result."""

import json
import os
import runpy
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from kinetrope.models import CausalWan, CausalWanConfig, NaViT, NaViTConfig, Waypoint
from kinetrope.models.causal_wan.releases import RELEASES, WAN_1_3B
from kinetrope.models.navit.config import hub_names
from kinetrope.models.parallel import shard
from tests.models import parallel_ranks
from tests.models.causal_wan import published, tiny
from tests.models.navit.test_navit_loading import as_vllm
from tests.test_docs import blocks

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "dreamzero_sharded.py"
SECONDS = 400
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TORCHRUN = ["-m", "torch.distributed.run", *LOOPBACK, "--nproc-per-node=2"]
RESULTS = [
    "wan_calls",
    "wan_loop",
    "wan_with_an_odd_mlp",
    "navit",
    "navit_with_fused_weights",
    "navit_with_an_odd_mlp",
    "inputs_that_require_grad",
    "on_the_kernels",
    "compiled",
]


def run_all(commands, logs):
    """Waits for all of them, or for the first to fail. Returns the exit status and output of each."""
    processes, deadline = [], time.monotonic() + SECONDS
    with ExitStack() as stack:
        for i, command in enumerate(commands):
            log = stack.enter_context((logs / f"{i}.log").open("w"))
            process = subprocess.Popen([sys.executable, *map(str, command)], env=ENVIRONMENT, stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)  # which torchrun passes on to its workers
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            assert time.monotonic() < deadline, f"still running after {SECONDS} s"
            time.sleep(0.05)
    return [(process.returncode, (logs / f"{i}.log").read_text()) for i, process in enumerate(processes)]


def run_ranks(folder, results, ranks, names, worker=parallel_ranks.__file__):
    ended = run_all([[worker, folder, results, rank, ranks, *names] for rank in range(ranks)], results)
    assert not any(code for code, _ in ended), "\n".join(output for _, output in ended)
    return [torch.load(results / f"{rank}.pt", weights_only=True) for rank in range(ranks)]


def torchrun(logs, *arguments):
    return run_all([[*TORCHRUN, *arguments]], logs)[0]


def assert_one_process_result(folder, found, name):
    assert_close(found[0][name], parallel_ranks.run(name, folder, None), atol=1e-4, rtol=0)
    for other in found[1:]:
        assert_close(other[name], found[0][name], atol=0, rtol=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    torch.manual_seed(0)
    for name in ("wan", "five-heads", "navit", "navit-vllm"):
        (root / name).mkdir()
    for name, sizes in (("wan", parallel_ranks.WAN), ("five-heads", {**tiny.SIZES, "dim": 40, "num_heads": 5})):
        published.save(root / name, sizes, published.random_weights(CausalWanConfig(**{"model_type": "t2v", **sizes})))

    tower = NaViT(NaViTConfig(**parallel_ranks.NAVIT, projector_hidden_size=18, text_hidden_size=8, projection=True))
    hub = {
        part: rows.clone()
        for name, weight in tower.state_dict().items()
        for part, rows in zip(hub_names(name), weight.chunk(len(hub_names(name))), strict=True)
    }
    vllm = as_vllm(hub, "vision_model", "encoder.layers", "out_proj", "vision_model.adapter")
    config = {"vision_config": parallel_ranks.NAVIT, "projector_hidden_size": 18, "text_config": {"hidden_size": 8}}
    for name, tensors in (("navit", hub), ("navit-vllm", vllm)):
        (root / name / "config.json").write_text(json.dumps({"model_type": "muse_spark", **config}))
        save_file(tensors, root / name / "model.safetensors")
    return root


@pytest.fixture(scope="module")
def two_ranks(folder, tmp_path_factory):
    # The refusals come first, so that all the rest shows that they left the ranks in step.
    return run_ranks(folder, tmp_path_factory.mktemp("ranks"), 2, ["refusals", "costs", *RESULTS])


@pytest.mark.slow
@pytest.mark.parametrize("name", RESULTS)
def test_two_processes_give_the_result_of_one(folder, two_ranks, name):
    assert_one_process_result(folder, two_ranks, name)


@pytest.mark.slow
def test_every_rank_refuses_what_cannot_be_split(two_ranks):
    heads = "the number of ranks must divide the model's 5 heads (1, 5), got 2"
    expected = [heads, heads, "already sharded", "state must come", "conditioning must come", "a CausalWan or a NaViT"]
    for found in two_ranks:
        for message, part in zip(found["refusals"], expected, strict=True):
            assert part in message


@pytest.mark.slow
def test_a_rank_reads_and_holds_only_its_share(folder, two_ranks):
    whole = CausalWan.from_pretrained(folder / "wan")
    by_outputs = {"q", "k", "v", "k_img", "v_img", "norm_q", "norm_k", "norm_k_img", "ffn.0", "proj.1"}
    by_outputs |= {"q_proj", "k_proj", "v_proj", "fc1"}
    by_inputs = {"o", "ffn.2", "proj.3", "attn.proj", "fc2"}
    endings = tuple(
        [f".{layer}.weight" for layer in by_outputs | by_inputs] + [f".{layer}.bias" for layer in by_outputs]
    )
    sizes = {name: weight.nbytes // (2 if name.endswith(endings) else 1) for name, weight in whole.state_dict().items()}
    for found in (rank["costs"] for rank in two_ranks):
        assert found["read whole"] and [name for name in found["read whole"] if name.endswith(endings)] == []
        assert found["held"] == sizes
        assert found["cache"] == whole.new_state().nbytes // 2


@pytest.mark.slow
def test_one_all_reduce_serves_the_norms_of_q_and_k(two_ranks):
    layers, tokens, width = parallel_ranks.WAN["num_layers"], 2 * 6 + 4 + 2, parallel_ranks.WAN["dim"]
    expected = {(2, 1, tokens): layers, (1, 1, tokens): layers, (1, tokens, width): 3 * layers}
    assert [rank["costs"]["sent"] for rank in two_ranks] == [expected] * 2


def test_a_mesh_must_be_a_mesh(folder):
    for call in (lambda: shard(tiny.model(), 2), lambda: NaViT.from_pretrained(folder / "navit", mesh=2)):
        with pytest.raises(TypeError, match="mesh must be a DeviceMesh"):
            call()


@pytest.mark.thorough
def test_three_ranks(folder, tmp_path):
    names = ["wan_calls", "navit"]
    found = run_ranks(folder, tmp_path, 3, names)
    for name in names:
        assert_one_process_result(folder, found, name)


@pytest.mark.parametrize(("gpus", "status", "message"), [(1, 2, "at most this machine's 1 GPUs, got 2"), (2, 130, "")])
def test_the_example_with_too_few_gpus_and_under_ctrl_c(monkeypatch, capsys, gpus, status, message):
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, "2")
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE)])
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr("torch.distributed.device_mesh.init_device_mesh", Mock())
    monkeypatch.setattr("torch.distributed.destroy_process_group", Mock())
    monkeypatch.setattr(CausalWan, "from_pretrained", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises((SystemExit, KeyboardInterrupt)) as ended:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert ended.value.args == (status,) and message in capsys.readouterr().err


@pytest.mark.slow
def test_the_example_under_torchrun(folder, tmp_path):
    code, output = torchrun(tmp_path, EXAMPLE, folder / "wan", "--latent-size", *tiny.FRAME, "--steps", 2)
    assert code == 0, output
    assert output.count("actions [1, 4, 3]") == 2


@pytest.mark.slow
def test_the_manual_under_torchrun(folder, tmp_path):
    script = "\n".join(blocks("docs/guides/several-gpus.md", "python"))
    for name, local in (("GEAR-Dreams/DreamZero-DROID", "wan"), ("meta-models/Muse-Glimmer-30B", "navit")):
        script = script.replace(name, str(folder / local))
    (tmp_path / "manual.py").write_text(script)
    code, output = torchrun(tmp_path, tmp_path / "manual.py")
    assert code == 0, output


def table_of_split_tokens():
    for name, model, streams, tokens, counts in (
        (
            "LongLive",
            CausalWan(replace(WAN_1_3B, video=RELEASES["longlive"].settings), device="meta"),
            1,
            4680,
            (1, 2, 4),
        ),
        ("Self-Forcing", CausalWan(WAN_1_3B, device="meta"), 1, 4680, (1, 2, 4)),
        ("Waypoint at 720p", Waypoint(device="meta"), 1, 512, (1, 2, 4)),
        ("DreamZero-DROID", CausalWan(device="meta"), 2, 1785, (1, 2, 8)),
    ):
        state = model.bfloat16().new_state(streams)
        weights, ring = sum(weight.nbytes for weight in model.state_dict().values()), state.rings[0]
        width = model.config.d_model if isinstance(model, Waypoint) else model.config.dim
        token_bytes = 2 * len(state.rings) * streams * (2 * width + 2 * ring.kv_heads * ring.head_dim)
        for ranks in counts:
            sent = -(-tokens // ranks) * token_bytes * (ranks - 1) / ranks
            sizes = f"{weights / 2**30:.1f} GiB | {state.nbytes / ranks / 2**30:.2f} GiB | {sent / 2**20:,.0f} MiB"
            yield f"| {name * (ranks == 1)} | {ranks} | {sizes} |".replace("|  |", "| |")


def test_the_manuals_sizes_follow_from_the_shapes():
    assert "\n".join(table_of_split_tokens()) in (ROOT / "docs/guides/several-gpus.md").read_text()
