"""`VideoStream`, from its files to its pixels."""

import re
import shutil
from dataclasses import replace
from itertools import islice

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from kinetrope.bench.models.causal_wan import cases
from kinetrope.models import CausalWan
from kinetrope.models.causal_wan.releases import RELEASES, WAN_1_3B
from kinetrope.models.checkpoint import Checkpoint
from kinetrope.pipelines import CausalWanLoop, VideoSettings, VideoStream
from kinetrope.pipelines.graphs import Graphs
from kinetrope.pipelines.video.parts import TextEncoder, load_wan_vae
from kinetrope.pipelines.video.stream import find_published
from kinetrope.verify.problem import Filler
from tests.pipelines import fake_cuda
from tests.pipelines.video import golden, tiny
from tests.test_docs import blocks

SETTINGS = VideoSettings(chunk_frames=2, window=5, sink=1, steps=(1000, 500), latent_size=(2, 4))


@pytest.fixture(scope="module")
def folder(golden_root, tmp_path_factory):
    folder = golden.write(golden_root, tmp_path_factory.mktemp("video"), "longlive")
    return tiny.write_wan(folder, golden.read(golden_root)[0]["text_dim"])


@pytest.fixture
def model():
    sizes = {"dim": 32, "num_heads": 2, "ffn_dim": 16, "num_layers": 2, "text_len": 3, "text_dim": 4}
    return CausalWan(replace(WAN_1_3B, frame_seqlen=2, **sizes), dtype=torch.float64)


def test_the_manual(folder):
    (code,), names = blocks("docs/models/text-to-video.md", "python"), {"folder": folder}
    code = re.sub(r'"a (\w+) [\w ]+"', r'"\1"', code)  # the tiny model reads 10 letters
    exec(code.replace('"Efficient-Large-Model/LongLive-1.3B"', "folder, wan=folder"), names)
    assert names["frames"].shape[:2] == (2, 12)


def test_the_published_sizes_and_settings():
    weights = CausalWan(WAN_1_3B, device="meta").state_dict()
    assert (len(weights), sum(map(torch.numel, weights.values()))) == (825, 1_418_996_800)
    _, longlive = find_published(Checkpoint("efficient-large-model/LongLive-1.3B"), None)
    _, two_steps = find_published(Checkpoint("zhuhz22/Causal-Forcing"), "framewise-2step")
    assert (longlive.window, longlive.sink, longlive.chunk_frames) == (12, 3, 3)
    assert (two_steps.chunk_frames, two_steps.steps, len(two_steps.first_steps)) == (1, (1000, 500), 4)


@pytest.mark.parametrize("variant", RELEASES)
def test_a_folder_is_known_by_its_file(golden_root, tmp_path, variant):
    golden.write(golden_root, tmp_path, variant, num_frame_per_block=None, denoising_step_list=None)
    settings = find_published(Checkpoint(tmp_path), None)[1]
    assert settings == replace(RELEASES[variant].settings, latent_size=settings.latent_size)
    stream = VideoStream(model := CausalWan.from_pretrained(tmp_path), settings)
    stream.set_prompt(torch.zeros(1, model.config.text_len, model.config.text_dim))
    passes = []
    model.register_forward_hook(lambda *_: passes.append(stream.clock))
    stream.step(), stream.step()
    assert [passes.count(clock) for clock in (0, settings.chunk_frames)] == [5, len(settings.steps) + 1]


@pytest.mark.parametrize("variant", ["longlive", "framewise-2step"])
def test_a_stream_from_parts_has_the_models_settings_but_for_those_given(golden_root, tmp_path, variant):
    golden.write(golden_root, tmp_path, variant, num_frame_per_block=None, denoising_step_list=None)
    model, own = CausalWan.from_pretrained(tmp_path), replace(RELEASES[variant].settings, latent_size=(4, 6))
    assert VideoStream(model).settings == VideoStream(CausalWan(model.config)).settings == own
    assert VideoStream(model, VideoSettings(shift=3.0)).settings == replace(own, shift=3.0)
    assert VideoStream(model, replace(VideoSettings(), shift=3.0)).settings == replace(own, shift=3.0)
    assert VideoStream(model, VideoSettings(window=21, sink=0)).settings == replace(own, window=21, sink=0)
    assert VideoStream(model, replace(own, first_steps=None)).settings.first_steps is None
    ring = model.new_state().rings[0]
    assert (ring.window, ring.sink) == (own.window, own.sink)


@pytest.mark.parametrize("name", ["plain", "sinks", "infinity", "switch_replace"])
@pytest.mark.parametrize("on_hub", [False, True])
def test_a_config_gives_the_window_and_the_sinks(golden_root, tmp_path, monkeypatch, name, on_hub):
    run = golden.read(golden_root)[0]["runs"][name]
    keys = ("local_attn_size", "sink_size", "use_infinite_attention", "global_sink")
    golden.write(golden_root, tmp_path, "longlive", **{key: run[key] for key in keys})
    monkeypatch.setattr("kinetrope.models.checkpoint._download", lambda name, file, revision: tmp_path / file)
    found = VideoStream(CausalWan.from_pretrained("my/model" if on_hub else tmp_path, variant="longlive")).settings
    assert (found.window, found.sink) == ((21, 0) if name == "plain" else (8, 2))
    assert (found.move_sinks, found.keep_sinks) == (name == "infinity", name != "switch_replace")


