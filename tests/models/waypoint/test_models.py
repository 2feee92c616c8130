"""What the goldens cannot show of the two models: ε, the work saved, layouts, padding and bad arguments."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kinetrope.models import TAEHV, Waypoint, residual
from kinetrope.models.waypoint import transformer
from kinetrope.models.waypoint.taehv import Grow
from tests.models.waypoint import tiny
from tests.models.waypoint.tiny import assert_equal


def inputs(model, batch=1):
    return torch.randn(batch, *model.config.latent_shape), torch.randn(batch, model.config.n_buttons + 3)


def test_every_norm_has_float32s_epsilon(backend, monkeypatch):
    """With mean squares near ε, a norm's output has the mean square m / (m + ε), which tells what ε was."""
    model, pairs = tiny.waypoint(), []
    for name, weight in model.named_parameters():
        if name.endswith(("patchify.weight", "qkv_proj.weight", "fc2.weight")):
            weight.mul_(4e-4)
    model.modulation[:, :, [0, 1, 3, 4]] = 0
    model.head_modulation.zero_()

    def watch(module, name, pick):
        op = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: pairs.extend(pick(a, out := op(*a, **k))) or out)

    for module in (transformer, residual):
        watch(module, "adaln", lambda args, y: [(args[0], y)])
    watch(residual, "residual_adaln", lambda args, out: [out])
    for name in ("rope", "rope_with_value_residual"):
        watch(transformer, name, lambda args, out: zip(args[:2], out[:2], strict=True))
    latents, controls = inputs(model)
    model(latents, 1.0, controls, state=model.new_state())
    assert len(pairs) == 11
    for x, y in pairs:
        before, after = x.double().square().mean(-1), y.double().square().mean(-1)
        assert_close(before / after - before, torch.full_like(before, 2**-23), rtol=1e-3, atol=0)


def test_a_frame_does_only_the_work_it_needs(launches):
    model, calls = tiny.waypoint(), Counter()
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda *_, name=name: calls.update([name]))
    model.generate(*inputs(model), state=model.new_state())  # two passes, and the commit

    once = ["ctrl_emb.fc1", "ctrl_emb.fc2", "ctrl_proj"]
    twice = ["blocks.1.attn.out_proj", "blocks.1.mlp.fc1", "blocks.1.mlp.fc2", "unpatchify"]
    assert {name: count for name, count in calls.items() if count != 3} == {
        **dict.fromkeys(once, 1),
        **dict.fromkeys(twice, 2),
    }
    kernels = Counter(launch.name for launch in launches)
    assert kernels == {
        "adaln_kernel": 1 + 2 * 6 + 4,
        "rope_kernel": 6,
        "attention_kernel": 5,
        "ring_append_kernel": 2,
        "ring_advance_kernel": 1,
        "activation_kernel": 1 + 2 * 4 + 2,
    }


def test_only_a_commit_changes_the_state_and_padding_never_does():
    model = tiny.waypoint()
    state, (latents, controls) = model.new_state(2), inputs(model, 3)
    ids = torch.tensor([-1, 1, -1])
    assert model(latents, 0.3, controls, state=state, stream_ids=ids).shape == latents.shape
    assert state.clock.tolist() == [0, 0]
    assert model(latents, 0.0, controls, state=state, stream_ids=ids, commit=True) is None
    assert all(ring.clock.tolist() == [0, 1] for ring in state.rings)


def test_casting_a_model_leaves_its_rotary_angles_alone():
    model = tiny.waypoint(exact_constants=True)

    def table():
        state = model.new_state()
        state.clock.fill_(100_001)
        return state.rope_table(1, None)

    before = table()
    model.bfloat16()
    assert_equal(table(), before)


