"""Real, tiny models behind the socket."""

import io
import tempfile
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from kinetrope.media import fit_picture
from kinetrope.pipelines import CtrlInput, Snapshot, WorldPool
from kinetrope.pipelines.graphs import Graphs
from kinetrope.server import PlayApp
from kinetrope.server.games import VideoGame, WorldGame
from kinetrope.server.lobby import Outlet
from kinetrope.server.messages import CHUNK
from scripts.play_client import Client
from tests.models.waypoint import tiny
from tests.pipelines import fake_cuda
from tests.server.talk import answer, ask, decode, eventually, picture_file, upload, video_stream


@pytest.fixture
def encoded(monkeypatch):
    """The frames of each place's outlet, before compression."""
    frames, encode = {}, Outlet.encode

    def keeping(outlet, frame, key):
        frames.setdefault(outlet, []).append(frame)
        return encode(outlet, frame, key)

    monkeypatch.setattr(Outlet, "encode", keeping)
    return frames


def saved(client, folder):
    (path := folder / "world.safetensors").write_bytes(ask(client, "save"))
    return path


@pytest.mark.parametrize("source", ["upload", "server", "noise"])
def test_a_world_begins_as_the_pools_own_does(serve, join, encoded, source):
    file = picture_file(size=(400, 500))
    assert len(file) > 2 * CHUNK
    picture = np.array(Image.open(io.BytesIO(file)))
    app, pool = serve(tiny.pool(), picture if source == "server" else None), tiny.pool()
    client = join(app)
    client.send("control", button=["W"])
    assert (upload(client, "picture", file) if source == "upload" else ask(client, "start")) == b""
    client.frame()
    world = pool.open(0)
    if source != "noise":
        pool.prime([world], [fit_picture(picture, pool.frame_size)])
    tiny.assert_equal(encoded[app._lobby.outlets[0]][0], pool.step([world], [CtrlInput({87})])[0, 0])

    fed = []
    app._lobby.game.feed = lambda place, opening: fed.append(opening)
    assert ask(client, "start") == b""
    np.testing.assert_equal(fed, [None if source == "noise" else fit_picture(picture, pool.frame_size)])


def test_a_saved_world_opens_in_python_and_in_another_place(serve, join, encoded, tmp_path):
    app, pool = serve(tiny.pool(2)), tiny.pool()
    first, second = join(app), join(app)
    assert ask(first, "save") == "there is nothing to save yet"
    first.start()
    while first.frame().step < 3:
        pass
    first.send("pause", paused=True)
    path = saved(first, tmp_path)
    assert Snapshot.load(path).clock >= 3
    assert upload(second, "world", path.read_bytes()) == b""
    second.frame()
    tiny.assert_equal(encoded[app._lobby.outlets[1]][0], pool.step([pool.restore(path)])[0, 0])


