"""Windows, key masks, soft caps and the log-sum-exp, forward and backward."""

from functools import partial
from itertools import accumulate

import pytest
import torch
from hypothesis import given, strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kinetrope
from kinetrope import ops
from kinetrope.ops.attention import twin
from kinetrope.runtime.context import watching
from kinetrope.runtime.launch import Launch
from kinetrope.verify.accuracy import outputs_of
from tests import formulas
from tests.ops.oracles import finite, over_spans
from tests.ops.support import (
    NEVER_SPLITTING,
    SPLITTING,
    Maker,
    assert_accurate,
    assert_attention_gradients,
    assert_same,
    dtypes,
    examples,
    names_of,
    route,
    targets,
)

ROUTES = ("torch", "unreadable", "triton")
heads = st.sampled_from([(2, 1), (1, 1), (3, 1), (4, 2)])
lengths = st.sampled_from([37, 0, 1, 5, 70])


@st.composite
def options(draw):
    drawn = {"scale": draw(st.sampled_from([None, -0.2])), "softcap": draw(st.sampled_from([None, 0.7, 30.0]))}
    if block := draw(st.sampled_from([1, 3, 16, 100, None])):
        window = draw(st.sampled_from([7, 1, 24, 1000, None]))
        sink = min(draw(st.sampled_from([0, 2, 20])), (window or 1000) - 1)
        drawn |= {"causal_block": block, "window": window, "sink": sink, "lookahead": draw(st.sampled_from([0, 1, 40]))}
    return drawn | {"return_lse": draw(st.booleans())}


def check(op, formula, inputs, **options):
    for judge in (assert_accurate, assert_attention_gradients):
        judge(*(finite(partial(f, **options)) for f in (op, formula)), inputs)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(twin, "MOST_SCORES", 600)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("name", ["torch", "triton"])
@examples(40)
@given(data=st.data(), dtype=dtypes, heads=heads, queries=lengths, keys=lengths, options=options(), target=targets)
def test_dense(name, data, dtype, heads, queries, keys, options, target):
    make, head_dim = Maker.drawing(data, dtype), data.draw(st.sampled_from([16, 24]))
    q, k, v = make(2, queries, heads[0], head_dim), *(make(2, keys, heads[1], head_dim) for _ in "kv")
    if share := data.draw(st.sampled_from([0, 0.3, 1])):
        key_mask = make.place(torch.rand(2, keys) >= share)
        k, v = (x.masked_fill(~key_mask[..., None, None], torch.nan) for x in (k, v))
        options = options | {"key_mask": key_mask}
    with route(name, target):
        check(ops.attention, formulas.attention, [q, k, v], **options)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("name", ROUTES)
@examples(20)
@given(
    spans=st.lists(st.tuples(lengths, lengths), max_size=3),
    dtype=dtypes,
    heads=heads,
    options=options(),
    target=targets,
)
def test_varlen(name, spans, dtype, heads, options, target):
    make, (bounds, k_bounds) = Maker(dtype), ([0, *accumulate(span[side] for span in spans)] for side in (0, 1))
    qkv = [make(bounds[-1] + 2, heads[0], 16), *(make(k_bounds[-1] + 3, heads[1], 16) for _ in "kv")]
    op = partial(
        ops.varlen_attention, cu_seqlens=make.integers(bounds), max_seqlen=70, cu_seqlens_k=make.integers(k_bounds)
    )
    with route(name, target):
        check(op, partial(over_spans, bounds=bounds, k_bounds=k_bounds), qkv, **options)


@pytest.mark.parametrize("target", [NEVER_SPLITTING, SPLITTING], ids=["whole", "split"])
def test_a_window_over_many_tiles(target):
    make, options = Maker(torch.bfloat16), {"causal_block": 5, "window": 500, "sink": 140, "lookahead": 9}
    qkv = [make(1, 70, 2, 16), make(1, 900, 1, 16), make(1, 900, 1, 16)]
    with route("triton", target) as launches:
        check(ops.attention, formulas.attention, qkv, **options, key_mask=torch.rand(1, 900) < 0.9, return_lse=True)
    assert ("attention_merge_kernel" in names_of(launches)) == (target is SPLITTING)
    assert {"attention_q_gradient_kernel", "attention_kv_gradient_kernel"} <= names_of(launches)


@pytest.mark.parametrize(
    ("queries", "options", "seen"),
    [
        (6, {"causal_block": 1, "window": 2}, "100000 110000 011000 001100 000110 000011"),
        (6, {"causal_block": 2, "window": 3, "sink": 1}, "110000 110000 101100 101100 100011 100011"),
        (2, {"causal_block": 1, "window": 2, "lookahead": 1}, "000111 000011"),
        (8, {"causal_block": 1, "lookahead": 1}, "000000 100000 110000 111000 111100 111110 111111 111111"),
    ],
)
def test_which_keys_each_query_sees(queries, options, seen, backend):
    q, k, v = torch.zeros(1, queries, 1, 8), torch.zeros(1, 6, 1, 8), torch.eye(6, 8).view(1, 6, 1, 8)
    out, lse = ops.attention(q, k, v, **options, return_lse=True)
    expected = torch.tensor([[float(digit) for digit in row] for row in seen.split()])
    assert torch.equal(out[0, :, 0, :6] > 0, expected > 0)
    torch.testing.assert_close(lse[0, :, 0], expected.sum(1).log())


