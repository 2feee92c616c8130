import gc
import math
from itertools import pairwise

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import kinetrope
from kinetrope.models import CausalWan, CausalWanConfig
from kinetrope.pipelines import CausalWanLoop
from kinetrope.pipelines.causal_wan import UniPC, noise_levels
from tests.models.causal_wan import tiny
from tests.test_docs import blocks


def same(got, expected):
    assert_close(got, expected, atol=0, rtol=0)


def prompts(model, batch=1):
    return tiny.prompt(model.config, batch)["context"], tiny.prompt(model.config)["context"]


def watch(model):
    """The keyword arguments of each call, with its timestep and its streams' clocks."""
    calls = []
    model.register_forward_pre_hook(
        lambda _, given, named: calls.append({**named, "time": int(given[1]), "clock": named["state"].clock.tolist()}),
        with_kwargs=True,
    )
    return calls


def test_the_default_timesteps():
    expected = [999, 986, 972, 955, 937, 916, 892, 865, 833, 795, 749, 694, 624, 535, 416, 249]
    assert CausalWanLoop(tiny.model(), guidance=1)._timesteps[0].tolist() == expected


def solve(levels, velocity):
    solver = UniPC(levels, torch.ones((), dtype=torch.float64))
    for level in levels[:-1]:
        solver.step(velocity(solver.sample, level))
    return solver.sample.item()


@pytest.mark.parametrize("steps", [1, 2, 5])
@pytest.mark.parametrize("final", [0.0, 0.8])
def test_the_solver_follows_a_straight_path_exactly(steps, final):
    levels = noise_levels(steps, 5.0, final)
    assert (levels[0], levels[-1]) == pytest.approx((noise_levels(steps, 5.0)[0], final))
    assert solve(levels, lambda x, level: (x - 3) / level) == pytest.approx(3 - 2 * final / levels[0], rel=1e-12)


def test_the_solver_is_of_second_order_or_better():
    def spread(level):  # of a unit Gaussian's samples on their way
        return math.hypot(level, 1 - level)

    def error(steps):
        levels = [0.8 - 0.6 * step / steps for step in range(steps + 1)]
        return abs(solve(levels, lambda x, level: x * (2 * level - 1) / spread(level) ** 2) - 1)

    assert all(coarse > 3.5 * fine for coarse, fine in pairwise(map(error, (32, 64, 128))))


def test_decoupling_leaves_only_the_video_noisy():
    model = tiny.model(decouple_inference_noise=True)
    calls, (context, negative) = watch(model), prompts(model)
    loop = CausalWanLoop(model, negative, steps=3)
    loop.step(**tiny.observe(loop, model.config, context))
    assert [(call["time"], int(call["timestep_action"])) for call in calls[1:]] == [(999, 999), (981, 908), (942, 713)]


@pytest.mark.parametrize(
    ("options", "changes", "clocks"),
    [
        ({}, {}, [1, 3, 1, 3, 1]),
        ({"slide": True, "sink": 1}, {}, [1, 3, 5, 7, 9]),
        ({}, {"max_chunk_size": -1}, list(range(1, 26, 2))),
    ],
    ids=["resets", "slides", "unlimited"],
)
def test_what_is_committed_and_when(options, changes, clocks):
    model = tiny.model(num_layers=1, **changes)
    calls, (context, negative) = watch(model), prompts(model)
    loop = CausalWanLoop(model, negative, steps=1, **options)
    for clock in clocks:
        given = tiny.observe(loop, model.config, context)
        if clock == 1:
            y = given["y"]
        video, _ = loop.step(**given)
        commit, denoise = calls[-2:]
        assert commit["commit"] and commit["time"] == 0 and "action" not in commit and "commit" not in denoise
        assert denoise["clock"] == [clock, clock] and video.shape[2] == (3 if clock == 1 else 2)
        for call, start, end in ((commit, max(clock - 2, 0), clock), (denoise, clock, clock + 2)):
            same(call["y"], torch.cat([y[:, :, start:end] if end <= y.shape[2] else y[:, :, -2:]] * 2))
    assert calls[-1]["state"].rings[0].read(0)[2][0] == (4 if changes else 0)


