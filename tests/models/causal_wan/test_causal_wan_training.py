"""Gradients through a rollout and a whole clip, and the way from a trained model to a file and back."""

import re
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

import kinetrope
from kinetrope.models import CausalWan
from kinetrope.models.causal_wan.releases import RELEASES
from kinetrope.pipelines import VideoSettings, VideoStream
from tests.models.causal_wan import tiny
from tests.pipelines.video import golden
from tests.test_docs import blocks

SAMPLE = Path(__file__).parent / "samples" / "saved-v1"
SETTINGS = VideoSettings(chunk_frames=2, window=5, sink=1, latent_size=tiny.FRAME)


def video_model(dtype=torch.float32, settings=SETTINGS, **changes):
    return tiny.model(dtype, in_dim=3, num_action_per_block=0, video=settings, **changes)


def clip(model, frames, batch=2):
    latents, context = tiny.video(3, frames, batch), tiny.prompt(model.config, batch)["context"]
    return latents.to(model.dtype), 1000 * torch.rand(batch, frames), context


def rollout(model, latents, timestep, context, chunk=2, **state):
    conditioning, state = model.condition(context), model.new_state(len(latents), **state)
    chunks = zip(latents.split(chunk, 2), timestep.split(chunk, 1), strict=True)
    return torch.cat([model(*each, conditioning, state=state, commit=True)[0] for each in chunks], 2)


def gradients(model, output):
    found = torch.autograd.grad(output.square().mean(), list(model.parameters()))
    return dict(zip(dict(model.named_parameters()), found, strict=True))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("move_sinks", [False, True])
@pytest.mark.in_turn("move_sinks")
def test_one_backward_after_a_rollout_on_the_kernels(checkpointing, move_sinks, launches):
    """The twin keeps its own copy of the past, so it needs neither `at` nor `spare`."""
    model = video_model(num_layers=1).requires_grad_()
    inputs, passes = clip(model, 8, batch=1), []
    with kinetrope.backend("torch"):
        exact = deepcopy(model).double()
        expected = gradients(exact, rollout(exact, *inputs, move_sinks=move_sinks))
    model.enable_gradient_checkpointing(checkpointing)
    model.blocks[0].register_forward_pre_hook(lambda *_: passes.append(1))
    found = gradients(model, rollout(model, *inputs, move_sinks=move_sinks, spare=8))
    assert_close(found, expected, check_dtype=False, rtol=1e-4, atol=1e-5)
    assert len(passes) == (8 if checkpointing else 4) and any("backward" in launch.name for launch in launches)


def test_a_backward_that_needs_evicted_frames_says_so():
    model = video_model().requires_grad_()
    model.enable_gradient_checkpointing()
    with pytest.raises((RuntimeError, ValueError), match="spare"):
        rollout(model, *clip(model, 8)).sum().backward()


@pytest.mark.parametrize(
    ("chunk", "window", "sink", "move_sinks"),
    [(2, 21, 0, False), (2, 5, 0, True), (2, 5, 1, False), (2, 5, 1, True), (1, 4, 2, True), (3, 7, 4, True)],
)
def test_a_whole_clip_equals_its_rollout(chunk, window, sink, move_sinks):
    model = video_model(torch.float64)
    latents, timestep, context = clip(model, 12)
    settings = VideoSettings(chunk_frames=chunk, window=window, sink=sink, move_sinks=move_sinks)
    whole, _ = model(latents, timestep, model.condition(context), settings=settings)
    state = {"window": window, "sink": sink, "move_sinks": move_sinks and sink > 0}
    assert_close(whole, rollout(model, latents, timestep, context, chunk, **state), rtol=0, atol=1e-6)


def test_and_it_does_with_the_models_own_settings():
    model = video_model(torch.float64)
    latents, timestep, context = clip(model, 12)
    whole, _ = model(latents, timestep, model.condition(context))
    assert_close(whole, rollout(model, latents, timestep, context), rtol=0, atol=1e-6)


def test_a_whole_clips_gradients_on_the_kernels_reach_its_past_and_never_its_future(launches):
    model = video_model(num_layers=1).requires_grad_()
    latents, timestep, context = clip(model, 8, batch=1)

    def found(model):
        x = latents.clone().requires_grad_()
        velocity, _ = model(x, timestep, model.condition(context))
        return torch.autograd.grad(velocity[:, :, 4:6].square().sum(), [x, *model.parameters()])

    with kinetrope.backend("torch"):
        expected = found(deepcopy(model).double())
    assert_close(found(model), expected, check_dtype=False, rtol=1e-4, atol=1e-4)
    assert expected[0].abs().sum((0, 1, 3, 4)).bool().tolist() == [True, False, True, True, True, True, False, False]


