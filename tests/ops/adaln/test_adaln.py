import pytest
import torch
from hypothesis import given, strategies as st

from kinetrope import ops
from kinetrope.runtime.context import targeting
from tests import formulas
from tests.ops import oracles
from tests.ops.support import (
    DTYPES,
    H100,
    Maker,
    assert_accurate,
    assert_same,
    by_name,
    dtypes,
    examples,
    route,
    targets,
    with_a_backward,
)

OPS = {
    "adaln": (formulas.adaln, ("scale", "shift")),
    "gated_residual": (formulas.gated_residual, ("gate",)),
    "residual_adaln": (oracles.residual_adaln, ("gate", "scale", "shift")),
}


def check(name, tensors, backward=False, **options):
    op, formula = (by_name(function, tensors, **options) for function in (getattr(ops, name), OPS[name][0]))
    assert_accurate(op, formula, list(tensors.values()), backward=backward)


def forms(tokens, frames):
    """The leading axes of every form that conditioning may take."""
    if len(tokens) == 1:
        return [(), *((g,) for g in frames)]
    return [
        (),
        *(form for b in {1, tokens[0]} for form in [(b,), *((b, g, *one) for g in frames for one in [(), (1,)])]),
    ]


def draw_call(data, batches, lengths, widths):
    draw = data.draw
    make, name = Maker.drawing(data, draw(dtypes)), draw(st.sampled_from(list(OPS)))
    tokens, width = (*draw(st.sampled_from(batches)), draw(st.sampled_from(lengths))), draw(st.sampled_from(widths))
    tensors, options = {"x": make(*tokens, width)}, {}
    if name != "adaln":
        tensors["branch"] = make(*tokens, width, dtype=draw(dtypes) if make.dtype is torch.float32 else None)
    if draw(st.booleans()):
        rows = draw(st.integers(1, 5))
        shape = draw(st.sampled_from([tokens, tokens[-1:], (1,) * (len(tokens) - 1) + tokens[-1:]]))
        options["index"] = make.index(rows, *shape, dtype=draw(st.sampled_from([torch.int64, torch.int32])))
        leading = [(rows,)]
    else:
        leading = forms(tokens, [g for g in range(1, max(tokens[-1], 1) + 1) if tokens[-1] % g == 0])
    optional = dict.fromkeys(OPS[name][1], leading)
    if name != "gated_residual":
        optional |= {"weight": [()], "bias": [()]}
        options |= {"norm": draw(st.sampled_from(["layer", "rms"])), "eps": draw(st.sampled_from([1e-6, 0.25]))}
    for key, shapes in optional.items():
        if not draw(st.booleans(), label=f"no {key}"):
            dtype = draw(st.sampled_from([make.dtype, torch.float32]))
            tensors[key] = make(*draw(st.sampled_from(shapes)), width, dtype=dtype)
    return name, tensors, options


@examples(60)
@given(data=st.data(), target=targets)
def test_any_shape_layout_and_dtype(data, target, backend):
    name, tensors, options = draw_call(data, [(2,), (), (1,), (3,), (0,)], [6, 0, 1, 7, 12], [24, 1, 13, 64, 264, 1100])
    with targeting(target):
        check(name, tensors, **options)


@examples(30)
@given(data=st.data(), target=targets)
@with_a_backward
def test_gradients_of_any_shape_layout_and_dtype(data, target, backend):
    name, tensors, options = draw_call(data, [(2,), (), (1,), (3,)], [6, 1, 7, 12], [24, 37, 64, 264])
    with targeting(target):
        check(name, tensors, backward=True, **options)


@pytest.mark.parametrize(
    ("tokens", "form"), [(tokens, form) for tokens in [(2, 6), (6,)] for form in forms(tokens, [1, 3, 6])], ids=str
)
def test_every_form_of_conditioning(tokens, form, backend):
    make = Maker()
    tensors = {"x": make(*tokens, 24), "branch": make(*tokens, 24)}
    tensors |= {name: make(*form, 24) for name in ("gate", "scale", "shift")}
    check("residual_adaln", tensors)
    check("residual_adaln", tensors, backward=True)


