import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from kinetrope.media import VideoWriter
from kinetrope.models import TAEHV, Waypoint
from kinetrope.pipelines import CtrlInput, WorldPool
from kinetrope.pipelines.waypoint import rollout

av = pytest.importorskip("av")

GOLDEN = Path(__file__).parents[1] / "golden" / "waypoint"
RANDOM = ("rollout", "model", "--random-weights", "--device", "cpu", "--out", "clip.mp4")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder with a tiny model's config, whose frames are 64×32, and no way to the hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("downloaded"))
    Path("model").mkdir()
    write_config()
    Path("moves.jsonl").write_text('{"button": ["lmb"], "steps": 2}\n{"mouse": [0.5, 0]}\n')


@pytest.fixture
def written(monkeypatch):
    """The frames as they were before compression."""
    steps, write = [], VideoWriter.write
    monkeypatch.setattr(VideoWriter, "write", lambda self, frames: (steps.append(frames), write(self, frames)))
    return steps


def write_config(**changes):
    config = yaml.safe_load((GOLDEN / "config.yaml").read_text())
    Path("model/config.yaml").write_text(yaml.dump(config | {"height": 1, "width": 2, "tokens_per_frame": 2} | changes))


def play(path):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def test_checkpoint_picture_and_controls_give_the_pools_frames(cli, written):
    shutil.copy(GOLDEN / "model.safetensors", "model")
    taehv = TAEHV(latent_channels=4, width=4)
    Path("ae").mkdir()
    torch.save(taehv.state_dict(), "ae/taehv1_5.pth")
    centre = np.random.default_rng(0).integers(0, 256, (32, 64, 3), dtype=np.uint8)
    Image.fromarray(np.pad(centre, ((30, 30), (0, 0), (0, 0)))).save("tall.png")

    line = "rollout model --taehv ae --image tall.png --controls moves.jsonl --steps 4 --seed 7 --device cpu"
    ran = cli(*line.split(), "--out", "clip.mp4")

    assert ran.status == 0 and "moves.jsonl ends after step 3 of 4" in ran.err
    assert re.match(r"Wrote 16 frames of 64×32 to clip\.mp4\.\n[\d.]+ frames per second after the first", ran.out)
    assert play("clip.mp4").shape == (16, 32, 64, 3)
    pool = WorldPool(Waypoint.from_pretrained("model"), taehv)
    world = pool.open(7)
    pool.prime([world], [centre])
    controls = [CtrlInput({1}), CtrlInput({1}), CtrlInput(mouse=(0.5, 0)), CtrlInput()]
    np.testing.assert_array_equal(written, [pool.step([world], [control])[0] for control in controls])


@pytest.mark.parametrize(("options", "frames"), [((), 12), (("--steps", 1), 4)])
def test_length_is_that_of_the_controls_unless_given(cli, options, frames):
    ran = cli(*RANDOM, "--controls", "moves.jsonl", *options)
    assert (ran.status, ran.err, len(play("clip.mp4"))) == (0, "", frames)


def test_both_models_take_the_dtype(cli, monkeypatch):
    pools = []
    monkeypatch.setattr(rollout, "roll_out", lambda pool, *_: pools.append(pool) or [np.zeros((4, 32, 64, 3), "uint8")])
    assert cli(*RANDOM, "--steps", 1, "--dtype", "BF16").status == 0
    assert pools[0].model.dtype is pools[0].taehv.dtype is torch.bfloat16


def test_seed_decides_a_random_rollout(cli, written):
    for seed in (1, 1, 2):
        torch.rand(1)
        assert cli(*RANDOM, "--steps", 1, "--seed", seed, "--force").status == 0
    assert np.array_equal(written[0], written[1]) and not np.array_equal(written[0], written[2])