def test_a_changed_prompt_a_reset_and_an_interruption_each_start_afresh():
    model = tiny.model(num_layers=1)
    context, negative = prompts(model)
    loop = CausalWanLoop(model, negative, steps=1, slide=True)

    def interrupt():
        def stop(*_):
            raise KeyboardInterrupt

        with model.blocks[0].ffn.register_forward_hook(stop), pytest.raises(KeyboardInterrupt):
            loop.step(**tiny.observe(loop, model.config, context))

    loop.step(**tiny.observe(loop, model.config, context))
    for cause in (lambda: context[0, -1].add_(1), loop.reset, interrupt):
        assert not loop.starts_episode(context.clone())
        cause()
        assert loop.starts_episode(context)
        given = tiny.observe(loop, model.config, context)
        same(loop.step(**given), CausalWanLoop(model, negative, steps=1).step(**given))


def test_without_guidance_only_the_prompt_runs():
    model = tiny.model()
    calls, (context, _) = watch(model), prompts(model)
    alone, against_itself = CausalWanLoop(model, guidance=1, steps=2), CausalWanLoop(model, context, steps=2)
    given = tiny.observe(alone, model.config, context)
    assert_close(alone.step(**given), against_itself.step(**given), atol=1e-4, rtol=0)
    assert [len(call["clock"]) for call in calls] == [1] * 3 + [2] * 3


def test_a_batch_of_robots_equals_each_alone():
    model = tiny.model(model_type="i2v", num_layers=1)
    context, negative = prompts(model, 2)
    together, *alone = (CausalWanLoop(model, negative, steps=2, batch=batch) for batch in (2, 1, 1))
    for _ in range(2):
        given, noise = tiny.observe(together, model.config, context), (tiny.video(3, 2, 2), torch.randn(2, 4, 3))
        found = together.step(**given, noise=noise)
        for row, loop in zip((slice(0, 1), slice(1, 2)), alone, strict=True):
            own = loop.step(**{name: x[row] for name, x in given.items()}, noise=[x[row] for x in noise])
            assert_close([x[row] for x in found], list(own), atol=1e-4, rtol=0)


def test_both_noises_are_drawn_from_the_seed_on_every_step():
    model = tiny.model(num_layers=1)
    seeded, told = (CausalWanLoop(model, guidance=1, steps=1, seed=seed) for seed in (7, 8))
    noise = [torch.randn(shape, generator=torch.Generator().manual_seed(7)) for shape in ((1, 3, 2, 4, 6), (1, 4, 3))]
    context, _ = prompts(model)
    for _ in range(2):
        given, before = tiny.observe(seeded, model.config, context), torch.get_rng_state()
        same(seeded.step(**given), told.step(**given, noise=noise))
        same(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("backend", "dtype"), [("auto", torch.float32), ("torch", torch.float16)], indirect=["backend"]
)
@pytest.mark.parametrize(
    "setting", [lambda: torch.autocast("cpu"), lambda: torch.device("meta")], ids=["cast", "device"]
)
def test_autocast_and_the_default_device_change_nothing(backend, dtype, setting):
    model = tiny.model(dtype, model_type="i2v", num_layers=1)
    context, negative = prompts(model)
    plain = CausalWanLoop(model, negative, steps=1)
    given, called = tiny.observe(plain, model.config, context), tiny.inputs(model.config)

    def alone():
        return model(**called, conditioning=model.condition(context, given["clip_feature"]), state=model.new_state())

    with setting():
        found = CausalWanLoop(model, negative, steps=1).step(**given), alone()
    same(found, (plain.step(**given), alone()))


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["eager", pytest.param("aot_eager", marks=pytest.mark.thorough)])
def test_a_compiled_model_is_not_recompiled_by_sliding_or_resets(compiler):
    torch.compiler.reset()
    model, counter = tiny.model(num_layers=1), CompileCounterWithBackend(compiler)
    context, negative = prompts(model)
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    loop, eager = (CausalWanLoop(each, negative, steps=1, slide=True) for each in (compiled, model))
    for prompt in [context] * 4 + [context + 1] * 2:
        given = tiny.observe(loop, model.config, prompt)
        with kinetrope.backend("triton"):
            found = loop.step(**given)
        assert_close(found, eager.step(**given), atol=1e-4, rtol=0)
    assert counter.frame_count == 3  # committing one frame, committing a block, and denoising


