"""The autoencoder against outputs of upstream's, alone and as the pool drives it."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from kinetrope.models import TAEHV
from kinetrope.pipelines import WorldPool
from tests.models.waypoint import published, tiny

pytestmark = pytest.mark.golden

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
# The interpreter takes seconds for each latent, so the gates run only the shortest clip on it.
BACKENDS = pytest.mark.parametrize(
    "backend", ["torch", "cpu", pytest.param("triton", marks=pytest.mark.thorough)], indirect=True
)
ABSOLUTE = {torch.float32: 2e-5, torch.bfloat16: 2e-2}


@pytest.fixture(scope="module")
def case(golden_root):
    return load_file(golden_root / "taehv" / "case.safetensors")


@pytest.fixture(scope="module")
def folder(case, tmp_path_factory):
    weights = published.taehv_weights(int(case["weight_seed"]))
    assert published.abs_sum(weights) == pytest.approx(case["weight_abs_sum"].item(), rel=1e-12)
    return published.write_taehv(tmp_path_factory.mktemp("taehv"), weights)


def pool_for(case, folder, dtype, capacity=1):
    channels, height, width = case["decode.latents"].shape[1:]
    model = tiny.waypoint(channels=channels, height=height, width=width, patch=(1, 1), n_layers=1)
    taehv = TAEHV.from_pretrained(folder, dtype=dtype)
    return WorldPool(model, taehv, capacity, frame_size=case["decode.frames"].shape[1:3])


def assert_same_frames(frames, expected, dtype):
    levels = (frames.int() - expected.int()).abs()
    assert frames.dtype is torch.uint8 and frames.shape == expected.shape
    if dtype is torch.float32:
        assert levels.max() <= 1 and levels.float().mean() <= 1e-3
    else:
        assert levels.max() <= 3


@DTYPES
@BACKENDS
@pytest.mark.in_turn("dtype")
def test_taehv_encodes_what_primes_a_world(backend, dtype, case, folder, monkeypatch):
    pool, committed = pool_for(case, folder, dtype), []
    monkeypatch.setattr(pool.model, "forward", lambda latents, *args, **options: committed.append(latents))
    world = pool.open()
    for frames in case["encode.frames"].split(4):
        pool.prime([world], [frames])
    latents, expected = torch.cat(committed).float(), case["encode.latents"]
    if dtype is torch.float32:
        assert_close(latents, expected, rtol=0, atol=ABSOLUTE[dtype])
    else:
        assert ((latents - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).max() <= 2e-2


@DTYPES
@BACKENDS
@pytest.mark.in_turn("dtype")
def test_taehv_decodes_worlds_started_at_different_times(backend, dtype, case, folder, monkeypatch):
    pool, latents = pool_for(case, folder, dtype, capacity=2), case["decode.latents"]
    monkeypatch.setattr(pool.model, "generate", lambda noise, *args, **options: noise)
    made = {pool.open(): [], pool.open(): []}
    for tick in range(len(latents) + 1):
        worlds = [world for world, start in zip(made, (1, 0), strict=True) if 0 <= tick - start < len(latents)]
        frames = pool.step(worlds, noise=latents[[world.clock for world in worlds]])
        for world, four in zip(worlds, frames, strict=True):
            made[world].append(four)
    for world, frames in made.items():
        assert_same_frames(torch.cat(frames), case["decode.frames"], dtype)
        if dtype is torch.float32:
            held = pool.snapshot(world).tensors
            for i in range(9):
                expected = case[f"decode.history.{i}"]
                assert_close(held[f"decoder.{i}"].permute(2, 0, 1), expected, rtol=0, atol=ABSOLUTE[dtype])


@DTYPES
@pytest.mark.parametrize("at_once", [False, True], ids=["streamed", "at_once"])
@BACKENDS
@pytest.mark.in_turn("dtype")
def test_taehv_raw_frames(backend, dtype, at_once, case, folder):
    taehv, latents = TAEHV.from_pretrained(folder, dtype=dtype), case["decode.latents"]
    state, fed = taehv.new_state(latents.shape[2:]), torch.cat([*[latents[:1]] * 3, latents])[None]
    raw = torch.cat([taehv.decode(part, state=state)[0] for part in fed.split(fed.shape[1] if at_once else 1, 1)])
    assert_close(raw[12:].float(), case["decode.raw"], rtol=0, atol=ABSOLUTE[dtype])


@pytest.mark.gpu
@DTYPES
def test_taehv_raw_frames_on_a_gpu(backend, dtype, case, folder):
    taehv, latents = TAEHV.from_pretrained(folder, device="cuda", dtype=dtype), case["decode.latents"].cuda()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        raw = taehv.decode(torch.cat([*[latents[:1]] * 3, latents])[None], state=taehv.new_state(latents.shape[2:]))
    assert_close(raw[0, 12:].float().cpu(), case["decode.raw"], rtol=0, atol=ABSOLUTE[dtype])


def test_taehv_alone_drops_its_first_frames(backend, case, folder):
    expected = case["decode.plain"]
    frames = TAEHV.from_pretrained(folder).decode(case["decode.latents"][None, : (len(expected) + 3) // 4])
    assert_close(frames[0], expected, rtol=0, atol=ABSOLUTE[torch.float32])
