"""The transformer against outputs of the upstream engine."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.testing import assert_close

from kinetrope.models import TAEHV, Waypoint, residual
from kinetrope.pipelines import CtrlInput, WorldPool
from tests.models.waypoint import published

pytestmark = pytest.mark.golden

FLOAT32_ABSOLUTE, BFLOAT16_RELATIVE = 1e-4, 1.5e-2
THOROUGH = pytest.mark.thorough

# The backend, and how many frames to make: the interpreter takes seconds for each.
EXTENTS = pytest.mark.parametrize(
    ("backend", "frames"),
    [("torch", None), ("triton", 1), pytest.param("triton", None, marks=THOROUGH)],
    ids=["torch", "triton-first", "triton-whole"],
    indirect=["backend"],
)


@pytest.fixture(scope="module")
def folder(golden_root):
    return golden_root / "waypoint"


@pytest.fixture(scope="module")
def case(folder):
    return load_file(folder / "case.safetensors")


@pytest.fixture(scope="module")
def wide_folder(folder, case, tmp_path_factory):
    with safe_open(folder / "case.safetensors", "pt") as file:
        config = json.loads(file.metadata()["wide_config"])
    weights = published.waypoint_weights(config, int(case["wide.weight_seed"]))
    assert published.abs_sum(weights) == pytest.approx(case["wide.weight_abs_sum"].item(), rel=1e-12)
    return published.write_waypoint(tmp_path_factory.mktemp("wide"), config, weights)


def controls_of(case, prefix=""):
    return torch.cat([case[f"{prefix}{name}"].float() for name in ("mouse", "button", "scroll")], 1)


def commit_seed(model, case, state, stream_ids=None):
    idle = torch.zeros_like(controls_of(case)[:1], device=model.device)
    model(case["seed_latent"][None].to(model.device), 0.0, idle, state=state, stream_ids=stream_ids, commit=True)


def roll(model, case, frames, prefix=""):
    state = model.new_state()
    if not prefix:
        commit_seed(model, case, state)
    noise, controls = case[f"{prefix}noise"][:frames].to(model.device), controls_of(case, prefix).to(model.device)
    made = [model.generate(noise[i, None], controls[i, None], state=state) for i in range(len(noise))]
    return torch.cat(made).cpu()


def assert_matches(latents, expected):
    if latents.dtype is torch.float32:
        assert_close(latents, expected, rtol=0, atol=FLOAT32_ABSOLUTE)
    else:
        errors = (latents.float() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
        assert errors.max() <= BFLOAT16_RELATIVE


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=THOROUGH)], indirect=True)
@pytest.mark.parametrize(
    ("expected", "dtype"), [("latents", torch.float32), ("latents_served", torch.bfloat16)], ids=["exact", "bfloat16"]
)
def test_waypoint_rollout(backend, expected, dtype, folder, case):
    """The served latents in float32 are those of the worlds started at different times, below."""
    options = {"exact_constants": True} if expected == "latents" else {}
    latents = roll(Waypoint.from_pretrained(folder, dtype=dtype, **options), case, None)
    assert_matches(latents, case[expected])


@EXTENTS
def test_waypoint_wide_rollout(backend, frames, wide_folder, case):
    latents = roll(Waypoint.from_pretrained(wide_folder), case, frames, "wide.")
    assert_matches(latents, case["wide.latents_served"][:frames])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_waypoint_rollouts_on_a_gpu(backend, dtype, folder, wide_folder, case):
    for source, prefix in ((folder, ""), (wide_folder, "wide.")):
        latents = roll(Waypoint.from_pretrained(source, device="cuda", dtype=dtype), case, None, prefix)
        assert_matches(latents, case[f"{prefix}latents_served"])


@pytest.mark.parametrize(
    ("backend", "starts"),
    [("torch", (0, 3, 10)), pytest.param("triton", (0, 3), marks=THOROUGH)],
    ids=["torch", "triton"],
    indirect=["backend"],
)
def test_waypoint_worlds_started_at_different_times(backend, starts, folder, case):
    model = Waypoint.from_pretrained(folder)
    pool = WorldPool(model, TAEHV(latent_channels=model.config.channels, width=2), capacity=len(starts) + 1)
    pool.open()  # so that no row's number is its slot's
    controls = [
        CtrlInput(set(button.nonzero()[:, 0].tolist()), mouse.tolist(), int(scroll))
        for button, mouse, scroll in zip(case["button"], case["mouse"], case["scroll"], strict=True)
    ]
    made = {}
    for tick in range(max(starts) + len(controls)):
        for _ in range(starts.count(tick)):
            world = pool.open()
            commit_seed(model, case, pool.pipeline.state, torch.tensor([world._slot]))
            made[world] = []
        worlds = [world for world in reversed(made) if len(made[world]) < len(controls)]
        rows = [len(made[world]) for world in worlds]
        latents = pool.step_latents(worlds, [controls[row] for row in rows], noise=case["noise"][rows])
        for world, latent in zip(worlds, latents, strict=True):
            made[world].append(latent)
    assert len(made) == len(starts)
    for latents in made.values():
        assert_matches(torch.stack(latents), case["latents_served"])


def test_waypoint_intermediates(backend, folder, case, monkeypatch):
    model = Waypoint.from_pretrained(folder, exact_constants=True)
    row, controls, state = int(case["debug.frame"]) - 1, controls_of(case), model.new_state()
    commit_seed(model, case, state)
    for i in range(row):
        model(case["latents"][i, None], 0.0, controls[i, None], state=state, commit=True)

    seen, block = {}, model.blocks[0]

    def watch(module, name, of_input=False):
        module.register_forward_hook(lambda _, args, out: seen.update({name: (args[0] if of_input else out)[0]}))

    def watch_attention(_, args):
        q, k = (torch.cat([x[0, ..., 0::2], x[0, ..., 1::2]], -1) for x in args[:2])  # upstream writes half-split
        seen.update(q=q.transpose(0, 1), k=k.transpose(0, 1), v=args[2][0].transpose(0, 1))

    residuals, residual_adaln = [], residual.residual_adaln
    monkeypatch.setattr(
        residual, "residual_adaln", lambda *a, **k: residuals.append(out := residual_adaln(*a, **k)) or out
    )
    watch(model.ctrl_emb, "ctrl")
    watch(model.patchify, "tokens")
    watch(block.attn.qkv_proj, "attn_in", of_input=True)
    watch(block.attn.out_proj, "attn_out", of_input=True)
    watch(block.fusion, "fusion")
    block.attn.register_forward_pre_hook(watch_attention)
    frame = model.condition(controls[row, None], state=state)
    seen["velocity"] = model(case["noise"][row, None], model.config.scheduler_sigmas[0], frame, state=state)[0]
    seen.update(rope_cos=frame.cos[0], rope_sin=frame.sin[0], modulation=model.modulation[0, 0])
    seen["ctrl"] = seen["ctrl"][0]
    seen["block_out"] = residuals[2][0][0]

    # The noise embedding is dropped at load, and shows in the modulation.
    names = {name.removeprefix("debug.") for name in case if name.startswith("debug.")} - {"frame", "cond"}
    assert_close(seen, {name: case[f"debug.{name}"] for name in names}, rtol=0, atol=FLOAT32_ABSOLUTE)
    assert seen.keys() == names