@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.thorough)])
def test_memory_is_constant_as_the_window_slides(count):
    model = tiny.model(num_layers=1)
    context, negative = prompts(model)
    loop = CausalWanLoop(model, negative, steps=1, slide=True)

    def memory():
        gc.collect()
        storages = (found.untyped_storage() for found in gc.get_objects() if type(found) is torch.Tensor)
        alive = {storage._cdata: storage.nbytes() for storage in storages}
        return sum(alive.values()), [(ring._keys.data_ptr(), ring._values.data_ptr()) for ring in loop._state.rings]

    for block in range(count):
        assert loop.step(**tiny.observe(loop, model.config, context))[1].isfinite().all()
        if block == 0:
            first = memory()
    assert memory() == first
    assert loop._state.clock.tolist() == [2 * count - 1] * 2


def test_a_refused_step_changes_nothing():
    model = tiny.model(model_type="i2v", num_layers=1)
    context, negative = prompts(model)
    loop, undisturbed = (CausalWanLoop(model, negative, steps=1) for _ in range(2))
    at_the_start = [
        ({"y": None, "clip_feature": None}, "starts an episode .* needs clip_feature and y"),
        ({"latents": tiny.video(3, 2)}, "one frame starts an episode"),
        ({"y": tiny.video(2, 1)}, r"y must have shape \[1, 2, 2, 4, 6\]"),
        ({"y": tiny.video(2, 5) / 0}, "y must be finite"),
        ({"context": context * math.nan}, "context must be finite"),
        ({"clip_feature": torch.full((1, 257, 1280), math.nan)}, "clip_feature must be finite"),
    ]
    later = [
        ({"context": context + 1}, "starts an episode"),
        ({"context": context[:, :4]}, r"context must have shape \[1, 5, 7\]"),
        ({"y": tiny.video(2, 5)}, "belong to an episode's first step"),
        ({"latents": tiny.video(3, 1)}, "at least a block"),
        ({"latents": torch.zeros(1, 3, 2, 6, 4)}, "the size that the episode began with"),
        ({"robot_state": torch.zeros(1, 2, 4)}, "robot_state must have shape"),
        ({"noise": (tiny.video(3, 2), torch.zeros(1, 3, 3))}, r"noise\[1\] must have shape"),
        ({"noise": (tiny.video(3, 2) / 0, torch.zeros(1, 4, 3))}, r"noise\[0\] must be finite"),
        ({"latents": tiny.video(3, 2) * math.nan}, "latents must be finite"),
        ({"robot_state": torch.zeros(1, 2, 5) / 0}, "robot_state must be finite"),
    ]
    for mistakes in (at_the_start, later):
        given = tiny.observe(loop, model.config, context)
        for change, message in mistakes:
            with pytest.raises(ValueError, match=message):
                loop.step(**given | change)
        longer = {"latents": torch.cat([tiny.video(3, 1), given["latents"]], 2)} if mistakes is later else {}
        same(loop.step(**given | longer), undisturbed.step(**given))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"negative_context": None}, "guidance=5.0 needs a negative_context"),
        ({"negative_context": torch.zeros(1, 6, 7)}, r"negative_context must have shape \[1, 5, 7\]"),
        ({"negative_context": torch.zeros(1, 5, 7) / 0}, "negative_context must be finite"),
        ({"batch": 2**30}, "batch must be at most"),
        ({"steps": 10**9}, "steps must be at most 1000"),
        ({"shift": 0}, "shift must be from"),
        ({"guidance": math.nan}, "guidance must be finite"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        CausalWanLoop(tiny.model(), **{"negative_context": torch.zeros(1, 5, 7), **options})


def test_the_manual(monkeypatch):
    narrow = CausalWanConfig(dim=16, num_heads=2, ffn_dim=8, num_layers=1, frame_seqlen=2)
    monkeypatch.setattr(CausalWan, "from_pretrained", lambda name, device: CausalWan(narrow))
    script, names = "\n".join(blocks("docs/models/causal-wan.md", "python")), {}
    exec(script.replace("(44, 80)", "(2, 4)"), names)
    assert names["video"].shape == (1, 16, 3, 2, 4)  # the fifth step starts an episode
