"""`kinetrope video`, end to end on tiny real classes."""

import signal

import numpy as np
import pytest

from kinetrope.media import read_video
from kinetrope.models import CausalWan
from kinetrope.pipelines import VideoStream
from kinetrope.pipelines.video import clip
from tests.pipelines.video import golden, tiny


@pytest.fixture(scope="module")
def folder(golden_root, tmp_path_factory):
    folder = golden.write(golden_root, tmp_path_factory.mktemp("video"), "longlive")
    return tiny.write_wan(folder, golden.read(golden_root)[0]["text_dim"])


@pytest.fixture
def video(cli, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: cli("video", folder, *arguments, "--out", "clip.mp4", "--force", "--device", "cpu")


def test_a_prompt_takes_over_at_the_first_chunk_after_its_time(video, folder, monkeypatch):
    clocks, set_prompt = [], VideoStream.set_prompt
    monkeypatch.setattr(VideoStream, "set_prompt", lambda self, x: (clocks.append(self.clock), set_prompt(self, x)))
    ran = video("a cat", "--seconds", 3, "--then", 1, "a dog", "--then", 2, "a fox", "--wan", folder)
    assert (ran.status, ran.out.splitlines()[0]) == (0, "Wrote 48 frames of 48×32 to clip.mp4.")
    assert clocks == [0, 6, 9]
    assert len(list(read_video("clip.mp4"))) == 48


def test_a_prompt_stays_with_its_time_wherever_it_is_typed(video, monkeypatch):
    given, random_parts = [], clip.random_parts

    def listening(*args, **kwargs):
        *parts, encode = random_parts(*args, **kwargs)
        return *parts, lambda prompts, length: given.append(prompts) or encode(prompts, length)

    monkeypatch.setattr(clip, "random_parts", listening)
    assert video("--then=0.5", "a dog", "a cat", "--random-weights", "--seconds", 1).status == 0
    assert given == [["a cat", "a dog"]]


def test_taehv_and_8_bits(video, folder):
    options = "--quant", "int8", "--kv", "fp8", "--window", 6, "--sink", 1, "--replace-sinks"
    assert video("a", "--seconds", 1, "--wan", folder, "--taehv", folder / "taew2_1.safetensors", *options).status == 0
    assert len(list(read_video("clip.mp4"))) == 16


def test_sinks_move_unless_a_flag_says_not(video, monkeypatch):
    states, new_state = [], CausalWan.new_state
    monkeypatch.setattr(
        CausalWan, "new_state", lambda *args, **options: states.append(new_state(*args, **options)) or states[-1]
    )
    moved = []
    for flags in ([], ["--no-move-sinks"], ["--move-sinks"]):
        assert video("a", "--random-weights", "--seconds", 0.5, "--window", 6, "--sink", 1, *flags).status == 0
        moved.append(states[-1].move_sinks)
    assert moved == [True, False, True]


def test_random_weights_follow_the_seed_and_the_prompt(video):
    def frames(*arguments):
        assert video(*arguments, "--random-weights", "--seconds", 0.5).status == 0
        return np.stack(list(read_video("clip.mp4")))

    assert [np.array_equal(frames("a"), frames(*other)) for other in (["a"], ["b"], ["a", "--seed", 1])] == [1, 0, 0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_keeps_its_frames(video, monkeypatch, request, number):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    step = VideoStream.step
    monkeypatch.setattr(
        VideoStream, "step", lambda self, **ids: signal.raise_signal(number) if self.clock else step(self, **ids)
    )
    ran = video("a", "--random-weights")
    assert (ran.status, len(list(read_video("clip.mp4")))) == (128 + number, 9)
    assert "Stopped early" in ran.err


def test_a_window_that_cannot_fit_is_refused_before_the_model_is_built(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("kinetrope.pipelines.video.clip.random_parts", lambda *_, **__: pytest.fail("built"))
    ran = cli("video", "gdhe17/Self-Forcing", "a", "--random-weights", "--window", 100_000, "--out", tmp_path / "a.mp4")
    assert ran.status == 2 and "a window of 100000" in ran.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "cat"], "in quotes"),
        (["a", "--then", 2, "--replace-sinks"], "--then takes a number of seconds and a prompt"),
        (["a", "--then", 2], "--then takes a number of seconds and a prompt"),
        (["a", "--then", 2, "-h"], "--then takes a number of seconds and a prompt"),
        (["a", "--then", "2 dogs run", "b"], "--then takes a number of seconds and a prompt"),
        (["a", "--then=2 a dog", "--replace-sinks"], "--then takes a number of seconds and a prompt"),
        (["a", "--then", "b", 2], "--then takes a number of seconds and a prompt"),
        (["a", "--then", 9, "b"], "at most 4.3125"),
        (["a", "--then", 2, "b", "--then", 1, "c"], "must rise"),
        (["a", "--then", "nan", "b"], "must rise"),
        (["a", "--seconds", "nan"], "--seconds must be above 0"),
        (["a", "--sink", 11], "window must hold"),
        (["a", "--kv", "int4"], "--kv must be int8 or fp8"),
        (["a", "--wan", "."], "has no vae/config.json"),
    ],
)
def test_bad_input_is_one_line(video, arguments, message):
    ran = video(*arguments)
    assert (ran.status, ran.err.count("\n")) == (2, 1) and message in ran.err