@pytest.mark.parametrize(
    ("name", "tokens"), [("Overworld/Waypoint-1.5-1B", 512), ("overworld/waypoint-1.5-1b-360p", 128)]
)
def test_published_names_need_no_download_with_random_weights(name, tokens):
    assert rollout.choose_config(name, random_weights=True).tokens_per_frame == tokens


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model --controls bad.jsonl", 'bad.jsonl, line 3: unknown key "jump"'),
        ("owner/model --controls bad.jsonl", "bad.jsonl, line 3"),
        ("model --controls far.jsonl", "far.jsonl, line 1: this model has buttons 0 to 15, but not 87"),
        ("model --controls absent.jsonl", "absent.jsonl: No such file"),
        ("model --steps 1 --image moves.jsonl", "moves.jsonl is not a picture"),
        ("model", "--steps or --controls"),
        ("model --steps 1 --out old.mp4", "old.mp4 already exists"),
        ("model --steps 1 --out clip.gif", "must end in .mp4"),
        ("model --steps 1 --dtype int8", "unknown dtype"),
        ("model --steps 1 --dtype fp16,bf16", "takes one dtype"),
        ("model --steps 1 --device tpu", "no device 'tpu'"),
        ("model --steps 1 --random-weights --taehv ae", "does not go with --taehv"),
        ("owner/model --steps 1 --random-weights", "Overworld/Waypoint-1.5-1B-360P"),
        (". --steps 1", "has no config.yaml"),
    ],
)
def test_bad_input_is_one_line_before_any_model_loads(cli, monkeypatch, line, message):
    for network in (TAEHV, Waypoint):
        for maker in ("__init__", "from_pretrained"):
            monkeypatch.setattr(network, maker, lambda *_, **__: pytest.fail("loaded"))
    Path("bad.jsonl").write_text('{}\n\n{"button": "jump"}')
    Path("far.jsonl").write_text('{"button": "w"}')
    Path("old.mp4").write_text("old")
    ran = cli("rollout", "--out", "clip.mp4", *line.split())
    assert ran.status == 2 and message in ran.err and ran.err.count("\n") == 1
    assert not Path("clip.mp4").exists() and Path("old.mp4").read_text() == "old"


@pytest.mark.parametrize("changes", [{"n_layers": "five"}, {"moe": True}])
def test_bad_config_is_one_line(cli, changes):
    write_config(**changes)
    ran = cli(*RANDOM, "--steps", 1)
    assert ran.status == 2 and re.fullmatch(f"kinetrope: config.yaml of model: .*{next(iter(changes))}.*\n", ran.err)


def test_windows_that_cannot_fit_are_refused_before_the_weights_are_read(cli):
    write_config(local_window=2**12, height=256, width=256, tokens_per_frame=256**2, n_layers=128)
    ran = cli("rollout", "model", "--steps", 1, "--out", "a.mp4")
    assert ran.status == 2 and "windows would take" in ran.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_keeps_its_frames_and_the_old_video(cli, monkeypatch, number):
    step = WorldPool.step

    def interrupted(pool, worlds, controls, **options):
        if worlds[0].clock == 2:
            signal.raise_signal(number)
        return step(pool, worlds, controls, **options)

    monkeypatch.setattr(WorldPool, "step", interrupted)
    Path("clip.mp4").write_text("old")
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits an ignored one
    try:
        ran = cli(*RANDOM, "--steps", 5, "--force")
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert ran.status == 128 + number and "clip.partial.mp4" in ran.err
    assert Path("clip.mp4").read_text() == "old" and len(play("clip.partial.mp4")) == 8


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_killed_run_leaves_a_playable_file():
    script = """
import signal
from kinetrope.cli import main
from kinetrope.pipelines import WorldPool

step = WorldPool.step
WorldPool.step = lambda pool, worlds, controls, **options: (
    signal.raise_signal(signal.SIGKILL) if worlds[0].clock == 2 else step(pool, worlds, controls, **options)
)
main()
"""
    assert subprocess.run([sys.executable, "-c", script, *RANDOM, "--steps", "5"]).returncode == -signal.SIGKILL
    assert len(play("clip.mp4")) == 7


def test_the_revision_is_the_models_and_not_the_autoencoders(cli, hub):
    shutil.copy(GOLDEN / "model.safetensors", "model")
    torch.save(TAEHV(latent_channels=4, width=4).state_dict(), "model/taehv1_5.pth")
    asked = hub(Path("model"))
    assert cli(*"rollout owner/model --taehv owner/ae --revision v1 --steps 1 --out clip.mp4".split()).status == 0
    assert asked == {("owner/model", "v1"), ("owner/ae", None)}