@pytest.mark.parametrize("change", [{"max_chunk_size": 4}, {"latent_height": None}, {"adapter": {"use_rslora": True}}])
def test_a_setting_that_would_be_dropped_is_refused(golden_root, tmp_path, change):
    with pytest.raises(ValueError, match=r"max_chunk_size|latent_size|use_rslora"):
        CausalWan.from_pretrained(golden.write(golden_root, tmp_path, **change))


def test_a_window_that_cannot_fit_is_refused_before_any_download(monkeypatch):
    monkeypatch.setattr("kinetrope.models.checkpoint._download", lambda *_: pytest.fail("downloaded"))
    with pytest.raises(ValueError, match=r"window of 100000 .* would take"):
        VideoStream.from_pretrained("gdhe17/Self-Forcing", window=100_000)


@pytest.mark.parametrize(("part", "load"), [("text_encoder", TextEncoder.from_pretrained), ("vae", load_wan_vae)])
@pytest.mark.parametrize("fault", ["it lacks", "no place for"])
def test_the_other_parts_are_refused_unless_they_load_whole(folder, tmp_path, part, load, fault):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (file,) = (tmp_path / part).glob("*.safetensors")
    tensors = {name: x.clone() for name, x in load_file(file).items()}
    name = min(name for name in tensors if name.endswith(".weight") and "encoder" in name)
    if fault == "it lacks":
        del tensors[name]
    else:
        tensors[f"{name}_scale"] = torch.ones(())
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(ValueError, match=f"{fault} {name}"):
        load(tmp_path)


@pytest.mark.parametrize("fast", [False, True], ids=["vae", "taehv"])
def test_the_chunks_join_as_one_clip(folder, fast):
    stream = VideoStream.from_pretrained(folder, wan=folder, taehv=folder if fast else None, streams=2)
    stream.set_prompt(["a cat", "a dog"])
    chunks = list(islice(stream, 3))
    stream.reset()
    latents, decoder = torch.cat([stream.step() for _ in range(3)], 2), stream.decoder
    if fast:
        whole = decoder.decode(latents.transpose(1, 2))
    else:
        mean, std = torch.tensor([decoder.config.latents_mean, decoder.config.latents_std])[..., None, None, None]
        whole = decoder.decode(latents * std + mean).sample.transpose(1, 2) / 2 + 0.5
    assert [chunk.shape for chunk in chunks] == [(2, frames, 32, 48, 3) for frames in (9, 12, 12)]
    assert_close(torch.cat(chunks, 1).float(), 255 * whole.permute(0, 1, 3, 4, 2), rtol=0, atol=0.501)


def test_text_is_cleaned_padded_with_zeros_and_never_cut(folder):
    encode = VideoStream.from_pretrained(folder, wan=folder).text_encoder
    context = encode(["a &amp;amp;\n  \uff42 ", "a & b", "a"], 10)
    assert context[0].equal(context[1])
    assert context.any(-1).sum(1).tolist() == [7, 7, 3]
    assert_close(context[2], encode(["a"], 10)[0])
    with pytest.raises(ValueError, match="12 tokens, and the model's limit is 10"):
        encode(["abcdefghij"], 10)


@pytest.mark.parametrize("keep_sinks", [True, False])
@pytest.mark.parametrize(("window", "sink"), [(5, 1), (2, 0), (7, 5)])
@pytest.mark.in_turn("keep_sinks")
def test_streams_are_independent_and_hold_no_more_as_they_go(model, window, sink, keep_sinks):
    settings, (first, second) = (
        replace(SETTINGS, window=window, sink=sink, keep_sinks=keep_sinks),
        torch.randn(2, 2, 3, 4),
    )
    both = VideoStream(model, settings, streams=2, seed=7)
    alone = [VideoStream(model, settings, seed=seed) for seed in (7, 8)]
    for stream, prompts in zip([both, *alone], [first, *first.split(1)], strict=True):
        stream.set_prompt(prompts)
    for chunk in range(7):
        if chunk in (1, 2, 5):
            both.set_prompt(second[1:] * chunk, [1])
            alone[1].set_prompt(second[1:] * chunk)
        assert_close(both.step(), torch.cat([stream.step() for stream in alone]))
    assert [video.recent.shape[2] for video in both._videos] == [window, window]


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("first_steps", [None, (1000, 750, 250)])
def test_one_stream_can_wait_or_begin_again_while_the_others_go_on(model, first_steps, graphs, monkeypatch):
    settings, prompts = replace(SETTINGS, first_steps=first_steps), torch.randn(4, 3, 4)
    three = VideoStream(model, settings, streams=3, seed=7)
    alone = [VideoStream(model, settings, seed=seed) for seed in (7, 8, 9, 40)]
    for stream, context in zip([three, *alone], [prompts[:3], *prompts.split(1)], strict=True):
        stream.set_prompt(context)
    if graphs:
        fake_cuda.install(monkeypatch)
        three._graphs = Graphs(torch.device("cpu"))
    for turn, ids in enumerate([[0, 1], [2, 0, 1], [1], [0, 1, 2], [1, 2], [2, 1, 0], [0, 2]]):
        if turn == 3:
            three.reset([1], seed=40)
            three.set_prompt(prompts[3:], [1])
            alone[1] = alone[3]
        if turn == 5:
            for stream in (three, *alone[:3]):
                stream.set_prompt(prompts[:1].expand(stream.streams, -1, -1))
        assert_close(three.step(stream_ids=ids), torch.cat([alone[stream].step() for stream in ids]))
    assert three.clock == 10


