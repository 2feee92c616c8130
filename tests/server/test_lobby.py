"""Places, the line, the loop and the limits, with a stub for a model."""

import gc
import threading
import weakref

import pytest
from websockets import ConnectionClosed

from kinetrope.media.h264 import LiveEncoder
from kinetrope.server import lobby
from kinetrope.server.lobby import Controller
from kinetrope.server.messages import CHUNK, Control
from scripts.play_client import Client, Frame
from tests.server.talk import Listener, answer, ask, decode, eventually


def farewell(client):
    with pytest.raises(ConnectionClosed) as closed:
        for _ in range(10_000):
            client.receive(acknowledge=False)
    return closed.value.rcvd.code, closed.value.rcvd.reason


def steps(game, count):
    target = len(game.batches) + count
    eventually(lambda: len(game.batches) >= target)


def test_input_between_two_steps_is_gathered():
    controller = Controller()
    controller.update(Control(1, frozenset({"w", "space"}), (0.25, 90), -1))
    controller.update(Control(2, frozenset({"w"}), (0.5, 90)))
    first, second = controller.take(), controller.take()
    assert (first.button, first.mouse, first.scroll_wheel) == ({"w", "space"}, [0.75, 100], -1)
    assert (second.button, second.mouse, second.scroll_wheel, controller.serial) == ({"w"}, [0, 0], 0, 2)
    controller.update(Control(3))
    assert controller.keys_changed and not controller.take().button and not controller.keys_changed


def test_players_step_as_one_batch_and_each_steers_only_its_own(serve, join):
    app = serve(game := Listener(3))
    first, second, _ = (join(app) for _ in range(3))
    for client, key in ((first, "W"), (second, "S")):
        assert ask(client, "start") == b""
        client.send("control", serial=5, button=[key])
    while second.frame().serial < 5:
        pass
    steps(game, 2)
    assert {place: control.button for place, control in game.batches[-1].items()} == {0: {"W"}, 1: {"S"}}
    first.send("pause", paused=True)
    first.wait_until("paused")
    steps(game, 2)
    assert list(game.batches[-1]) == [1]


@pytest.mark.parametrize("players", [1, 2])
def test_only_a_lone_players_key_starts_a_step_before_its_time(serve, join, players):
    game = Listener(players)
    game.fps = 0.01  # the second step is due after 400 s
    app = serve(game)
    clients = [join(app) for _ in range(players)]
    for client in clients:
        ask(client, "start")
    eventually(lambda: game.batches)
    clients[0].send("control", serial=1, button=["W"])
    for _ in range(2):
        assert "bad message" in ask(clients[0], "nothing")
    if players == 1:
        eventually(lambda: len(game.batches) == 2)
    assert len(game.batches) == 3 - players


def test_frames_are_encoded_beside_the_next_step(serve, join, monkeypatch):
    app, encode, release = serve(game := Listener()), LiveEncoder.encode, threading.Event()
    monkeypatch.setattr(LiveEncoder, "encode", lambda *arguments: release.wait(60) and encode(*arguments))
    (client := join(app)).start()
    steps(game, 3)
    release.set()
    assert client.frame().step == 1


def test_a_stalled_page_gets_a_bounded_backlog_and_then_the_present(serve, join):
    app = serve(game := Listener(2))
    stalled, lively = join(app), join(app)
    stalled.start(), lively.start()
    while lively.frame().step < 20:
        pass
    stalled.send("control", serial=9)
    steps(game, 2)
    stalled.send("pause", paused=True)
    backlog = []
    while stalled.status["state"] != "paused":
        backlog.append(stalled.receive(acknowledge=False))
    backlog = [frame for frame in backlog if isinstance(frame, Frame)]
    assert backlog[-1].step == 6 and {frame.serial for frame in backlog} == {0}
    stalled.send("seen", step=6)
    present = stalled.frame()
    assert present.serial == 9
    decode([*backlog, present])


def test_the_line_moves_in_order_as_idle_players_leave(serve, join, monkeypatch):
    monkeypatch.setattr(lobby, "MAX_WAITING", 2)
    app = serve(Listener())
    seated, second, third = join(app), join(app, "waiting"), join(app, "waiting")
    assert (second.status["ahead"], third.status["ahead"]) == (0, 1)
    with Client(app.link) as fourth:
        assert farewell(fourth) == (4000, "2 players are waiting already. Try again later.")
    seated.start()
    seated.frame()
    app._lobby._players[seated.status["player"]].last_input -= 301
    assert farewell(seated) == (4000, "Your place was freed after 300 s without input.")
    second.wait_until("ready")
    while third.status["ahead"]:
        third.receive()
    second.start()
    frames = [second.frame()]
    assert frames[0].step == 1 and decode(frames).shape == (
        1,
        64,
        64,
        3,
    )  # a key frame, with nothing of the last player's