def test_bad_arguments_to_the_transformer_change_nothing():
    model = tiny.waypoint()
    state, (latents, controls) = model.new_state(2), inputs(model, 2)
    good = {"latents": latents, "sigma": 0.0, "controls": controls, "state": state, "commit": True}
    for message, change in {
        "sigma must be one of 1.0, 0.3, 0.0": {"sigma": 0.5},
        "latents must have shape": {"latents": latents.mT},
        "a latent for each row of controls": {"controls": controls[:1]},
        r"controls must have shape \[2, 259\]": {"controls": controls[:, 1:]},
        "state must come from Waypoint.new_state": {"state": None},
        "another config": {"state": tiny.waypoint(local_window=5).new_state(2)},
        "at most the state's 1 streams": {"state": model.new_state()},
        "each stream once": {"stream_ids": torch.tensor([1, 1])},
        "values from -1 to 1": {"stream_ids": torch.tensor([0, 2])},
        "stream_ids must be a tensor": {"stream_ids": [0, 1]},
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            model(**good | change)
    assert not any(ring.clock.any() for ring in state.rings)
    with pytest.raises(TypeError, match="must be a WaypointConfig"):
        Waypoint(tiny.CONFIG)
    with pytest.raises(ValueError, match="dtype must be one of"):
        tiny.waypoint(dtype=torch.int8)


def test_taehv_runs_channels_last_on_our_shuffles_and_grows_before_it_upsamples(launches, tmp_path, monkeypatch):
    taehv, seen, grown = TAEHV.from_pretrained(tiny.write(tmp_path)), [], []

    def conv2d(x, weight, *others):
        seen.extend([x, weight, torch.conv2d(x, weight, *others)])
        return seen[-1]

    monkeypatch.setattr(nn.functional, "conv2d", conv2d)
    for module in taehv.modules():
        if isinstance(module, Grow):
            module.conv.register_forward_hook(lambda conv, args, out: grown.append(out.shape[2]))
    taehv.decode(taehv.encode(torch.rand(2, 4, 3, 32, 48)))
    assert all(x.is_contiguous(memory_format=torch.channels_last) for x in seen) and len(seen) == 3 * 70
    assert grown == [2, 4, 8] and Counter(launch.name for launch in launches) == {
        "narrow_shuffle_kernel": 2,
        "activation_kernel": 3 * 18,
    }


def test_taehv_encodes_a_clip_as_a_stream_and_repeats_its_last_frame():
    taehv, frames = TAEHV(width=8), torch.rand(2, 6, 3, 16, 32)
    state = taehv.new_state((1, 2), streams=2)
    parts = [taehv.encode(frames[:, steps], state=state) for steps in ([0, 1, 2, 3], [4, 5, 5, 5])]
    assert_close(taehv.encode(frames), torch.cat(parts, 1))


def test_bad_arguments_to_taehv_and_padding_change_nothing():
    taehv = TAEHV(latent_channels=4, width=2)
    state, latents, frames = taehv.new_state((1, 2)), torch.randn(2, 1, 4, 1, 2), torch.rand(1, 4, 3, 16, 32)
    taehv.decode(latents, state=state, stream_ids=torch.tensor([-1, -1]))
    for message, call in {
        "multiples of 16": lambda: taehv.encode(frames[..., 1:], state=state),
        "4 at a time": lambda: taehv.encode(frames[:, 1:], state=state),
        "must have dtype": lambda: taehv.encode(frames.byte(), state=state),
        "4 channels": lambda: taehv.decode(latents[:1, :, 1:], state=state),
        r"latents of \[1, 2\]": lambda: taehv.decode(latents[:1].mT, state=state),
        "at most the state's 1": lambda: taehv.decode(latents, state=state),
        "each stream once": lambda: taehv.decode(latents, state=state, stream_ids=torch.tensor([0, 0])),
        "state must come from TAEHV.new_state": lambda: taehv.decode(latents, stream_ids=torch.tensor([0, 1])),
        "another width": lambda: TAEHV(latent_channels=4, width=4).decode(latents[:1], state=state),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert not any(history.any() for history in state.read(0).values())


def test_autocast_changes_nothing():
    model = tiny.waypoint()
    given, states = inputs(model), [model.new_state() for _ in range(2)]
    expected = [model.generate(*given, state=states[0]) for _ in range(2)]
    with torch.autocast("cpu"):
        assert_close([model.generate(*given, state=states[1]) for _ in range(2)], expected, rtol=0, atol=0)
