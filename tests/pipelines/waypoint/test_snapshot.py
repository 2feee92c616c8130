"""Saving a world and continuing it."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from kinetrope.models import TAEHV, Waypoint
from kinetrope.pipelines import Snapshot, WorldPool
from tests.models.waypoint import tiny
from tests.models.waypoint.tiny import assert_equal

SAMPLE = Path(__file__).parent / "samples" / "world-v1.safetensors"


def carry_on(pool, world):
    return tiny.play(pool, world, 3), pool.prime([world], [tiny.image(1)]), pool.snapshot(world).tensors


@pytest.mark.parametrize(("steps", "dtype"), [(None, torch.float32), (0, torch.float32), (6, torch.bfloat16)])
def test_a_restored_world_continues_bit_for_bit_in_any_slot(steps, dtype, tmp_path):
    pool, other = tiny.pool(dtype=dtype), tiny.pool(2, dtype=dtype)
    world = pool.open(2**64 - 1)
    if steps is not None:
        pool.prime([world], [tiny.image()])
        for _ in range(steps):
            pool.step([world])
    saved = pool.snapshot(world)
    expected = carry_on(pool, world)
    saved.save(str(tmp_path / "world.safetensors"))

    tenants = [other.open(), other.open()]
    other.prime(tenants, [tiny.image(2)] * 2)
    other.close(tenants[1])
    restored = other.restore(tmp_path / "world.safetensors")
    assert (restored.seed, restored.clock, other.free) == (world.seed, saved.clock, 0)
    assert_equal(carry_on(other, restored), expected)
    assert pool.restore(saved, into=world) is world
    assert_equal(carry_on(pool, world), expected)


def sample_world(folder):
    """The stored sample is this world's snapshot."""
    pool = WorldPool(Waypoint.from_pretrained(tiny.write(folder)), TAEHV.from_pretrained(folder), capacity=2)
    world = pool.open(seed=11)
    pool.prime([world], [(torch.arange(9 * 16 * 3) % 251).byte().view(9, 16, 3)])
    for i in range(6):
        pool.step([world], [tiny.control(i)], noise=torch.arange(32.0).add(i).sin().view(1, 4, 2, 4))
    return pool, world


def test_a_stored_version_1_file_still_opens(tmp_path):
    pool, world = sample_world(tmp_path)
    restored = pool.restore(SAMPLE)
    assert (restored.seed, restored.clock) == (11, 7)
    torch.testing.assert_close(pool.step([restored]), pool.step([world]), rtol=0, atol=1)
    torch.testing.assert_close(pool.snapshot(restored).tensors, pool.snapshot(world).tensors, rtol=0, atol=1e-4)


def nudged(name):
    pool = tiny.pool()
    tensors = pool.model.state_dict() | pool.taehv.state_dict()
    tensors[name][(0,) * tensors[name].dim()] += 0.1
    return pool


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda: tiny.pool(weights=1), "transformer checksum"),
        (lambda: nudged("blocks.1.mlp.fc2.weight"), "transformer checksum"),
        (lambda: nudged("blocks.1.attn.v_lamb"), "transformer checksum"),
        (lambda: nudged("decoder.8.weight"), "autoencoder checksum"),
        (lambda: nudged("modulation"), "noise level"),
        (lambda: tiny.pool(exact_constants=True), "exact_constants is False"),
        (lambda: tiny.pool(local_window=4), "local_window is 3, and this one's is 4"),
        (lambda: tiny.pool(dtype=torch.bfloat16), "dtype is torch.float32"),
    ],
)
def test_another_model_refuses_it(other, cause):
    pool, other = tiny.pool(), other()
    with pytest.raises(ValueError, match=f"from another model: .*{cause}"):
        other.restore(pool.snapshot(pool.open()))
    assert other.free == 1