def test_a_bad_file_is_named_and_costs_no_world_and_no_turn_of_the_model(serve, join, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    Image.new("1", (9000, 8000)).save(huge := io.BytesIO(), "PNG")
    other = tiny.pool(weights=1)
    other.snapshot(other.open()).save(tmp_path / "other")
    app = serve(tiny.pool())
    client = join(app)
    app._lobby._players[client.status["player"]].requests.rate = 1e6
    ask(client, "start")
    client.send("pause", paused=True)
    path = saved(client, tmp_path)
    world, clock = path.read_bytes(), Snapshot.load(path).clock
    with monkeypatch.context() as patch:
        patch.setattr(app._lobby, "between_steps", None)
        patch.setattr("kinetrope.pipelines.waypoint.snapshot._checksum", None)
        for error, kind, content in [
            ("the file is not a picture that can be read", "picture", b""),
            ("the file is not a picture that can be read", "picture", picture_file(format="EPS")),
            ("limit of 65,000,000 pixels", "picture", huge.getvalue()),
            ("the file is damaged or cut short", "picture", picture_file(format="JPEG")[:2000]),
            ("the file is damaged, or not a snapshot", "world", picture_file()),
            ("the file is damaged, or not a snapshot", "world", world[:-9]),
            ("does not match its checksum", "world", world[:-9] + b"\x01" * 9),
            ("from another model", "world", (tmp_path / "other").read_bytes()),
        ]:
            assert error in upload(client, kind, content)
        assert "limit for a picture, 32 MiB" in ask(client, "upload", kind="picture", size=32 * 2**20 + 1)
        assert "limit for a world" in ask(client, "upload", kind="world", size=len(world) + 2**21)
        assert ask(client, "prompt", text="a fox") == "this model takes no prompt"
        client.send("upload", kind="picture", size=10)
        assert "a part of 10 bytes was due" in answer(client, bytes(4 * CHUNK))
    assert Snapshot.load(saved(client, tmp_path)).clock == clock
    client.send("upload", kind="picture", size=10)
    eventually(lambda: list(scratch.glob("kinetrope-*")))
    client.socket.close()
    eventually(lambda: not list(scratch.glob("kinetrope-*")))


def test_nothing_of_a_world_reaches_the_next_in_its_place():
    (used, fresh), idle = (WorldGame(tiny.pool(2)) for _ in range(2)), [CtrlInput()] * 2
    for place in (0, 1):
        used.start(place, None, place)
    for _ in range(6):
        used.step([0, 1], idle)
    spoiled = used.snapshot(1)
    for tensor in (x for name, x in spoiled.tensors.items() if name != "modulation"):
        tensor.fill_(torch.nan)
    used.start(1, spoiled, 0)
    used.step([0, 1], idle)
    for game in (used, fresh):
        game.start(1, None, 2)
    for _ in range(2):
        tiny.assert_equal(used.step([1], idle[:1]), fresh.step([1], idle[:1]))


def test_a_video_is_started_steered_and_restarted_for_one_player(serve, join, encoded):
    app, alone = serve(stream := video_stream(2)), video_stream()
    first, second = join(app), join(app)
    assert first.status["kind"] == "video"
    assert "needs a prompt" in ask(first, "start") and "needs a prompt" in ask(first, "prompt", text=" ")
    assert "cannot start from a picture" in upload(first, "picture", picture_file())
    assert ask(first, "prompt", text="a fox") == b""
    assert ask(first, "save") == "only a world can be saved"
    assert "is too long" in ask(first, "prompt", text="a" * 61)
    while first.frame().step < 2:
        pass
    first.send("pause", paused=True)
    assert ask(first, "prompt", text="a dog", serial=4) == b""
    clock = stream._videos[0].clock
    assert ask(second, "prompt", text="a boat") == b""
    second.frame()
    alone.reset(seed=1), alone.set_prompt("a boat")
    tiny.assert_equal(encoded[app._lobby.outlets[1]][0], next(alone)[0, 0])
    assert stream._videos[0].clock == clock >= 2
    alone.set_prompt("a dog")
    tiny.assert_equal(*(each._conditioning.layers[0][0][0][0] for each in (stream, alone)))
    assert ask(first, "start") == b""
    assert stream._videos[0].seed == 2
    tiny.assert_equal(*(each._conditioning.layers[0][0][0][0] for each in (stream, alone)))
    while first.frame().serial < 4:
        pass


@pytest.mark.parametrize("kind", ["world", "video"])
def test_a_change_that_fails_half_way_spoils_no_batch(kind, monkeypatch):
    model, idle = tiny.pool(2) if kind == "world" else video_stream(2), [CtrlInput()] * 2
    game = WorldGame(model) if kind == "world" else VideoGame(model)
    opening = tiny.image().numpy() if kind == "world" else game.prepare("prompt", "a fox")
    game.rehearse(1), game.rehearse(2)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(model.model.blocks[0], "forward", Mock(side_effect=torch.OutOfMemoryError))
        game.start(1, opening, None)
    assert len(game.step([0, 1], idle)) == 2


@pytest.mark.parametrize("kind", ["world", "video"])
def test_every_graph_is_captured_before_anyone_joins(kind, monkeypatch):
    captured, app = fake_cuda.install(monkeypatch), PlayApp()
    model = tiny.pool(3) if kind == "world" else video_stream(3)
    model._graphs = Graphs(torch.device("cpu"))
    app.load(model)
    game, before = app._lobby.game, len(captured)
    opening = tiny.image().numpy() if kind == "world" else game.prepare("prompt", "a fox")
    for place, batch in ((2, [2]), (0, [2, 0]), (1, [2, 0, 1]), (0, [0, 1])):
        game.start(place, None if (kind, place) == ("world", 1) else opening, 0)
        game.step(batch, [CtrlInput()] * len(batch))
    assert len(captured) == before >= 3 and isinstance(game, WorldGame if kind == "world" else VideoGame)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["world", "video"])
def test_on_a_gpu(serve, encoded, kind):
    model = tiny.pool(2, "cuda", torch.bfloat16) if kind == "world" else video_stream(2, "cuda")
    app, graphs = serve(model), len(model._graphs._replays)
    with Client(app.link) as client:
        client.wait_until("ready")
        client.send("start") if isinstance(model, WorldPool) else client.send("prompt", text="a fox")
        frames = [client.frame() for _ in range(5)]
    (sent,) = encoded.values()
    assert sent[0].is_cuda and len(model._graphs._replays) == graphs > 0
    assert np.abs(decode(frames).mean((1, 2)) - torch.stack(sent[:5]).float().mean((1, 2)).cpu().numpy()).max() < 8
