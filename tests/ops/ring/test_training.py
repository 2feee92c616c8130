"""Gradients through a ring that changes, with and without activation checkpointing."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import kinetrope
from kinetrope import ops
from tests import formulas
from tests.ops.oracles import History, stale_ring
from tests.ops.support import Maker, assert_accurate, assert_same, unreadable, with_a_backward

TOKENS = 3  # of a frame
either_checkpoint = pytest.mark.parametrize("reentrant", [False, True], ids=["plain", "reentrant"])


def full_ring(spare=0):
    return History(stale_ring(4, TOKENS, 1, 8, sink=1, spare=spare)).fill(Maker(), [6]).ring


def frame():
    return torch.randn(1, TOKENS, 1, 8, requires_grad=True)


def block(x, ring, commit=False, **options):
    out = ops.ring_attention(x, x.sin(), x.cos(), ring, **options)
    if commit:
        ring.append(x.sin(), x.cos())
    return out.tanh()


@either_checkpoint
@pytest.mark.parametrize("inside", [False, True], ids=["append after", "append inside"])
@pytest.mark.parametrize("live_clock", [False, True], ids=["no at", "at=ring.clock"])
def test_a_checkpoint_of_a_changed_ring_points_to_at(live_clock, inside, reentrant, backend):
    ring, x = full_ring(spare=2), frame()
    out = checkpoint(
        partial(block, at=ring.clock[:1] if live_clock else None), x, ring, inside, use_reentrant=reentrant
    )
    if not inside:
        ring.append(x, x)
    with pytest.raises(RuntimeError, match="`at`"):
        out.sum().backward()
    assert ring.clock.tolist() == [7]


@either_checkpoint
def test_a_checkpoint_of_an_unchanged_ring_needs_no_at(reentrant, backend):
    ring, x = full_ring(), frame()
    for _ in range(2):
        x.grad = None
        checkpoint(block, x, ring, use_reentrant=reentrant).sum().backward()
        assert_same(x.grad, torch.autograd.grad(block(x, ring).sum(), x))
        ring.append(x, x)


@either_checkpoint
def test_a_whole_rollout_may_be_checkpointed(reentrant, backend):
    shared, x = stale_ring(3, TOKENS, 1, 8, spare=1), frame()

    def rollout(x, ring):
        ring = ring or stale_ring(3, TOKENS, 1, 8, spare=1)
        ring.reset()
        with torch.no_grad():
            block(x, ring, commit=True)
        return block(x, ring)

    for ring in (None, shared):
        x.grad = None
        checkpoint(rollout, x, ring, use_reentrant=reentrant).sum().backward()
        assert_same(x.grad, torch.autograd.grad(rollout(x, None).sum(), x))


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["stored", "checkpointed", "reentrant"])
@pytest.mark.parametrize("inside", [False, True], ids=["append after", "append inside"])
@with_a_backward
@pytest.mark.in_turn("inside")
def test_one_backward_after_many_chunks(inside, reentrant, backend):
    chunks, make, window = 6, Maker(), 5
    clip, weights = make(chunks, 2, 2 * TOKENS, 1, 8), make(2, 8, 8) / 3

    def gradients(attend, store):
        x, w = (each.clone().requires_grad_() for each in (clip, weights))

        def layer(x, w, number, clock):
            out = attend(number, x @ w, x.sin(), x.cos(), clock)
            if inside:
                store(number, x.sin(), x.cos())
            return x + out.tanh()

        loss = 0
        for chunk, h in enumerate(x):
            for number in range(2):
                run = (
                    layer
                    if reentrant is None or store is plain_store
                    else partial(checkpoint, layer, use_reentrant=reentrant)
                )
                given, h = h, run(h, w[number], number, 2 * chunk)
                if not inside:
                    store(number, given.sin(), given.cos())
            loss = loss + h.square().sum()
        loss.backward()
        return x.grad, w.grad

    rings = [stale_ring(window, TOKENS, 1, 8, streams=2, sink=1, spare=2 * chunks - window) for _ in range(2)]
    lists = [History(ring) for ring in rings]

    def plain_store(number, k, v):
        lists[number].append(k, v)

    found = gradients(
        lambda n, q, k, v, at: ops.ring_attention(q, k, v, rings[n], at=at), lambda n, k, v: rings[n].append(k, v)
    )
    expected = gradients(lambda n, q, k, v, at: lists[n].attention(q, k, v), plain_store)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert [ring.clock.tolist() for ring in rings] == [[2 * chunks] * 2] * 2


def test_too_few_spare_frames_are_an_error_or_nan(launches):
    ring, x = full_ring(spare=1), frame()
    outs = [block(x, ring, at=6) for _ in range(2)]
    ring.append(*torch.randn(2, 1, 3 * TOKENS, 1, 8))
    with pytest.raises(ValueError, match="more `spare` frames"):
        outs[0].sum().backward()
    with unreadable():
        assert torch.autograd.grad(outs[1].sum(), x)[0].isnan().all()


@pytest.mark.parametrize("change", ["rewind", "write_sinks", "reset", "load_state"])
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["stored", "checkpointed", "reentrant"])
def test_at_never_reads_other_frames_under_the_same_numbers(reentrant, change, launches):
    ring, x = full_ring(spare=4), frame()
    run = partial(block, at=6)
    out = run(x, ring) if reentrant is None else checkpoint(run, x, ring, use_reentrant=reentrant)
    arguments = {"rewind": [2], "write_sinks": [x, x], "reset": [], "load_state": [full_ring(spare=4).state()]}
    getattr(ring, change)(*arguments[change])
    ring.append(*torch.randn(2, 1, (6 - ring.clock.item()) * TOKENS, 1, 8))
    with pytest.raises(RuntimeError, match=r"cannot be repeated|modified by an inplace operation"):
        out.sum().backward()


@with_a_backward
def test_a_whole_clip_equals_its_rollout(backend):
    """With the past detached, as a ring's is: each chunk's own keys get only that chunk's gradient."""
    make, frames, window, sink, chunk = Maker(), 10, 5, 1, 2 * TOKENS
    rule = {"causal_block": chunk, "window": window * TOKENS, "sink": sink * TOKENS}

    def rollout(q, k, v):
        ring, outs = stale_ring(window, TOKENS, 1, 8, streams=2, sink=sink, spare=frames), []
        for part in zip(*(x.split(chunk, 1) for x in (q, k, v)), strict=True):
            outs.append(ops.ring_attention(*part, ring, at=ring.clock.clone()))
            ring.append(*part[1:])
        return torch.cat(outs, 1)

    def clip(attention, q, k, v):
        outs = []
        for start in range(0, q.shape[1], chunk):
            own = (torch.arange(q.shape[1]) // chunk == start // chunk)[:, None, None]
            outs.append(
                attention(q, k.where(own, k.detach()), v.where(own, v.detach()), **rule)[:, start : start + chunk]
            )
        return torch.cat(outs, 1)

    qkv = [make(2, frames * TOKENS, heads, 8) for heads in (2, 1, 1)]
    assert_accurate(rollout, partial(formulas.attention, **rule), qkv)
    for backward in (False, True):
        for op in (rollout, partial(clip, ops.attention)):
            assert_accurate(op, partial(clip, formulas.attention), qkv, backward=backward)


def test_a_ring_that_an_earlier_release_pickled_still_works():
    ring, x = full_ring(), frame()
    old = copy.copy(ring)
    for name in ("_spare", "_marks"):
        delattr(old, name)
    stored = pickle.dumps(old, protocol=2).replace(b"kinetrope.ops.ring.cache\n", b"kinetrope.ops._ring\n")
    assert b"ops._ring" in stored
    assert_same(block(x, pickle.loads(stored)), block(x, ring))


def test_a_saved_ring_needs_only_its_own_class_to_be_trusted():
    ring, x, file = full_ring(), frame(), io.BytesIO()
    torch.save(ring, file)
    with torch.serialization.safe_globals([ops.RingKV]):
        assert_same(block(x, torch.load(io.BytesIO(file.getvalue()))), block(x, ring))


LOOKS = {
    "position": lambda x, ring, alias: block(x * ring.clock[0], ring, at=6),
    "at": lambda x, ring, alias: block(x, ring, at=ring.clock.clone()),
    "alias": lambda x, ring, alias: block(x, ring, at=alias),
    "read": lambda x, ring, alias: x * ring.read(0)[0].sum(),
    "state": lambda x, ring, alias: x * ring.state()["keys"].sum(),
}


@either_checkpoint
@pytest.mark.parametrize("look", LOOKS)
def test_any_look_at_a_changed_ring_is_refused(look, reentrant):
    ring, x = full_ring(spare=4), frame()
    out = checkpoint(partial(LOOKS[look], alias=ring.clock.detach()), x, ring, use_reentrant=reentrant)
    ring.append(x, x)
    with pytest.raises(RuntimeError, match="take positions from that"):
        out.sum().backward()


def test_torchs_own_error_points_to_at(launches):
    ring, x = full_ring(), frame()
    out = block(x, ring)
    ring.append(x, x)
    with pytest.raises(RuntimeError, match="Pass ring_attention `at`"):
        out.sum().backward()


@pytest.mark.parametrize("inside", [False, True], ids=["append after", "append inside"])
def test_a_compiled_checkpoint_gives_the_first_gradient_or_an_error(inside):
    ring, x = full_ring(), frame()

    def step(x):
        out = checkpoint(block, x, ring, commit=inside, use_reentrant=False)
        if not inside:
            ring.append(x, x)
        return out

    expected = torch.autograd.grad(block(x, ring).sum(), x)
    try:
        found = torch.autograd.grad(torch.compile(step, backend="aot_eager")(x).sum(), x)
    except RuntimeError as error:
        assert "`at`" in str(error) or "inplace" in str(error)
    else:
        torch.testing.assert_close(found, expected)


COMPILERS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


def compiled(function, compiler):
    torch.compiler.reset()
    return torch.compile(function, backend=compiler, fullgraph=True)


@either_checkpoint
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("route", ["auto", "triton"])
@pytest.mark.in_turn("reentrant")
def test_a_checkpoint_of_a_compiled_block_is_right_or_refused(route, compiler, reentrant):
    ring, x, run = full_ring(spare=4), frame(), compiled(block, compiler)
    append = torch.compile(ring.append, backend=compiler)
    for change in (ring.append, append):
        for options in ({}, {"at": ring.clock.clone()}):
            expected = torch.autograd.grad(block(x, ring).sum(), x)
            with kinetrope.backend(route):
                outs = [checkpoint(partial(run, **options), x, ring, use_reentrant=reentrant) for _ in range(2)]
                x.grad = None
                outs[0].sum().backward()
                torch.testing.assert_close((x.grad,), expected)
                if options:
                    change(x.detach(), x.detach())
                    outs[1].sum().backward()
                    torch.testing.assert_close((x.grad / 2,), expected)
                    continue
                before = ring.state()
                change(x.detach(), x.detach())
                with pytest.raises(RuntimeError, match="has changed since a checkpointed block"):
                    outs[1].sum().backward()
                ring.load_state(before)


@either_checkpoint
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.in_turn("reentrant")
def test_a_ring_that_compiled_code_made_is_watched_too(compiler, reentrant):
    first, second = compiled(lambda: [ops.RingKV(4, TOKENS, 1, 8) for _ in range(2)], compiler)()
    for run in (compiled(block, compiler), block):
        outs = [checkpoint(run, x := frame(), ring, use_reentrant=reentrant) for ring in (first, second)]
        second.append(x, x)
        outs[0].sum().backward()
        with pytest.raises(RuntimeError, match="has changed"):
            outs[1].sum().backward()


def test_a_ring_may_be_made_under_a_transform():
    def loss(x):
        return block(x, ops.RingKV(4, TOKENS, 1, 8)).sum()

    torch.testing.assert_close(torch.func.grad(loss)(x := frame()), torch.autograd.grad(loss(x), x)[0])


COMPILED_MISTAKES = {
    "position": (lambda x, ring: block(x * ring.clock[0], ring, at=6), "has changed"),
    "nested": (lambda x, ring: checkpoint(block, x, ring, use_reentrant=False), "has changed"),
    "append": (lambda x, ring: block(x, ring, commit=True, at=6), "outside the block"),
}


@either_checkpoint
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("mistake", COMPILED_MISTAKES)
@pytest.mark.in_turn("reentrant")
def test_whatever_a_compiled_block_cannot_repeat_is_refused(mistake, compiler, reentrant):
    ring, x, (function, message) = full_ring(spare=4), frame(), COMPILED_MISTAKES[mistake]
    out = checkpoint(compiled(function, compiler), x, ring, use_reentrant=reentrant)
    ring.append(x, x)
    with pytest.raises(RuntimeError, match=message):
        out.sum().backward()
    assert ring.clock.tolist() == [7 + (mistake == "append")]


@either_checkpoint
def test_a_block_that_resets_the_ring_leaves_it_as_the_backward_found_it(reentrant):
    ring, x = full_ring(), frame()

    def restart(x):
        ring.reset()
        return block(x, ring, commit=True)

    out = sum(checkpoint(restart, each, use_reentrant=reentrant) for each in (x, 2 * x))
    ring.append(x, x)
    before = ring.state()
    out.sum().backward()
    torch.testing.assert_close(ring.state(), before, rtol=0, atol=0)


@either_checkpoint
def test_hooks_and_other_threads_may_write_between_steps(reentrant):
    ring, x = full_ring(), frame()

    def step(hook=None, between=None):
        out = checkpoint(block, x, ring, use_reentrant=reentrant)
        if between:
            between()
        handle = hook and x.register_hook(lambda grad: hook())
        out.sum().backward()
        return handle and handle.remove()

    step(hook=lambda: ring.append(x, x))
    assert ring.clock.tolist() == [7]
    step(hook=lambda: ring.reset([0]))
    assert ring.clock.tolist() == [0]
    with ThreadPoolExecutor(1) as worker:
        worker.submit(step).result()
        step()
        with pytest.raises(RuntimeError, match="has changed"):
            step(between=lambda: worker.submit(ring.append, x, x).result())