@pytest.mark.parametrize("fast", [False, True], ids=["vae", "taehv"])
def test_a_stream_that_begins_again_is_decoded_afresh(folder, fast):
    stream = VideoStream.from_pretrained(folder, wan=folder, taehv=folder if fast else None, streams=2)
    stream.set_prompt(["a cat", "a dog"])
    first, second = islice(stream, 2)
    stream.reset()
    stream.next_frames([0])
    assert [len(clip) for clip in stream.next_frames()] == [12, 9]
    stream.reset()
    stream.next_frames([0])
    going, begun = next(stream)
    assert_close(going, second[0], rtol=0, atol=1)
    assert_close(begun, first[1, [0, 0, 0, *range(9)]], rtol=0, atol=1)


@pytest.mark.parametrize("keep_sinks", [True, False])
def test_with_moved_sinks_only_the_window_matters_and_not_the_clock(model, keep_sinks):
    """Also after a new prompt, whose new sinks must be held where the first ones were."""
    prompt, found = torch.randn(1, 3, 4), []
    frames, noise = torch.randn(1, 16, 5, 2, 4).double(), torch.randn(1, 16, 2, 2, 4).double()
    for later in (1, 300):
        state, conditioning = model.new_state(sink=1, move_sinks=True, window=5), model.condition(prompt)
        for frame in [frames[:, :, :1], *frames.split(1, 2)]:
            model(frame, torch.zeros(1, 1), conditioning, state=state, commit=True)
        for ring in state.rings:
            ring.append(*torch.zeros(2, 1, 2 * later, 2, 16).double())
        model.recache(frames, conditioning, state=state, keep_sinks=keep_sinks)
        found.append(model(noise, torch.ones(1, 1), conditioning, state=state)[0])
    assert_close(*found, rtol=0, atol=1e-5)


def test_an_interrupted_stream_says_so(model, monkeypatch):
    stream = VideoStream(model, SETTINGS)
    stream.set_prompt(torch.randn(1, 3, 4))
    expected = stream.step()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(stream._state.rings[1], "append", lambda *_, **__: 1 / 0)
        stream.step()
    with pytest.raises(ValueError, match="interrupted"):
        stream.step()
    stream.reset()
    assert stream.step().equal(expected)


def test_bad_input_is_named(model, tmp_path):
    stream = VideoStream(model, SETTINGS, streams=2)
    for message, call in {
        "no prompt yet": stream.step,
        "no decoder": lambda: next(stream),
        "no text_encoder": lambda: stream.set_prompt("a cat"),
        "for all 2 streams": lambda: stream.set_prompt(torch.ones(1, 3, 4), [1]),
        "finite": lambda: stream.set_prompt(torch.full((2, 3, 4), torch.nan)),
        "window must hold": lambda: VideoSettings(chunk_frames=3, window=5, sink=3),
        "steps must fall": lambda: VideoSettings(steps=(250, 500)),
        "frame_seqlen": lambda: VideoStream(model),
        "use VideoStream": lambda: CausalWanLoop(model, guidance=1),
        "no known text-to-video model": lambda: VideoStream.from_pretrained(tmp_path),
        "variant must be one of": lambda: VideoStream.from_pretrained("gdhe17/Self-Forcing", variant="framewise"),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_the_benchmarks_two_forms_agree_and_repeat():
    (case,) = (case for case in cases() if case.op == "chunk")
    problem = case.small.build(Filler(torch.device("cpu"), torch.float32))
    ours, plain = ([run(*problem.inputs) for _ in range(2)] for run in (problem.op, problem.formula))
    assert_close(ours, plain, rtol=0, atol=1e-4)
    assert_close(*ours)


@pytest.mark.gpu
def test_graphs_give_the_same_video(model):
    model, prompts, found = model.to("cuda", torch.bfloat16), torch.randn(2, 1, 3, 4, device="cuda"), []
    for graphs in (False, True):
        stream = VideoStream(model, replace(SETTINGS, first_steps=(1000, 750, 250)), cuda_graphs=graphs)
        found.append([(stream.set_prompt(prompt), stream.step(), stream.step())[1:] for prompt in prompts])
    assert_close(*found, rtol=0, atol=0)
    assert len(stream._graphs._replays) == 2