def test_damaged_snapshots_are_refused_and_change_nothing(tmp_path):
    pool, path = tiny.pool(), tmp_path / "world.safetensors"
    world = pool.open()
    good = pool.snapshot(world)
    good.save(path)
    pool.step([world])
    with safe_open(path, "pt") as file:
        metadata = file.metadata()

    def written(name, content=None, **changes):
        save_file(load_file(path), tmp_path / name, metadata | changes)
        if content is not None:
            (tmp_path / name).write_bytes(content)
        return tmp_path / name

    before = tiny.everything(pool)
    for bad, message in [
        (written("short", path.read_bytes()[:-9]), "damaged"),
        (written("empty", b""), "damaged"),
        (written("newer", version="4"), "version 4"),
        (written("weights", format="pt"), "not a snapshot of a Waypoint world"),
        (written("json", world="{"), "damaged"),
        (written("keys", world="{}"), "damaged"),
        (written("clock", world=metadata["world"].replace('"clock": 0', '"clock": 1')), "match its checksum"),
        (replace(good, tensors=good.tensors | {"decoder.8": torch.zeros(1)}), "decoder.8 must be"),
        (replace(good, tensors={k: v for k, v in good.tensors.items() if k != "rings.1.values"}), "rings.1.values"),
        (tmp_path / "absent", "no snapshot file"),
        (good.tensors, "must be a Snapshot or a path"),
    ]:
        with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
            pool.restore(bad, into=world)
        assert_equal(tiny.everything(pool), before)
    assert pool.snapshot(world).clock == 1


def test_an_interrupted_save_keeps_the_old_file(tmp_path, monkeypatch):
    def half_write(tensors, name, metadata):
        Path(name).write_bytes(b"half")
        raise KeyboardInterrupt

    pool, path = tiny.pool(), tmp_path / "world.safetensors"
    saved = pool.snapshot(pool.open(5))
    saved.save(path)
    monkeypatch.setattr("safetensors.torch.save_file", half_write)
    with pytest.raises(KeyboardInterrupt):
        replace(saved, seed=6).save(path)
    assert Snapshot.load(path).seed == 5 and os.listdir(tmp_path) == [path.name]
    (tmp_path / "ordinary").touch()
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    with pytest.raises(ValueError, match="is not a folder"):
        saved.save(tmp_path / "absent" / "world.safetensors")


@pytest.mark.gpu
def test_a_world_moves_from_a_gpu_to_the_cpu(tmp_path):
    pool, world = sample_world(tmp_path)
    placed = {"device": "cuda", "dtype": torch.float32}
    on_gpu = WorldPool(Waypoint.from_pretrained(tmp_path, **placed), TAEHV.from_pretrained(tmp_path, **placed))
    on_gpu.snapshot(on_gpu.restore(pool.snapshot(world))).save(tmp_path / "back")
    assert_equal(pool.snapshot(pool.restore(tmp_path / "back")).tensors, pool.snapshot(world).tensors)


@pytest.mark.parametrize("place", [0.3, 0.6, 0.99, None], ids=str)
def test_overwritten_bytes_are_noticed(tmp_path, place):
    pool, path = tiny.pool(), tmp_path / "world"
    tiny.play(pool, world := pool.open(seed=123456), 3)
    pool.snapshot(world).save(path)
    content = bytearray(path.read_bytes().replace(b"123456", b"123457" if place is None else b"123456"))
    if place is not None:
        content[int(place * len(content))] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        pool.restore(path, into=world)


def test_threads_may_save_to_one_path(tmp_path):
    pool = tiny.pool()
    snapshot = pool.snapshot(pool.open())
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(snapshot.save, [tmp_path / "world"] * 80))
    assert [Snapshot.load(path).clock for path in tmp_path.iterdir()] == [0]


def test_the_second_format_holds_what_the_first_did():
    first, second = (Snapshot.load(Path(__file__).parent / "samples" / f"world-v{n}.safetensors") for n in (1, 2))
    tiny.assert_equal(second.tensors, first.tensors)
    assert (second.seed, second.clock, second.model) == (first.seed, first.clock, first.model)


def biased_world(folder):
    """The stored sample of version 3 is this world's snapshot."""
    model, taehv = Waypoint.from_pretrained(tiny.write(folder)), TAEHV.from_pretrained(folder)
    pool = WorldPool(model, taehv, capacity=2, storage=torch.int8)
    world = pool.open(seed=11)
    pool.prime([world], [(torch.arange(9 * 16 * 3) % 251).byte().view(9, 16, 3)])
    pool.pipeline.state.rings[1]._key_offsets[0, :, 2] = 3
    return pool, world


def test_the_third_format_holds_the_offsets_of_an_8_bit_ring(tmp_path):
    pool, world = biased_world(tmp_path)
    pool.pipeline.state.rings[0]._key_offsets[1] = 5  # a former tenant's
    restored = pool.restore(SAMPLE.with_name("world-v3.safetensors"))
    assert [name for name in pool.snapshot(restored).tensors if "offsets" in name] == ["rings.1.key_offsets"]
    torch.testing.assert_close(pool.step([restored]), pool.step([world]), rtol=0, atol=2)
