"""The commands under a real torchrun, on two gloo processes."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from kinetrope.media import read_video
from kinetrope.pipelines import Snapshot
from scripts.play_client import Client
from tests.models import token_ranks
from tests.models.test_parallel import ENVIRONMENT, TORCHRUN
from tests.models.waypoint import tiny
from tests.pipelines.video import golden, tiny as tiny_wan
from tests.server.talk import ask, decode, eventually, picture_file, upload

pytestmark = pytest.mark.slow

# The command, but its second rank does something else in its third step.
FAULTY = """
import os, signal, time, torch
from kinetrope.cli import main
from kinetrope.pipelines import WorldPool
step = WorldPool.step
def faulty(pool, worlds, *rest, **options):
    torch.distributed.all_reduce(torch.zeros(1))  # so that the first rank has written the frames so far
    if os.environ["RANK"] == "1" and worlds[0].clock == 3:
        {}
    return step(pool, worlds, *rest, **options)
WorldPool.step = faulty
main()
"""


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "start.png").write_bytes(picture_file())
    (tmp_path / "world").mkdir()
    return tiny.write(tmp_path / "world", **token_ranks.WORLD)


@contextmanager
def running(*arguments, program=("-m", "kinetrope")):
    command = [sys.executable, *TORCHRUN, *program, *map(str, arguments)]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        try:
            yield run
        finally:
            run.terminate()


def ended(run):
    """Its status, what it printed, and our messages. torchrun has more to say."""
    out, err = run.communicate(timeout=200)
    assert "forcefully" not in err  # which torchrun does after 30 s
    return run.returncode, out, re.findall("^(?:kinetrope: |Stopped early|Usage: ).*", err, re.M)


def frames(path):
    return np.stack(list(read_video(path))).astype(int)


@pytest.mark.parametrize("command", ["rollout", "video"])
def test_two_ranks_write_one_processs_video(cli, world, golden_root, tmp_path, command):
    arguments = [world, "--image", "start.png", "--steps", 3]
    if command == "video":
        folder = golden.write(golden_root, tmp_path, "longlive")
        tiny_wan.write_wan(folder, golden.read(golden_root)[0]["text_dim"])
        arguments = [folder, "a cat", "--seconds", 2, "--then", 1, "a dog", "--wan", folder]
    with running(command, *arguments, "--out", "two.mp4") as run:
        assert cli(command, *arguments, "--device", "cpu", "--out", "one.mp4").status == 0
        status, out, messages = ended(run)
    assert (status, out.count("Wrote"), messages) == (0, 1, [])
    assert sorted(path.name for path in tmp_path.glob("*.mp4")) == ["one.mp4", "two.mp4"]
    assert np.abs(frames("two.mp4") - frames("one.mp4")).mean() < np.abs(np.diff(frames("one.mp4"), axis=0)).mean() / 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise MemoryError", "kinetrope: out of memory"),
        ("open('stuck', 'w').close(); time.sleep(1000)", "kinetrope: interrupted"),
        pytest.param("1 / 0", "kinetrope: rank 1 failed", marks=pytest.mark.thorough),
        pytest.param("os.kill(os.getpid(), 9)", "kinetrope: (lost contact|interrupted)", marks=pytest.mark.thorough),
    ],
)
def test_when_one_rank_stops_all_do_with_one_message_and_the_video_plays(world, fault, message):
    Path("faulty.py").write_text(FAULTY.format(fault))
    with running("rollout", world, "--steps", 10**6, "--out", "clip.mp4", program=["faulty.py"]) as run:
        if "stuck" in fault:
            eventually(Path("stuck").exists)
            run.send_signal(signal.SIGTERM)
        status, _, messages = ended(run)
    (cause,) = (line for line in messages if not line.startswith("Stopped early"))
    assert status and re.match(message, cause) and len(frames("clip.mp4")) in (11, 12)


@pytest.mark.thorough
@pytest.mark.parametrize(("option", "message"), [("--image=absent.png", "No such file"), ("--wrong", "Usage: ")])
def test_bad_input_is_named_once(world, option, message):
    with running("rollout", world, "--steps", 1, "--out", "clip.mp4", option) as run:
        status, _, (cause,) = ended(run)
    assert status and message in cause and not os.path.exists("clip.mp4")


def test_play_serves_from_the_first_rank(world):
    with running("play", world, "--port", 0, "--players", 2) as run:
        with Client(run.stdout.readline().split()[1]) as client:
            client.wait_until("ready")
            assert "not a picture" in upload(client, "picture", b"text")
            assert upload(client, "picture", picture_file()) == b""
            Path("saved").write_bytes(ask(client, "save"))
            assert upload(client, "world", Path("saved").read_bytes()) == b""
            with Client(client.link, client.status["player"]) as again:
                assert decode([again.frame() for _ in range(5)]).shape == (5, 32, 160, 3)
        run.send_signal(signal.SIGTERM)
        assert ended(run)[1:] == ("", ["kinetrope: interrupted"])
    alone = token_ranks.open_pool(world.parent, None)
    assert alone.restore("saved").clock == Snapshot.load("saved").clock > 0