def test_merging_equals_one_call_over_all_the_keys(backend):
    make, key_mask = Maker(), torch.tensor([[1] * 9, [0] * 4 + [1] * 5, [0] * 9]).bool()

    def in_parts(q, k, v):
        parts = zip(*(x.split([4, 0, 5], 1) for x in (k, v, key_mask)), strict=True)
        outs, lses = zip(*(ops.attention(q, k, v, key_mask=mask, return_lse=True) for k, v, mask in parts), strict=True)
        return ops.merge_attention(outs, lses)

    qkv = [make(3, 5, 2, 8), make(3, 9, 1, 8), make(3, 9, 1, 8)]
    check(in_parts, partial(formulas.attention, key_mask=key_mask, return_lse=True), qkv)
    assert in_parts(*qkv)[1][2].isneginf().all()


def test_teacher_forcing_is_two_calls_and_a_merge(backend):
    """Each noisy block sees itself and the clean blocks before it."""
    make, block, blocks = Maker(), 4, 3

    def two_calls(q, k, v, clean_k, clean_v):
        own = ops.attention(*(x.view(-1, block, 2, 8) for x in (q, k, v)), return_lse=True)
        past = ops.attention(q, clean_k[:, :-block], clean_v[:, :-block], causal_block=block, return_lse=True)
        return ops.merge_attention([own[0].view(q.shape), past[0]], [own[1].view(past[1].shape), past[1]])[0]

    def block_by_block(q, k, v, clean_k, clean_v):
        def seen(clean, noisy, start):
            return torch.cat([clean[:, :start], noisy[:, start : start + block]], 1)

        starts = range(0, blocks * block, block)
        return torch.cat(
            [formulas.attention(q[:, i : i + block], seen(clean_k, k, i), seen(clean_v, v, i)) for i in starts], 1
        )

    check(two_calls, block_by_block, [make(2, blocks * block, 2, 8) for _ in range(5)])


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [x.untyped_storage().nbytes() // x.itemsize for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.elements = max(self.elements, *sizes, 0)
        return result


@pytest.mark.parametrize("options", [{}, {"window": 64}, {"softcap": 9.0, "return_lse": True}], ids=str)
@pytest.mark.parametrize("op", ["attention", "ring_attention"])
def test_a_twins_masks_are_not_quadratic(op, options, monkeypatch):
    monkeypatch.setattr(twin, "MOST_SCORES", 2**17)
    x, kept = torch.randn(1, 2048, 1, 8, requires_grad=True), {}
    if op == "ring_attention":
        options = {"ring": ops.RingKV(4, 1, 1, 8), "return_lse": "softcap" in options}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with kinetrope.backend("torch"), Largest() as largest:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            out = outputs_of(getattr(ops, op)(x, x, x, causal_block=32, **options))[0]
        out.sum().backward()
    assert largest.elements <= 2**17 and sum(kept.values()) <= 4 * x.nbytes and x.grad.isfinite().all()


def test_the_backward_of_uneven_spans_takes_no_more_than_its_results(launches):
    q = torch.empty(8192 + 128 * 64, 16, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
    sizes = []
    with watching(
        Launch, lambda launch, run: lambda *given: sizes.extend(x.nbytes for x in launch.named(given).values())
    ):
        ops.varlen_attention(q, q, q, torch.empty(130, dtype=torch.int32, device="meta"), 8192).backward(q.detach())
    assert max(sizes) == q.nbytes and len(launches) == 2


def test_a_result_may_be_changed_before_the_kernels_backward(launches):
    x = torch.randn(1, 5, 2, 8, requires_grad=True)
    changed, kept = ops.attention(x, x, x).mul_(2), ops.attention(x, x, x) * 2
    assert_same(torch.autograd.grad(changed.sum(), x), torch.autograd.grad(kept.sum(), x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": 4}, ValueError, "causal_block must be given"),
        ({"lookahead": 1}, ValueError, "causal_block must be given"),
        ({"causal_block": 1, "window": 0}, ValueError, "window must be at least 1"),
        ({"causal_block": 1, "window": (4, 0)}, TypeError, "window must be an int"),
        ({"causal_block": 1, "window": 4, "sink": 4}, ValueError, "sink must be at most 3"),
        ({"causal_block": 1, "lookahead": -1}, ValueError, "lookahead must be at least 0"),
        ({"softcap": 0.0}, ValueError, "softcap must be at least"),
        ({"return_lse": 1}, TypeError, "return_lse must be a bool"),
        ({"key_mask": torch.ones(1, 3)}, TypeError, "key_mask must have dtype torch.bool"),
        ({"key_mask": torch.ones(3).bool()}, ValueError, "key_mask must have shape"),
    ],
)
def test_a_bad_option_names_itself(options, error, message):
    with pytest.raises(error, match=f"^{message}"):
        ops.attention(*torch.ones(3, 1, 3, 1, 8), **options)


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        ([], [], "outs and lses must have one entry"),
        (torch.ones(2, 3, 2, 8), torch.ones(2, 3, 2), "outs must be a list"),
        ([torch.ones(1, 3, 2, 8)], [torch.ones(1, 2, 3)], r"lses\[0\] must have shape"),
        ([torch.ones(3, 2, 8), torch.ones(3, 2, 8).half()], [torch.ones(3, 2)] * 2, r"outs\[1\] must have dtype"),
    ],
)
def test_a_bad_merge_names_its_argument(outs, lses, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        ops.merge_attention(outs, lses)
