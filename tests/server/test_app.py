"""Who gets in, and what a load balancer is told."""

import json
import socket

import pytest
from websockets import InvalidStatus

from kinetrope.server import PlayApp
from kinetrope.server.app import serving
from scripts.play_client import Client
from tests.models.waypoint import tiny
from tests.server.talk import Listener, ask, get, video_stream
from tests.test_docs import blocks


def root(app):
    return app.link.removesuffix(f"{app.token}/")


def health(app, query=""):
    status, body = get(f"{root(app)}healthz{query}")
    return status, json.loads(body)


def test_every_route_but_healthz_needs_the_token(serve):
    app = serve(Listener())
    assert b"<canvas" in get(app.link)[1] and get(app.link[:-1]) == get(app.link)
    assert get(f"{app.link}main.js")[0] == 200
    for path in ("", "main.js", "index.html", f"{app.token[:-1]}/", f"{app.token}x/main.js", "%C3%A9/", "page/main.js"):
        status, body = get(root(app) + path)
        assert status == 403 and b"lacks the server's token" in body
    assert get(f"{app.link}..%2Fapp.py")[0] == 404
    for link in (root(app), f"{root(app)}{'x' * 24}/", f"{app.link}more/"):
        with pytest.raises(InvalidStatus, match="403"), Client(link):
            pass


def test_a_socket_from_another_site_is_refused(serve, join):
    app = serve(Listener())
    own = root(app).rstrip("/")
    for origin in ("http://example.com", "null", "http://127.0.0.1", f"{own}0", f"{own}.example.com"):
        with pytest.raises(InvalidStatus, match="403"), Client(app.link, origin=origin):
            pass
    assert health(app)[1]["free"] == 1
    join(app, origin=own)


def test_healthz_follows_the_places(serve, join):
    app = serve()
    early = join(app, "loading")
    assert health(app) == (503, {"state": "loading", "places": 0, "free": 0, "waiting": 1})
    assert ask(early, "start") == "you have no place yet"
    app.load(Listener(2))
    early.wait_until("ready")
    assert health(app) == health(app, "?free") == (200, {"state": "ready", "places": 2, "free": 1, "waiting": 0})
    join(app), join(app, "waiting")
    assert health(app) == (200, {"state": "ready", "places": 2, "free": 0, "waiting": 1})
    assert health(app, "?free")[0] == 503


def test_no_frame_waits_for_nagles_algorithm(serve, join, monkeypatch):
    ends, accept = [], socket.socket.accept
    monkeypatch.setattr(socket.socket, "accept", lambda listener: ends.append(accept(listener)) or ends[-1])
    join(serve(Listener()))
    assert ends[0][0].getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_the_manuals_mounted_app(stack):
    (code,), names = blocks("docs/guides/play.md", "python"), {"pool": tiny.pool(2)}
    exec(code, names)
    address = stack.enter_context(serving(names["site"], "127.0.0.1", 0))
    link = f"{address}/play/{names['app'].token}/"
    assert get(f"{link}style.css")[0] == get(f"{address}/play/healthz")[0] == 200
    assert get(f"{address}/play/{'x' * 24}/")[0] == 403
    with Client(link) as client:
        client.start()
        assert client.frame().step == 1


def test_bad_arguments_are_named():
    odd, mute = tiny.pool(), video_stream()
    odd.pipeline.frame_size, mute.text_encoder = (9, 16), None
    (loaded := PlayApp()).load(Listener())
    for message, call in {
        "the token must have 16": lambda: PlayApp(token="short"),
        "and nothing else": lambda: PlayApp(token="long enough, but/no path"),
        "idle must be at least": lambda: PlayApp(idle=0),
        "be a WorldPool or a VideoStream": lambda: PlayApp().load("Overworld/Waypoint-1.5-1B"),
        "even sides": lambda: PlayApp().load(odd),
        "needs a text_encoder": lambda: PlayApp().load(mute),
        "only a world": lambda: PlayApp().load(video_stream(), picture=tiny.image().numpy()),
        "has a model already": lambda: loaded.load(Listener()),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
