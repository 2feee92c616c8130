"""Worlds in a pool: independence, refusals, images and noise."""

import numpy as np
import pytest
import torch

from kinetrope.models import TAEHV, Waypoint, WaypointConfig
from kinetrope.pipelines import CtrlInput, WorldPool
from kinetrope.pipelines.noise import draw_noise
from tests.models.waypoint import tiny
from tests.models.waypoint.tiny import assert_equal


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_world_depends_on_neither_its_mates_nor_its_slot_nor_its_row(dtype):
    def frames(mates_seed, head_start, row):
        pool = tiny.pool(4, dtype=dtype, d_model=48, n_heads=3, mlp_ratio=3, width=3)  # rows end mid-vector
        earlier = [pool.open() for _ in range(row)]
        world = pool.open(7)
        for other in earlier:
            pool.close(other)
        mates = [pool.open(mates_seed), pool.open(mates_seed + 1)]
        for _ in range(head_start):
            pool.step(mates[:1])
        batch = [*mates[:row], world, *mates[row:]]
        made = [pool.prime(batch, [tiny.image(each.seed) for each in batch])[row]]
        made += [pool.step(batch, [tiny.control(each.seed + i) for each in batch])[row] for i in range(6)]
        return made, pool.snapshot(world).tensors

    assert_equal(frames(100, 0, row=0), frames(200, 3, row=2))


def test_a_world_alone_is_close_to_one_in_a_batch():
    pool = tiny.pool(3)
    alone, batched, mate = pool.open(1), pool.open(1), pool.open(2)
    for _ in range(6):
        torch.testing.assert_close(pool.step([alone])[0], pool.step([mate, batched])[1], rtol=0, atol=1)
    torch.testing.assert_close(pool.snapshot(alone).tensors, pool.snapshot(batched).tensors, rtol=0, atol=1e-4)


@pytest.mark.parametrize("backend", ["torch", "cpu", pytest.param("triton", marks=pytest.mark.thorough)], indirect=True)
def test_a_slot_that_held_nan_is_as_good_as_new(backend):
    def frames(pool):
        world = pool.open(3)
        return pool.prime([world], [tiny.image()]), tiny.play(pool, world, 1), tiny.everything(pool)

    pool = tiny.pool(n_layers=1)
    held = pool.pipeline.state.read(0) | pool.pipeline.histories.read(0)
    spoilt = {name: torch.full_like(tensor, torch.nan) for name, tensor in held.items()}
    pool.pipeline.state.write(0, spoilt, clock=9)
    pool.pipeline.histories.write(0, spoilt)
    assert_equal(frames(pool), frames(tiny.pool(n_layers=1)))


def test_seed_controls_and_image_all_show_in_the_frames():
    pool = tiny.pool()

    def frames(seed=0, image=0, primed_with=None, control=None):
        world = pool.open(seed)
        pool.prime([world], [tiny.image(image)], [primed_with])
        made = pool.step([world], [control])
        pool.close(world)
        return made

    assert_equal(frames(), frames(primed_with=CtrlInput(), control=CtrlInput()))
    for change in (
        {"seed": 1},
        {"image": 1},
        {"primed_with": CtrlInput({1})},
        {"control": CtrlInput({87})},
        {"control": CtrlInput(mouse=(0.0, 0.3))},
        {"control": CtrlInput(scroll_wheel=-1)},
    ):
        assert not frames(**change).equal(frames()), change


def test_worlds_advance_by_exactly_the_steps_asked_for():
    pool = tiny.pool(2)
    busy, idle = pool.open(), pool.open()
    pool.prime([busy], [tiny.image()])
    frames = tiny.play(pool, busy, 5)
    assert frames.shape == (5, 4, *pool.frame_size, 3) and frames.dtype is torch.uint8
    assert (busy.clock, idle.clock) == (6, 0)
    assert all(ring.clock.tolist() == [6, 0] for ring in pool.pipeline.state.rings)


def test_noise_is_standard_normal_and_private_to_a_seed_and_a_frame():
    before = torch.get_rng_state()
    pairs = [(0, 0), (0, 1), (1, 0), (1, 1), (2**32, 0), (2**64 - 1, 0)]
    noise = torch.stack([draw_noise(seed, frame, (10_000,), torch.device("cpu")) for seed, frame in pairs])
    assert (noise @ noise.T / 10_000 - torch.eye(len(pairs))).abs().max() < 0.06  # over 4 standard errors
    assert torch.get_rng_state().equal(before)

    pool = tiny.pool(2)
    seeded, given = pool.open(np.int64(5)), pool.open()
    for frame in range(2):
        noise = draw_noise(5, frame, pool.model.config.latent_shape, torch.device("cpu"))
        assert_equal(pool.step([seeded]), pool.step([given], noise=noise[None]))


