import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from kinetrope.server import PlayApp
from scripts.play_client import Client
from tests.models.waypoint import tiny
from tests.pipelines.video import golden, tiny as tiny_wan
from tests.server.talk import ask, decode, picture_file


@pytest.fixture
def loaded(monkeypatch):
    """What the command would serve. It then ends as by Ctrl-C."""
    calls = []

    def load(app, model, **options):
        calls.append((app, model, options))
        raise KeyboardInterrupt

    monkeypatch.setattr(PlayApp, "load", load)
    return calls


@contextmanager
def running(*arguments):
    command = [sys.executable, "-m", "kinetrope", "play", *map(str, arguments), "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().split()[1]
        finally:
            process.kill()


@pytest.mark.slow
def test_the_printed_link_plays_until_the_server_is_stopped(tmp_path):
    with running(tiny.write(tmp_path)) as (process, link), Client(link) as client:
        assert link.startswith("http://127.0.0.1:")
        client.start()
        assert decode([client.frame()]).shape == (1, 32, 64, 3)
        assert ask(client, "start") == b""
        process.send_signal(signal.SIGTERM)
        assert (process.wait(60), process.stderr.read()) == (143, "The model is ready. Ctrl-C stops the server.\n")


def test_a_world_takes_rollouts_options(cli, loaded, tmp_path, monkeypatch):
    monkeypatch.setenv("KINETROPE_TOKEN", "0123456789abcdef")
    (tmp_path / "start.png").write_bytes(picture_file())
    options = "--players 3 --port 0 --device cpu --random-weights --quant int8 --kv fp8 --seed 5 --idle 9".split()
    ran = cli("play", tiny.write(tmp_path), *options, "--image", tmp_path / "start.png")
    ((app, game, given),) = loaded
    pool = game._pool
    assert ran.status == 130 and ran.out.endswith("/0123456789abcdef/\n")
    assert (pool.capacity, pool.model.quant, pool.pipeline.state.rings[0].storage.itemsize) == (3, "int8", 1)
    assert (given["seed"], game.picture.shape, app._lobby.idle) == (5, (32, 64, 3), 9)


@pytest.mark.parametrize("random", [False, True])
def test_a_video_model_takes_videos_options(cli, loaded, golden_root, tmp_path, random):
    folder = tiny_wan.write_wan(
        golden.write(golden_root, tmp_path, "longlive"), golden.read(golden_root)[0]["text_dim"]
    )
    weights = ["--random-weights"] if random else ["--wan", folder, "--taehv", folder]
    assert cli("play", folder, *"--players 2 --port 0 --device cpu --window 6 --sink 1".split(), *weights).status == 130
    stream = loaded[0][1]._stream
    stream.set_prompt("a fox")
    assert (stream.settings.window, stream.settings.sink, next(stream).shape) == (6, 1, (2, 9, 32, 48, 3))


def test_bad_options_are_named(cli, tmp_path):
    folder = tiny.write(tmp_path)
    (tmp_path / "start.png").write_bytes(picture_file())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for message, arguments in {
            "Address already in use": (folder, "--port", taken.getsockname()[1]),
            "the token must have": (folder, "--token", "secret"),
            "are for text-to-video models": (folder, "--window", 6),
            "takes no --image": ("gdhe17/Self-Forcing", "--image", tmp_path / "start.png"),
            "does not go with": (folder, "--random-weights", "--taehv", folder),
            "No such file": (folder, "--image", tmp_path / "absent.png"),
        }.items():
            ran = cli("play", *arguments)
            assert (ran.status, ran.out) == (2, "") and message in ran.err and len(ran.err.splitlines()) == 1