@pytest.mark.gpu
@pytest.mark.parametrize("whole", [False, True], ids=["rollout", "clip"])
def test_gradients_on_a_gpu_with_the_layouts_of_split_tokens(whole, monkeypatch, launches):
    """One rank, whose collectives are copies. An all-to-all leaves the batch axis inside the tokens'."""
    for name in ("all_to_all", "all_gather", "all_reduce_sum"):
        monkeypatch.setattr(f"kinetrope._torch.{name}", lambda x, mesh: x.contiguous().clone())
    model = video_model(num_layers=1, dim=128).requires_grad_()
    model.enable_gradient_checkpointing()
    inputs = clip(model, 8)

    def found(model):
        latents, timestep, context = (x.to(model.device) for x in inputs)
        if whole:
            output = model(latents, timestep, model.condition(context))[0]
        else:
            output = rollout(model, latents, timestep, context, spare=8)
        return torch.cat([x.flatten().cpu().double() for x in gradients(model, output.float()).values()])

    with kinetrope.backend("torch"):
        exact, plain = found(deepcopy(model).double()), found(deepcopy(model).bfloat16())
    model = model.to("cuda", torch.bfloat16)
    model.mesh = model.token_mesh = Mock(size=lambda: 1, get_local_rank=lambda: 0)
    assert (found(model) - exact).norm() < 2 * (plain - exact).norm()


