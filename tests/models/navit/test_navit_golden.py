import json
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from kinetrope.models import NaViT
from kinetrope.models.navit.encoder import cut_patches
from kinetrope.pipelines import NaViTPreprocessor

pytestmark = pytest.mark.golden


@pytest.fixture(scope="module")
def folder(golden_root):
    return golden_root / "navit"


@pytest.fixture(scope="module")
def case(folder):
    return load_file(folder / "case.safetensors")


@pytest.fixture(scope="module")
def visions(case):
    return [case[f"input.{i}"].float() for i in range(len(case["grid_thw"]))]


def close(got, expected):
    assert_close(got, expected, atol=1e-4, rtol=0)


def test_navit_tokens_and_every_stage(folder, case, visions, backend, request):
    model, seen = NaViT.from_pretrained(folder, projection=True), {}
    model.layers[0].register_forward_hook(
        lambda _, given, made: seen.update(embedded=given[0].h, layer0=made.h + made.branch)
    )
    model.adapter.register_forward_pre_hook(lambda _, given: seen.update(merged=given[0]))
    tokens, rows = model(visions), model.plan(visions).rows
    close(seen["embedded"][rows], case["embedded"])
    close(seen["layer0"][rows], case["layer0"])
    close(seen["merged"], case["merged"])
    close(tokens, case["tokens"])
    close(tokens, case["tokens_vllm_spark"])
    close(model.project(tokens), case["projected"])
    if backend == "triton":
        layers = json.loads((folder / "config.json").read_text())["vision_config"]["num_hidden_layers"]
        assert Counter(launch.name for launch in request.getfixturevalue("launches")) == {
            "adaln_kernel": 2 * layers + 3,
            "rope_kernel": layers,
            "attention_kernel": layers,
            "packed_shuffle_kernel": 1,
        }


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.thorough)], indirect=True)
def test_navit_in_raster_order(folder, case, visions, backend):
    model = NaViT.from_pretrained(folder, position_order="raster")
    plan = model.plan(visions)
    close(model._positions(plan)[plan.rows], case["pos_embed_raster"])
    close(model(visions), case["tokens_raster"])


def test_navit_plan(folder, case, visions):
    model = NaViT.from_pretrained(folder)
    plan = model.plan(visions)
    assert torch.equal(torch.tensor(plan.grids), case["grid_thw"])
    assert torch.equal(
        torch.cat([cut_patches(model.config, vision) for vision in visions]), case["pixel_values"].float()
    )
    assert torch.equal(plan.order, case["window_index"])
    for spans, expected in ((plan.segments, case["cu_seqlens"]), (plan.windows, case["cu_window_seqlens"])):
        assert torch.equal(spans.cu_seqlens, expected) and spans.max_seqlen == expected.diff().max()
    close(plan.cos[plan.rows], case["rope_cos"])
    close(plan.sin[plan.rows], case["rope_sin"])
    close(model._positions(plan)[plan.rows], case["pos_embed"])
    assert sum(model.config.count_tokens(vision.shape) for vision in visions) == len(case["tokens"])


def test_navit_target_sizes(case):
    sizes = [list(NaViTPreprocessor().target_size(*given)) for given in case["resize_in"].tolist()]
    assert sizes == case["resize_out"].tolist()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_navit_in_bfloat16_is_as_near_as_upstream(folder, case, visions, device):
    tokens = NaViT.from_pretrained(folder, device=device, dtype=torch.bfloat16)(visions)
    assert tokens.dtype == torch.bfloat16
    assert (tokens.cpu() - case["tokens"]).norm() <= 0.02 * case["tokens"].norm()
