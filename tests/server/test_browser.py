"""What a player does, in a real Chromium. With KINETROPE_SCREENSHOTS=FOLDER, each state is photographed too."""

import os
import re
import shutil
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from kinetrope.media import read_video
from kinetrope.models.waypoint.taehv import Grow
from kinetrope.pipelines import Snapshot, WorldPool
from kinetrope.server import lobby
from tests.models.waypoint import tiny
from tests.server.talk import Listener, eventually, picture_file, video_stream

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("KINETROPE_CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if program is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a link in a new profile. No page may fault, open a dialog or ask another server for anything."""
    contexts, faults = [], []

    def open_page(link, script="", **options):
        contexts.append(browser.new_context(**{"viewport": {"width": 1180, "height": 800}} | options))
        page = contexts[-1].new_page()
        page.add_init_script(script)
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda request: link in request.url or faults.append(request.url))
        page.goto(link)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


def photograph(page, name):
    if folder := os.environ.get("KINETROPE_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def says(page, title, name=None):
    expect(page.get_by_role("heading", name=title)).to_be_visible()
    if name:
        photograph(page, name)


def plays(page):
    expect(page.locator("#cover")).to_be_hidden()


def click(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def choose(page, button, name, content):
    with page.expect_file_chooser() as chooser:
        click(page, button)
    chooser.value.set_files({"name": name, "mimeType": "application/octet-stream", "buffer": content})


def picture(page):
    read = "c => [c.height, c.width, [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]]"
    height, width, values = page.locator("canvas").evaluate(read)
    return np.array(values).reshape(height, width, 4)[..., :3]


def world(app, place=0):
    """There is none for a moment while a new one takes its place."""
    found = []
    eventually(lambda: found.append(app._lobby.game._worlds.get(place)) or found[-1])
    return found[-1]


def last_control(game, wanted):
    eventually(lambda: game.batches and wanted(game.batches[-1][0]))


class Relay:
    """A loopback port that passes connections on to the server, until it is cut."""

    def __init__(self, link):
        self._server, self._listener = urlsplit(link).port, socket.create_server(("127.0.0.1", 0))
        self.link = link.replace(f":{self._server}/", f":{self._listener.getsockname()[1]}/")
        self._ends, self.is_up = [], True
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_up = False
        ends, self._ends = self._ends, []
        for end in ends:
            with end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while True:
            near = self._listener.accept()[0]
            if not self.is_up:
                near.close()
                continue
            self._ends += [near, far := socket.create_connection(("127.0.0.1", self._server))]
            for ends in ((near, far), (far, near)):
                threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target):
        with suppress(OSError):
            while data := source.recv(2**16):
                target.sendall(data)


def test_the_decoded_picture_answers_a_key(serve, visit, monkeypatch):
    """Without noise the world settles on one picture, so that a change can only come from the key."""
    monkeypatch.setattr("kinetrope.pipelines.waypoint.pool.draw_noise", lambda _, __, shape, ___: torch.zeros(shape))
    small = tiny.pool()
    small.model.get_parameter("unpatchify.weight").mul_(30)
    small.model.get_parameter("ctrl_proj.weight").mul_(30)
    for grow in (module.conv for module in small.taehv.modules() if isinstance(module, Grow)):
        first, *later = grow.weight.split(grow.in_channels)
        for rows in later:  # so that a step's four frames are alike, and it does not matter which are seen
            rows.copy_(first)
    app = serve(WorldPool(small.model, small.taehv, frame_size=(144, 256)))
    page = visit(app.link)
    click(page, "Start without one")
    plays(page)

    def settled():
        clock = world(app).clock
        eventually(lambda: world(app).clock > clock + 20)
        pictures = np.stack([picture(page) for _ in range(4)])
        return pictures.reshape(4, 18, 8, 32, 8, 3).mean((0, 2, 4))  # in patches, which compression hardly changes

    page.locator("canvas").click()
    idle = settled()
    page.keyboard.down("w")
    held = settled()
    page.keyboard.up("w")
    assert np.abs(held - idle).mean() > max(3 * np.abs(settled() - idle).mean(), 2)
    expect(page.locator("#latency")).to_have_text(re.compile(r"\d+ ms"))
    expect(page.locator("#fps")).to_have_text(re.compile(r"[1-9]\d*"))


def test_a_world_from_a_picture_to_a_saved_file_and_a_clip(serve, visit, tmp_path):
    app = serve()
    page = visit(app.link)
    says(page, "Loading the model", "loading")
    small = tiny.pool()
    app.load(WorldPool(small.model, small.taehv, frame_size=(180, 320)))
    says(page, "Start a world", "ready")
    choose(page, "Choose a picture", f"{MARKUP}.png", b"text")
    expect(page.get_by_role("alert")).to_contain_text(f"Could not load {MARKUP}.png: the file is not a picture")
    photograph(page, "bad-picture")
    choose(page, "Choose a picture", "start.png", picture_file(size=(400, 500)))
    plays(page)
    photograph(page, "playing")

    click(page, "Record")
    eventually(lambda: world(app).clock > 30)
    photograph(page, "recording")
    with page.expect_download() as clip:
        click(page, "Stop recording")
    assert next(read_video(clip.value.path())).shape == (180, 320, 3)

    click(page, "Pause")
    says(page, "Paused", "paused")
    with page.expect_download() as saved:
        click(page, "Save world")
    saved.value.save_as(path := tmp_path / saved.value.suggested_filename)
    assert (Snapshot.load(path).seed, Snapshot.load(path).clock) == (0, world(app).clock)
    says(page, "Paused")

    click(page, "Restart")
    plays(page)
    assert world(app).seed == 1
    choose(page, "Load world", path.name, path.read_bytes())
    eventually(lambda: world(app).seed == 0 and world(app).clock > Snapshot.load(path).clock)
    plays(page)

    files = page.evaluate_handle(
        "bytes => { const t = new DataTransfer(); t.items.add(new File([Uint8Array.from(bytes)], 'a.png')); return t }",
        list(picture_file(size=(9, 16))),
    )
    page.dispatch_event("#stage", "drop", {"dataTransfer": files})
    eventually(lambda: world(app).seed == 3)
    click(page, "Full screen")
    page.wait_for_function("() => document.fullscreenElement?.id === 'theatre'")


def test_the_mouse_and_the_keys_are_taken_and_let_go(serve, visit):
    page = visit(serve(game := Listener()).link)
    click(page, "Start without one")
    plays(page)
    page.keyboard.press("q")
    page.locator("canvas").click()
    page.wait_for_function("() => document.pointerLockElement")
    for key in ("ShiftLeft", "KeyW", "Space", "Digit1", "Tab"):
        page.keyboard.down(key)
    page.mouse.down(button="right")
    last_control(game, lambda control: control.button == {"Shift", "W", "Space", "1", "Tab", "mouse_right"})
    page.mouse.up(button="right")
    page.locator("canvas").evaluate(
        "c => c.dispatchEvent(new MouseEvent('mousemove', {movementX: 40, movementY: -20}))"
    )
    page.mouse.wheel(0, 100)
    eventually(lambda: any(batch[0].mouse == [0.2, -0.1] for batch in game.batches))
    eventually(lambda: any(batch[0].scroll_wheel == -1 for batch in game.batches))

    page.evaluate("() => dispatchEvent(new Event('blur'))")
    last_control(game, lambda control: not control.button)
    page.wait_for_function("() => !document.pointerLockElement")
    page.locator("canvas").click()
    page.keyboard.down("KeyA")
    last_control(game, lambda control: control.button == {"A"})
    page.keyboard.press("Escape")
    last_control(game, lambda control: not control.button)
    assert not any("Q" in batch[0].button for batch in game.batches)


def test_with_a_keyboard_alone(serve, visit):
    page = visit(serve(game := Listener()).link)
    expect(page.get_by_role("button", name="Choose a picture")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    plays(page)
    expect(page.locator("canvas")).to_be_focused()
    page.keyboard.press("Enter")
    page.keyboard.down("ArrowLeft")
    last_control(game, lambda control: control.mouse[0] < 0 == control.mouse[1])
    for key in ("Escape", "Tab", "Enter"):
        page.keyboard.press(key)
    says(page, "Paused")
    page.keyboard.press("Enter")
    plays(page)


def test_waiting_slowness_and_idling_are_said(serve, visit):
    app = serve(Listener(frame_size=(360, 640), seconds=0.2))
    first = visit(app.link)
    click(first, "Start without one")
    expect(first.locator("#notice")).to_contain_text("Slower than real time")
    photograph(first, "slow")
    second = visit(app.link, viewport={"width": 400, "height": 700})
    says(second, "Waiting for a place", "waiting")
    expect(second.locator("#detail")).to_have_text("You are next.")
    player = next(iter(app._lobby._players.values()))
    player.last_input -= 271
    expect(first.locator("#notice")).to_contain_text("Your place is freed in")
    player.last_input -= 30
    says(first, "Disconnected", "idle")
    expect(first.locator("#detail")).to_contain_text("without input")
    second.reload()
    says(second, "Start a world")
    click(first, "Join again")
    says(first, "Waiting for a place")


def test_a_short_drop_or_a_reload_resumes_the_same_world(serve, visit, monkeypatch):
    app = serve(tiny.pool())
    page = visit((relay := Relay(app.link)).link)
    click(page, "Start without one")
    plays(page)
    same = world(app)
    relay.cut()
    says(page, "Disconnected", "dropped")
    relay.is_up, before = True, picture(page)
    plays(page)
    eventually(lambda: (picture(page) != before).any())
    page.reload()
    plays(page)
    (player,) = app._lobby._players.values()
    for hidden in (True, False):
        page.evaluate("value => Object.defineProperty(document, 'hidden', {value, configurable: true})", hidden)
        eventually(lambda hidden=hidden: player.is_playing != hidden)
    click(page, "Pause")
    says(page, "Paused")
    page.reload()
    says(page, "Paused")
    eventually(lambda: picture(page).shape == (18, 32, 3))
    assert world(app) is same

    monkeypatch.setattr(lobby, "GRACE", 0)
    relay.cut()
    eventually(lambda: app._lobby.free)
    relay.is_up = True
    says(page, "Start a world")
    expect(page.get_by_role("alert")).to_contain_text("your game is gone")

    app.token = "that-of-a-restarted-server"
    relay.cut()
    relay.is_up = True
    expect(page.locator("#detail")).to_contain_text("This link is out of date")


def test_a_video_is_steered_by_a_prompt(serve, visit):
    page = visit(serve(stream := video_stream()).link)
    says(page, "Start a video", "video-ready")
    expect(page.get_by_role("button", name="Save world")).to_be_hidden()
    page.keyboard.type("a fox\n")
    plays(page)
    photograph(page, "video")
    keys = stream._conditioning.layers[0][0][0].clone()
    page.get_by_label("Prompt").fill(MARKUP * 3)
    click(page, "Steer")
    expect(page.get_by_role("alert")).to_contain_text(f"{MARKUP * 3} is too long")
    page.get_by_label("Prompt").fill(MARKUP)
    click(page, "Steer")
    eventually(lambda: not stream._conditioning.layers[0][0][0].equal(keys))
    expect(page.locator("#latency")).to_have_text(re.compile(r"\d+ ms"))
    assert stream._videos[0].seed == 0
    page.reload()
    click(page, "Restart")
    eventually(lambda: stream._videos[0].seed == 1)
    click(page, "Full screen")
    page.wait_for_function("() => document.fullscreenElement?.contains(document.activeElement.closest('form'))")
    photograph(page, "video-full-screen")


def test_a_browser_that_cannot_decode_says_so_and_takes_no_place(serve, visit):
    app = serve(Listener())
    says(visit(app.link, "delete window.VideoDecoder"), "This page cannot play video here", "insecure")
    assert app._lobby.free == 1