def test_frames_that_do_not_nest_have_their_gradients(backend):
    make = Maker()
    tensors = {"x": make(2, 12, 24), "branch": make(2, 12, 24), "gate": make(1, 4, 24), "scale": make(2, 3, 24)}
    check("residual_adaln", tensors | {"shift": make(2, 24), "weight": make(24), "bias": make(24)}, backward=True)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((4, 1), [[b] * 4 for b in range(4)]),  # per sample, though there are as many tokens as samples
        ((1, 2, 1, 1), [[0, 0, 1, 1]] * 4),
        ((1, 1, 1, 1), [[0] * 4] * 4),
        ((1, 4, 1), [[0, 1, 2, 3]] * 4),
        ((4, 2, 1), [[2 * b] * 2 + [2 * b + 1] * 2 for b in range(4)]),
    ],
)
def test_which_row_each_token_uses(shape, expected, backend):
    x, rows = torch.zeros(4, 4, 1), torch.arange(float(torch.Size(shape).numel())).view(shape)
    assert ops.adaln(x, None, rows)[..., 0].tolist() == expected
    assert ops.gated_residual(x, x + 1, rows)[..., 0].tolist() == expected


@pytest.mark.parametrize("norm", ["layer", "rms"])
@pytest.mark.parametrize("width", [3, 72, 1536, 5376])
def test_padding_lanes_add_nothing_to_a_variance(norm, width, backend):
    x = torch.tensor([[1.0, 2, 3]]) if width == 3 else Maker()(3, width) + 10
    with targeting(H100):
        check("adaln", {"x": x}, norm=norm)
        check("adaln", {"x": Maker()(9, width) + 1, "weight": Maker(seed=1)(width)}, backward=True, norm=norm)


def test_a_large_mean_does_not_cancel_the_variance(backend):
    check("adaln", {"x": Maker()(16, 256) + 1000})


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_squares_may_exceed_float16(norm, backend):
    check("adaln", {"x": Maker(torch.float16)(3, 24) * 3000}, norm=norm)


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_an_eps_of_zero_leaves_gradients_finite(norm, backend):
    make = Maker()
    with targeting(H100):
        check("adaln", {"x": make(5, 24), "scale": make(24), "weight": make(24)}, backward=True, norm=norm, eps=0.0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fusing_changes_no_bit(dtype, backend):
    make = Maker(dtype)
    x, branch, (gate, scale, shift) = make(2, 6, 40), make(2, 6, 40), make(2, 3, 40, dtype=torch.float32).unbind(1)
    x_new = ops.gated_residual(x, branch, gate)
    assert_same(ops.residual_adaln(x, branch, gate, scale, shift), (x_new, ops.adaln(x_new, scale, shift)))


def test_an_index_without_tables_is_ignored(backend):
    make = Maker()
    check("adaln", {"x": make(5, 24), "weight": make(24)}, backward=True, index=make.index(3, 5))


def test_rows_that_no_token_uses_get_no_gradient(backend):
    make = Maker()
    tensors = {"x": make(2, 5, 24), "scale": make(6, 24), "shift": make(6, 24)}
    check("adaln", tensors, backward=True, index=make.integers([4, 1, 1, 4, 2]))


@pytest.mark.parametrize("backend_name", ["torch", "triton"])
@pytest.mark.parametrize(
    ("shape", "form"), [((0, 4, 8), (0,)), ((0, 4, 8), (1, 2)), ((2, 0, 8), (2, 0)), ((0, 8), (0,)), ((2, 4, 0), (2,))]
)
def test_any_axis_may_be_empty(shape, form, backend_name):
    make = Maker()
    leaves = [make(*size).requires_grad_() for size in (shape, shape, *[(*form, shape[-1])] * 3)]
    with route(backend_name):
        outputs = ops.residual_adaln(*leaves)
        assert [y.shape for y in outputs] == [shape] * 2
        assert_same(torch.autograd.grad(outputs, leaves, outputs), [torch.zeros_like(x) for x in leaves])


def test_the_fused_op_is_one_launch(launches):
    make = Maker()
    ops.residual_adaln(make(2, 6, 8), make(2, 6, 8), make(2, 8), make(2, 3, 8), make(8))
    assert len(launches) == 1