def test_a_dropped_player_comes_back_with_its_key_or_loses_its_place(serve, join, monkeypatch):
    app = serve(game := Listener())
    with Client(app.link) as first:
        first.start()
        first.send("control", serial=1, button=["W"])
        while not first.frame().serial:
            pass
    key, guesser = first.status["player"], join(app, "waiting", player="0")
    with Client(app.link, key) as back:
        decode([back.frame()])
        steps(game, 2)
        assert (back.status["state"], back.status["player"], game.batches[-1][0].button) == ("playing", key, set())
        with Client(app.link, key) as other_tab:
            assert farewell(back) == (4000, "This game has moved to another tab.")
            decode([other_tab.frame()])
    monkeypatch.setattr(lobby, "GRACE", 0.1)
    guesser.wait_until("ready")
    assert join(app, "waiting", player=key).status["player"] != key


def test_a_player_who_has_gone_leaves_no_frames_for_the_garbage_collector(serve, join, monkeypatch, request):
    """It runs rarely in a process with as many objects as torch has, and on a GPU it does not see their size."""
    monkeypatch.setattr(lobby, "GRACE", 0)
    app, clips = serve(game := Listener(2)), []
    step = game.step
    game.step = lambda *arguments: [clips.append(weakref.ref(clip)) or clip for clip in step(*arguments)]
    join(app)
    gc.disable()
    request.addfinalizer(gc.enable)
    for is_idle in (False, True):
        with Client(app.link) as client:
            client.start()
            while client.frame().step < 2:
                pass
            if is_idle:
                app._lobby._players[client.status["player"]].last_input -= 301
                farewell(client)
        eventually(lambda: app._lobby.free and not any(clip() is not None for clip in clips))


def test_coming_back_is_no_input_and_a_hidden_page_waits(serve, join):
    app = serve(game := Listener(2))
    hidden, other = join(app), join(app)
    ask(hidden, "start"), ask(other, "start")
    app._lobby._players[hidden.status["player"]].last_input -= 200
    hidden.send("hide", hidden=True)
    eventually(lambda: list(game.batches[-1]) == [1])
    back = join(app, "playing", player=hidden.status["player"])
    back.send("hide", hidden=False)
    eventually(lambda: list(game.batches[-1]) == [0, 1])
    assert back.status["idle"] < 100


def test_a_game_goes_on_while_its_players_request_takes_time(serve, join, monkeypatch):
    app, release = serve(game := Listener()), threading.Event()
    client = join(app)
    ask(client, "start")
    monkeypatch.setattr(game, "prepare", lambda *_: release.wait(60))
    client.send("start")
    client.send("control", serial=3)
    while client.frame().step < 12:
        pass
    assert client.frame().serial == 3
    release.set()
    assert answer(client) == b""


BAD_MESSAGES = {
    "": "bad message",
    "[" * 9000: "bad message",
    '{"type": "fly"}': "Invalid value 'fly'",
    '{"type": "start", "place": 1}': "unknown field `place`",
    '{"type": "control", "mouse": [1e9, 0]}': "<= 100",
    '{"type": "control", "mouse": [NaN, 0]}': "bad message",
    '{"type": "control", "serial": 4294967296}': "serial",
    '{"type": "control", "button": ["spase"]}': 'Did you mean "space"',
    '{"type": "control", "scroll_wheel": 2}': "scroll_wheel",
    '{"type": "prompt", "text": "\\ud800"}': "bad message",
    f'{{"type": "prompt", "text": "{"a" * 2001}"}}': "length <= 2000",
    '{"type": "upload", "kind": "picture", "size": -1}': ">= 0",
    " " * 16_001: "may have 16,000 characters",
}


def test_a_bad_message_gets_an_error_and_the_game_goes_on(serve, join):
    app = serve(game := Listener())
    client = join(app)
    client.socket.send(b"\x00")
    assert "has not asked for a file" in answer(client)
    assert ask(client, "start") == b""
    for message, error in BAD_MESSAGES.items():
        client.socket.send(message)
        assert error in answer(client)
    steps(game, 2)
    assert not any(batch[0].button or any(batch[0].mouse) for batch in game.batches)


def test_the_limits_on_rate_and_size(serve, join):
    app = serve(Listener(3))
    asking, flooding, large = (join(app) for _ in range(3))
    answers = [ask(asking, "start") for _ in range(40)]
    assert answers[:8] == [b""] * 8 and "too many requests: the limit is one every 2 seconds" in answers
    with pytest.raises(ConnectionClosed):
        for _ in range(10**6):
            flooding.send("control")
    assert farewell(flooding) == (4000, "This page sent more than the limit of 200 messages a second.")
    large.socket.send(bytes(CHUNK + 1))
    assert farewell(large)[0] == 1009
    asking.frame()


def test_a_failed_request_is_its_players_alone_and_a_failed_step_ends_all(serve, join, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA out of memory")

    app = serve(game := Listener(2))
    playing, unlucky = join(app), join(app)
    ask(playing, "start")
    monkeypatch.setattr(game, "feed", fail)
    assert "its log says why" in ask(unlucky, "start")
    steps(game, 2)
    assert list(game.batches[-1]) == [0] and app.failure is None
    monkeypatch.setattr(game, "step", fail)
    with Client(app.link) as late:
        assert {farewell(each) for each in (playing, unlucky, late)} == {(4000, lobby.FAILED)}
    assert str(app.failure) == "CUDA out of memory"