def test_an_image_may_be_a_still_a_clip_or_an_array():
    pool, still = tiny.pool(4), tiny.image(shape=(9, 16, 3))
    flipped = still.flip(-1).numpy()[..., ::-1]  # as from BGR
    flipped.flags.writeable = False
    planar = still.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    first, *others = (pool.prime([pool.open()], [x]) for x in (still, still.repeat(4, 1, 1, 1), flipped, planar))
    assert_equal(others, [first] * 3)


def test_without_auto_aspect_ratio_nothing_is_resized():
    pool = WorldPool(tiny.waypoint(auto_aspect_ratio=False), tiny.pool().taehv)
    world = pool.open()
    assert pool.prime([world], [tiny.image(shape=(32, 64, 3))]).shape == (1, 4, 32, 64, 3)
    with pytest.raises(ValueError, match=r"must be \(32, 64\), got \(18, 32\)"):
        pool.prime([world], [tiny.image()])


def test_controls_are_laid_out_as_the_model_reads_them_and_left_alone():
    control = CtrlInput(button={0, 3}, mouse=[0.5, -2], scroll_wheel=-1)
    assert control.vector(4).tolist() == [0.5, -2, 1, 0, 0, 1, -1]
    assert control == CtrlInput({0, 3}, [0.5, -2], -1)
    from_arrays = CtrlInput(np.array([3, 0]), torch.tensor([0.5, -2]), np.int8(-1))
    assert_equal(from_arrays.vector(4), control.vector(4))


def test_keys_may_be_named():
    named = CtrlInput({"W", "Shift", "mouse_left", "1", 32})
    assert named.vector(256)[2:-1].nonzero().flatten().tolist() == [1, 16, 32, 49, 87]


def stepping(**control):
    return lambda pool, a, b, gone: pool.step([a, b], [CtrlInput(), CtrlInput(**control)])


def priming(image):
    return lambda pool, a, b, gone: pool.prime([a, b], [tiny.image(), image])


REFUSALS = {
    "the pool is full": lambda pool, a, b, gone: pool.open(),
    "pool is full, with its capacity of 2": lambda pool, a, b, gone: pool.restore(pool.snapshot(a)),
    "seed must be at least 0": lambda pool, a, b, gone: pool.open(-1),
    "seed must be an int": lambda pool, a, b, gone: pool.open(1.5),
    "is closed": lambda pool, a, b, gone: pool.step([a, gone]),
    "closed. is closed": lambda pool, a, b, gone: pool.close(gone),
    "seed=9.* is closed": lambda pool, a, b, gone: pool.snapshot(gone),
    "named twice": lambda pool, a, b, gone: pool.step([a, b, a]),
    "twice in one batch": lambda pool, a, b, gone: pool.prime([b, b], [tiny.image()] * 2),
    "another pool": lambda pool, a, b, gone: pool.step([b, tiny.pool().open()]),
    "must be a list of worlds": lambda pool, a, b, gone: pool.step(a),
    "must come from WorldPool.open": lambda pool, a, b, gone: pool.step([0]),
    "at least one world": lambda pool, a, b, gone: pool.step([]),
    "controls must be a list": lambda pool, a, b, gone: pool.step([a], CtrlInput()),
    "controls must be CtrlInput": lambda pool, a, b, gone: pool.step([a], [{"button": {1}}]),
    "controls must have one entry for each of the 2": lambda pool, a, b, gone: pool.step([a, b], [None]),
    "images must have one entry": lambda pool, a, b, gone: pool.prime([a, b], [tiny.image()]),
    "noise must have shape": lambda pool, a, b, gone: pool.step([a, b], noise=torch.zeros(1, 4, 2, 4)),
    "unknown button 256": stepping(button={256}),
    "unknown button -1": stepping(button={-1}),
    "must hold key names or codes": stepping(button={8.7}),
    'unknown key "spase". Did you mean "space"': stepping(button={"spase"}),
    "button must be a set": stepping(button=87),
    "mouse must be two numbers": stepping(mouse=(1, 2, 3)),
    "got .nan, 0": stepping(mouse=(float("nan"), 0)),
    "got .0, 1e.30": stepping(mouse=(0, 1e30)),
    "scroll_wheel must be": stepping(scroll_wheel=120),
    "exactly 16:9": priming(tiny.image(shape=(30, 40, 3))),
    "dtype torch.uint8": priming(tiny.image().float()),
    r"got \[18, 32, 4\]": priming(tiny.image(shape=(18, 32, 4))),
    r"got \[3, 18, 32, 3\]": priming(tiny.image(shape=(3, 18, 32, 3))),
    r"got \[0, 0, 3\]": priming(tiny.image(shape=(0, 0, 3))),
    "must be a tensor, got str": priming("start.jpg"),
}


