import json
from collections import Counter

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.testing import assert_close

from kinetrope import ops
from kinetrope.integrations.adaln_cache import AdaLNCache, AdaLNSchedule, AdaLNSidecar
from kinetrope.integrations.adaln_cache.layout import native_name
from kinetrope.integrations.adaln_cache.tables import environment
from tests.integrations.adaln_cache import tiny

pytestmark = pytest.mark.golden

HERE = environment(torch.device("cpu"))


@pytest.fixture(scope="module")
def folder(golden_root):
    return golden_root / "adaln-cache"


@pytest.fixture(scope="module")
def config(folder):
    return json.loads((folder / "config.json").read_bytes())


@pytest.fixture(scope="module")
def case(folder):
    return load_file(folder / "case.safetensors")


@pytest.fixture(scope="module")
def sidecar(folder, tmp_path_factory):
    """Upstream's, under this machine's `math`, which no digest covers."""
    path = tmp_path_factory.mktemp("golden") / "sidecar"
    tiny.rewrite(folder / "sidecar.safetensors", path, lambda manifest: manifest.update(math=HERE))
    return AdaLNSidecar(path).load(folder)


def test_adaln_cache_plans_are_exact(folder):
    cases = json.loads((folder / "plans.json").read_bytes())
    assert cases
    for each in cases:
        assert [list(plan) for plan in AdaLNSchedule(**each["contract"]).plans()] == each["plans"], each["contract"]


def test_adaln_cache_opens_and_verifies_upstreams_sidecar(folder, config):
    sidecar = AdaLNSidecar(folder / "sidecar.safetensors", config=config)
    sidecar._check_weights(folder, None)
    if sidecar.manifest["math"] == HERE:
        assert sidecar.load(folder).lookup(torch.tensor(sidecar.schedule.plans()[0]))
    else:
        with pytest.raises(ValueError, match="another numerical environment"):
            sidecar.load(folder)


def test_adaln_cache_rebuilds_upstreams_sidecar(folder, sidecar, tmp_path):
    paths = tmp_path / "ours", folder / "sidecar.safetensors"
    AdaLNSidecar.build(folder, paths[0], sidecar.schedule)
    ours, theirs = (safe_open(path, "pt").metadata() for path in paths)
    built, stored = (json.loads(metadata["manifest"]) for metadata in (ours, theirs))
    # The text is upstream's to the byte, but for what depends on the machine.
    for name in ("time_embeddings", "block_params", "final_params"):
        ours["manifest"] = ours["manifest"].replace(built["payload"][name], stored["payload"][name])
    ours["manifest"] = ours["manifest"].replace(built["math"]["torch"], stored["math"]["torch"])
    assert ours == theirs

    ours, theirs = map(load_file, paths)
    assert_close(ours["time_embeddings"], theirs["time_embeddings"], atol=1e-5, rtol=0)
    for name in ("block_params", "final_params"):
        assert_close(ours[name], theirs[name], atol=2**-6, rtol=2**-6)


def test_adaln_cache_lookup(sidecar, case):
    timesteps, inverse = case["token_timesteps"].unique(return_inverse=True)
    assert tuple(timesteps.tolist()) == sidecar.schedule.plans()[int(case["step"])]
    assert timesteps.equal(case["unique_timesteps"]) and inverse.equal(case["inverse_indices"])
    blocks, final = sidecar.lookup(timesteps)
    assert torch.stack([torch.stack(tables) for tables in blocks]).equal(case["block_tables"])
    assert torch.stack(final).equal(case["final_table"])


@torch.no_grad()
def test_adaln_cache_memo_serves_upstreams_rows(folder, sidecar, case):
    tensors = load_file(folder / "model.safetensors")
    model, cache = tiny.Native({name: tensors[name] for name in tensors if native_name(name)}), AdaLNCache()
    assert_close(model.embed(case["unique_timesteps"].tolist()), case["time_embedding"], atol=1e-5, rtol=0)
    cache.use_sidecar(sidecar.path, model)
    cache.prepare(case["time_embedding"])
    for layer, tables in enumerate(case["block_tables"]):
        name = f"blocks.{layer}.adaln_proj.linear"
        rows = cache.project(name, model.get_submodule(name), case["time_embedding"], pytest.fail)
        assert rows.view(-1, 6, tables.shape[-1]).transpose(0, 1).equal(tables)


def test_adaln_cache_block_maths(folder, config, sidecar, case, backend, request):
    weights, (blocks, final) = load_file(folder / "model.safetensors"), sidecar.lookup(case["unique_timesteps"])
    x, index = case["x"].float(), 3 * case["inverse_indices"] + case["token_tags"].clamp(min=0)
    assert index.equal(case["row_indices"])

    def norm(name, eps="norm_eps"):
        return {"norm": "rms", "weight": weights[f"{name}.weight"], "eps": config[eps]}

    def close(got, name):
        assert_close(got, case[name], atol=1e-4, rtol=0)

    for i, (shift, scale, gate, mlp_shift, mlp_scale, mlp_gate) in enumerate(blocks):
        close(ops.adaln(x, scale, shift, index=index, **norm(f"blocks.{i}.norm1")), f"block.{i}.attn_in")
        attended = case[f"block.{i}.attn_out"].float()
        x, y = ops.residual_adaln(x, attended, gate, mlp_scale, mlp_shift, index=index, **norm(f"blocks.{i}.norm2"))
        close(y, f"block.{i}.mlp_in")
        x = ops.gated_residual(x, case[f"block.{i}.mlp_out"].float(), mlp_gate, index=index)
        close(x, f"block.{i}.x_out")
    shift, scale = final
    close(
        ops.adaln(x, scale, shift, index=case["inverse_indices"], **norm("final_layer.norm", "final_norm_eps")),
        "final_out",
    )
    if backend == "triton":
        launched = Counter(launch.name for launch in request.getfixturevalue("launches"))
        assert launched.total() == 3 * config["num_layers"] + 1 and launched["adaln_kernel"]