def test_what_a_whole_clip_cannot_be_is_named():
    model, policy = video_model(), tiny.model()
    latents, timestep, context = clip(model, 4)
    given = latents, timestep, model.condition(context)
    for message, call in {
        "whole chunks of 2 frames, got 3": lambda: model(latents[:, :, :3], timestep[:, :3], given[2]),
        "need a state": lambda: model(*given, commit=True),
        "layers for actions need": lambda: policy(
            **tiny.inputs(policy.config, 2), conditioning=policy.condition(context)
        ),
        "a state has its own": lambda: model(*given, state=model.new_state(2), settings=SETTINGS),
        "be a VideoSettings": lambda: model(*given, settings={"window": 4}),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.parametrize("kind", ["video", "policy", "partly set", "unset"])
def test_a_saved_model_comes_back_whole(kind, tmp_path):
    settings = {"video": SETTINGS, "partly set": VideoSettings(window=6), "unset": None}
    model = tiny.model(model_type="i2v") if kind == "policy" else video_model(settings=settings[kind])
    model.blocks[0] = torch.compile(model.blocks[0])
    for _ in range(2):
        model.save_pretrained(tmp_path / "new" / "folder")
    back = CausalWan.from_pretrained(tmp_path / "new" / "folder")
    assert back.config == model.config
    assert_close(list(back.parameters()), list(model.parameters()), rtol=0, atol=0)


def test_the_stored_sample_opens_and_a_later_version_is_refused(tmp_path):
    model = CausalWan.from_pretrained(SAMPLE)
    assert (model.config.dim, VideoStream(model).settings.window) == (8, 5)
    assert sum(weight.sum() for weight in model.parameters()).item() == pytest.approx(-20.85240, abs=1e-4)
    (tmp_path / "config.json").write_text((SAMPLE / "config.json").read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="version must be one of 1, got 2"):
        CausalWan.from_pretrained(tmp_path)


def test_what_cannot_be_saved_is_refused_and_no_other_model_is_lost(golden_root, tmp_path, monkeypatch):
    before = (golden.write(golden_root, tmp_path) / "config.json").read_text()
    with pytest.raises(ValueError, match="another model's config"):
        video_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="in 8 bits"):
        CausalWan(video_model().config, quant="int8").save_pretrained(tmp_path / "new")
    assert (tmp_path / "config.json").read_text() == before and not list(tmp_path.rglob("*.safetensors"))

    (tmp_path / "config.json").unlink()  # as the published folders have none
    with pytest.raises(ValueError, match="another model's checkpoints/self_forcing_dmd"):
        video_model().save_pretrained(tmp_path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("safetensors.torch.save_file", Mock(side_effect=KeyboardInterrupt))
        video_model().save_pretrained(tmp_path / "new")
    (model := video_model()).save_pretrained(tmp_path / "new")
    assert_close(CausalWan.from_pretrained(tmp_path / "new").state_dict(), model.state_dict())


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q", "v", "ffn.0", "ffn.2"], **options)
    return peft.get_peft_model(model, config)


def test_a_peft_lora_trains_and_comes_back(tmp_path):
    video_model().save_pretrained(tmp_path)
    model = CausalWan.from_pretrained(tmp_path)
    inputs = clip(model, 6)
    before, wrapped = rollout(model, *inputs), adapted(model)
    wrapped.enable_gradient_checkpointing()
    optimiser = torch.optim.SGD([weight for weight in wrapped.parameters() if weight.requires_grad], lr=5)
    rollout(wrapped, *inputs, spare=6).square().mean().backward()
    optimiser.step()
    expected = rollout(wrapped, *inputs).detach()
    assert (expected - before).abs().max() > 0.05

    wrapped.save_pretrained(tmp_path / "lora")
    for source in (tmp_path / "lora", tmp_path / "lora" / "adapter_model.safetensors"):
        assert_close(rollout(CausalWan.from_pretrained(tmp_path, lora=source), *inputs), expected)
    with pytest.raises(ValueError, match="merge any adapter first"):
        model.save_pretrained(tmp_path / "merged")
    wrapped.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(rollout(CausalWan.from_pretrained(tmp_path / "merged"), *inputs), expected)


@pytest.mark.parametrize("option", [{"use_rslora": True}, {"use_dora": True}, {"alpha_pattern": {"q": 1}}])
def test_a_lora_that_would_merge_wrongly_is_refused(option, tmp_path):
    video_model().save_pretrained(tmp_path)
    adapted(video_model(), **option).save_pretrained(tmp_path / "lora")
    with pytest.raises(ValueError, match=f"{next(iter(option))} is not supported"):
        CausalWan.from_pretrained(tmp_path, lora=tmp_path / "lora")


def test_a_trainers_folders(golden_root, tmp_path):
    published, trained, lora = (tmp_path / name for name in ("published", "checkpoint_model_001000", "lora"))
    golden.write(golden_root, published, "longlive")
    base = torch.load(published / RELEASES["longlive"].file)["generator"]
    wrapped = {
        re.sub(r"(blocks\.\d+)", r"\1._checkpoint_wrapped_module._orig_mod", name): x for name, x in base.items()
    }
    trained.mkdir(), lora.mkdir()
    (trained / "config.json").write_text((published / "config.json").read_text())
    torch.save({"generator": {name: 0 * x for name, x in base.items()}, "generator_ema": wrapped}, trained / "model.pt")
    torch.save(torch.load(published / "models/lora.pt") | {"critic_lora": {}, "step": 7}, lora / "model.pt")

    alpha = golden.read(golden_root)[0]["adapter"]["alpha"]
    (lora / "adapter_config.json").write_text(f'{{"lora_alpha": {alpha}}}')
    expected = CausalWan.from_pretrained(published).state_dict()
    for folder, variant, window in ((trained, None, 21), (trained, "longlive", 12), (published, None, 12)):
        found = CausalWan.from_pretrained(folder, variant=variant, lora=lora)
        assert_close(found.state_dict(), expected, rtol=0, atol=0)
        assert found.config.window == window
    torch.save(base, lora / "whole.pt")
    for message, source in {"holds no LoRA": lora / "whole.pt", "no folder": tmp_path / "absent"}.items():
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            CausalWan.from_pretrained(trained, lora=source)
    video_model(num_layers=1).save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match=r"do not fit|no place for"):
        CausalWan.from_pretrained(tmp_path / "other", lora=lora)


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    video_model(settings=replace(SETTINGS, chunk_frames=3, window=21, sink=0)).save_pretrained("tiny")
    code = "\n".join(blocks("docs/guides/train-a-video-model.md", "python")[:-1])
    for real, small in {"gdhe17/Self-Forcing": "tiny", "16, 21, 60, 104": "3, 21, 4, 6", "512, 4096": "5, 7"}.items():
        code = code.replace(real, small)
    exec(code, names := {})
    assert names["tuned"].config == names["model"].config