@pytest.fixture(scope="module")
def full_pool():
    pool = tiny.pool(2)
    a, gone = pool.open(), pool.open(9)
    pool.close(gone)
    b = pool.open(1)  # in the closed one's slot
    pool.step([a, b])
    return pool, a, b, gone


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refused_call_changes_nothing(message, full_pool):
    pool, a, b, _ = full_pool
    before = tiny.everything(pool), a.clock, b.clock
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSALS[message](*full_pool)
    assert_equal((tiny.everything(pool), a.clock, b.clock), before)
    pool.step_latents([a, b])


def test_a_world_interrupted_in_a_step_says_so_and_can_be_restored(monkeypatch):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    pool = tiny.pool(2)
    world, twin = pool.open(), pool.open()
    saved = pool.snapshot(world)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pool.pipeline.state.rings[1], "append_in_step", interrupt)
        pool.step([world])
    for call in (lambda: pool.step([world]), lambda: pool.snapshot(world)):
        with pytest.raises(ValueError, match="interrupted"):
            call()
    pool.restore(saved, into=world)
    assert_equal(tiny.play(pool, world, 2), tiny.play(pool, twin, 2))


def test_the_callers_modes_make_no_difference():
    plain = tiny.pool()
    with torch.inference_mode():
        pool = tiny.pool()
        world = pool.open()
        made = [tiny.play(pool, world, 1)]
    with torch.autocast("cpu"):
        made.append(tiny.play(pool, world, 1))
    assert_equal(torch.cat(made), tiny.play(plain, plain.open(), 2))


def test_a_pool_refuses_parts_that_do_not_fit():
    model, taehv = tiny.waypoint(), TAEHV(latent_channels=4, width=2)
    for message, make in {
        "4 latent channels, got 5": lambda: WorldPool(model, TAEHV(latent_channels=5, width=2)),
        "taehv must be on cpu": lambda: WorldPool(model, TAEHV(latent_channels=4, device="meta")),
        "model must be a Waypoint": lambda: WorldPool(taehv, model),
        "capacity must be at least 1": lambda: WorldPool(model, taehv, 0),
        "frame_size: expected array": lambda: WorldPool(model, taehv, frame_size=720),
        r"frame_size\[0\]: expected int >= 1": lambda: WorldPool(model, taehv, frame_size=(0, 4)),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            make()
    assert WorldPool(model, taehv).frame_size == (32, 64)


@pytest.mark.parametrize(("grid", "frame_size", "most"), [((16, 32), (720, 1280), 816), ((8, 16), (360, 640), 204)])
def test_the_memory_of_real_worlds(grid, frame_size, most):
    placed = {"device": "meta", "dtype": torch.bfloat16}
    pool = WorldPool(Waypoint(WaypointConfig(height=grid[0], width=grid[1]), **placed), TAEHV(**placed), 3)
    assert pool.frame_size == frame_size
    assert pool.pipeline.state.nbytes == 3 * 24 * 16 * grid[0] * grid[1] * 1024 * 2 * 2 <= 3 * most * 2**20


@pytest.mark.thorough
def test_a_real_size_360p_step():
    pool = WorldPool(Waypoint(WaypointConfig(height=8, width=16)), TAEHV())
    world = pool.open()
    frames = pool.step([world], [CtrlInput({87}, (0.2, 0.0))])
    assert frames.shape == (1, 4, 360, 640, 3) and frames.float().std((2, 3)).min() > 1
    assert all(tensor.isfinite().all() and tensor.any() for tensor in pool.pipeline.state.read(0).values())


def test_frames_are_handed_over_before_the_commit_with_the_same_bits():
    pools, seen = [tiny.pool(2), tiny.pool(2)], []
    worlds = [[pool.open(seed) for seed in (1, 2)] for pool in pools]

    def on_frames(frames):
        seen.append((frames.clone(), pools[1].pipeline.state.clock.tolist()))

    for step in range(3):
        controls = [tiny.control(step), None]
        expected = pools[0].step(worlds[0], controls)
        assert_equal(pools[1].step(worlds[1], controls, on_frames=on_frames), expected)
        assert_equal(seen[-1], (expected, [step, step]))
    assert_equal(*map(tiny.everything, pools))


def test_a_step_is_completed_even_if_on_frames_misuses_the_pool():
    pool, other = tiny.pool(), tiny.pool()
    world = pool.open(1)
    with pytest.raises(RuntimeError, match="on_frames may not use the pool"):
        pool.step([world], on_frames=lambda frames: pool.step([world]))
    other.step([other.open(1)])
    assert_equal(tiny.everything(pool), tiny.everything(other))
    assert pool.snapshot(world).clock == 1
