"""Every op gives the right gradient or raises."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import kinetrope
from kinetrope import ops
from kinetrope.verify.accuracy import outputs_of
from tests import formulas
from tests.ops import oracles
from tests.ops.calls import build, every_call
from tests.ops.support import Maker, assert_accurate, assert_same, names_of, route, with_a_backward


def gradients(function, leaves):
    return torch.autograd.grad([y.square().sum() for y in outputs_of(function(*leaves))], leaves)


@every_call
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@with_a_backward
@pytest.mark.in_turn("dtype")
def test_gradients(name, dtype, backend):
    build(name, dtype=dtype).check(backward=True)


@pytest.mark.parametrize("name", ["varlen_attention", "ring_attention"])
def test_gradients_of_twins_that_cannot_read(name):
    with route("unreadable"):
        build(name).check(backward=True)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [("rope", {"rope_backward_kernel"}), ("adaln", {"adaln_backward_kernel", "adaln_sums_kernel"})]
    + [("downsample", {"packed_shuffle_kernel"}), ("pixel_shuffle", {"planar_shuffle_kernel"})],
)
def test_backward_runs_kernels_even_after_the_block_has_ended(name, kernels, launches):
    call = build(name)
    outputs = call.op(*call.leaves())
    launches.clear()
    with kinetrope.backend("torch"):
        outputs[0].sum().backward()
    assert names_of(launches) == kernels


@every_call
@with_a_backward
@pytest.mark.in_turn("backend")
def test_any_one_input_gets_its_gradient_alone(name, backend):
    call = build(name, n=1)
    together = gradients(call.op, call.leaves())
    for i, expected in enumerate(together):
        tensors = [x.detach().requires_grad_(i == j) for j, x in enumerate(call.tensors)]
        loss = sum(y.square().sum() for y in call.op(*tensors))
        assert_same(torch.autograd.grad(loss, tensors[i]), expected)


@every_call
def test_a_gradient_may_be_expanded_from_one_number(name, launches):
    """As that of `.sum()` is: every stride is 0."""
    call = build(name, n=1)
    leaves = call.leaves()
    outputs = call.op(*leaves)
    expanded = torch.autograd.grad(sum(y.sum() for y in outputs), leaves, retain_graph=True)
    assert_same(expanded, torch.autograd.grad(outputs, leaves, [torch.ones_like(y) for y in outputs]))


@pytest.mark.parametrize("name", ["rope-head_norm", "residual_adaln"])
@pytest.mark.parametrize("used", [0, 1])
@with_a_backward
def test_one_output_may_go_unused(name, used, backend):
    call = build(name)

    def only(function):
        return lambda *tensors: function(*tensors)[used] + 0 * sum(x.sum() for x in tensors)

    assert_accurate(only(call.op), only(call.plain), call.tensors, backward=True)


def test_a_linear_layer_before_rope_learns(backend):
    make = Maker()
    cos, sin = make.table(5, 4)

    def model(rope):
        def forward(x, weight):
            q, k, _ = torch.nn.functional.linear(x, weight).unflatten(-1, (3, 2, 8)).unbind(-3)
            return rope(q, k, cos, sin)

        return forward

    assert_accurate(model(ops.rope), model(oracles.rope), [make(2, 5, 8), make(48, 8)], backward=True)


def test_one_tensor_may_be_q_k_and_v(backend):
    x = Maker()(2, 9, 2, 8)
    assert_accurate(lambda x: ops.attention(x, x, x), lambda x: formulas.attention(x, x, x), [x], backward=True)


@pytest.mark.parametrize("name", ["rope", "adaln", "residual_adaln", "attention", "downsample"])
@with_a_backward
def test_an_output_may_be_changed_in_place(name, backend):
    """The gradient is then right, or autograd says that it cannot be."""
    call = build(name)
    expected = gradients(lambda *tensors: [y * 2 for y in call.op(*tensors)], call.leaves())
    try:
        found = gradients(lambda *tensors: [y.mul_(2) for y in call.op(*tensors)], call.leaves())
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        assert_same(found, expected)


@pytest.mark.parametrize("name", ["rope-head_norm", "residual_adaln", "ring_attention", "downsample"])
@with_a_backward
def test_checkpointing(name, backend):
    call = build(name)
    found = gradients(lambda *tensors: checkpoint(call.op, *tensors, use_reentrant=False), call.leaves())
    assert_same(found, gradients(call.op, call.leaves()))


@pytest.mark.parametrize("name", ["attention-causal", "ring_attention"])
def test_recomputing_ignores_autocast(name, launches):
    call = build(name)
    with torch.autocast("cpu", torch.bfloat16):
        found = gradients(call.op, call.leaves())
    assert_same(found, gradients(call.op, call.leaves()))


@pytest.mark.parametrize("name", ["rope-head_norm", "residual_adaln", "attention", "downsample", "pixel_shuffle"])
@with_a_backward
def test_second_derivatives_are_right_or_raise(name, backend):
    call = build(name)

    def first(function):
        def derivative(*leaves):
            loss = sum(y.pow(3).sum() for y in outputs_of(function(*leaves)))
            return torch.autograd.grad(loss, leaves, create_graph=True)

        return derivative

    try:
        assert_accurate(first(call.op), first(call.plain), call.tensors, backward=True)
    except RuntimeError as error:
        assert "no autograd formula" in str(error) or "is not implemented" in str(error)


@every_call
def test_kernels_refuse_forward_mode(name):
    call = build(name)
    *others, last = call.tensors
    with kinetrope.backend("triton"), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        call.op(*others, forward_ad.make_dual(last, torch.ones_like(last)))


def test_tables_that_want_a_gradient_are_refused(backend):
    q, (cos, sin) = torch.randn(3, 2, 8), Maker().table(3, 4)
    for table in ((cos.clone().requires_grad_(), sin), (cos, sin.clone().requires_grad_())):
        with pytest.raises(ValueError, match="no gradient"):
            ops.rope(q, None, *table)
        with torch.no_grad():
            assert_same(ops.rope(q, None, *table), ops.rope(q, None, cos, sin))


def test_a_rings_past_is_constant(backend):
    ring = oracles.stale_ring(4, 2, 1, 8)
    past, own = (torch.randn(1, 2, 1, 8, requires_grad=True) for _ in range(2))
    ring.append(past * 1, past * 2)
    ops.ring_attention(own, own, own, ring).sum().backward()
    assert past.grad is None and own.grad.any()
    assert not any(x.requires_grad for x in (*ring.read(0), *ring.state().values()))


@pytest.mark.parametrize("change", ["append", "reset", "load_state"])
@pytest.mark.parametrize("changer", ["torch", "triton"])
@with_a_backward
def test_changing_a_ring_before_backward_never_gives_a_wrong_gradient(change, changer, backend):
    call = build("ring_attention")
    ring, expected = call.others["ring"], gradients(call.op, call.leaves())

    def attend_and_change(q, k, v):
        out = call.op(q, k, v)
        with kinetrope.backend(changer):
            if change == "append":
                ring.append(k[:, :-1], v[:, :-1])
            elif change == "reset":
                ring.reset()
            else:
                ring.load_state(ring.state([1, 2, 0]))
        return out

    try:
        found = gradients(attend_and_change, call.leaves())
    except RuntimeError as error:
        assert backend == "triton" and "modified by an inplace operation" in str(error)
    else:
        assert_same(found, expected)
