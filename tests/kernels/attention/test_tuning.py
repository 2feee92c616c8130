"""What makes attention faster and must not change it: a bound on the scores, and splitting the last wave."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from kinetrope import ops
from kinetrope.runtime.tiles import KeySplit, choose_split, wave_fill
from tests import formulas
from tests.ops.support import DTYPES, H100, NEVER_SPLITTING, SPLITTING, Maker, assert_accurate, assert_same, route


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("target", [NEVER_SPLITTING, SPLITTING])
@pytest.mark.parametrize("signs", [[1], [-1], [1, -1, -1], [1] + [-1] * 599], ids=["along", "against", "mixed", "one"])
def test_a_bound_is_as_accurate_with_keys_along_and_against_the_query(dtype, target, signs):
    make = Maker()
    direction, sign = make(64), torch.tensor(signs * (600 // len(signs)))[:, None, None]
    q, k = (
        F.rms_norm(x, [64]).to(dtype)
        for x in (direction + make(1, 5, 2, 64) / 20, sign * direction + make(1, 600, 1, 64) / 20)
    )
    with route("triton", target) as launches:
        op, formula = (
            partial(ops.attention, score_bound=8.0, return_lse=True),
            partial(formulas.attention, return_lse=True),
        )
        assert_accurate(op, formula, [q, k, make(1, 600, 1, 64).to(dtype)])
    assert launches[0].arguments["FORM"].bounded


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 12.0), (torch.bfloat16, 100.0)])
def test_a_bound_too_wide_for_the_dtype_keeps_the_running_maximum(dtype, bound, launches):
    q, v = torch.full((1, 3, 1, 16), (bound / 4) ** 0.5 * 0.99, dtype=dtype), Maker(dtype)(1, 3, 1, 16)
    assert_accurate(partial(ops.attention, score_bound=bound), formulas.attention, [q, q, v])


@pytest.mark.parametrize("bound", [-1.0, float("nan"), "8"])
def test_a_bad_bound_is_named(bound):
    with pytest.raises((ValueError, TypeError), match="score_bound"):
        ops.attention(*torch.ones(3, 1, 1, 1, 8), score_bound=bound)


def test_whole_waves_stay_whole_and_only_the_rest_is_split():
    assert choose_split(1, 560, 40, 132) == KeySplit(whole=528, others=32, splits=4)
    assert choose_split(1, 128, 32, 170) == KeySplit(whole=0, others=128, splits=5)
    assert choose_split(1, 128, 32, 132) == KeySplit(whole=128, others=0, splits=1)
    assert wave_fill(128, 0, 1, 170) == pytest.approx(128 / 170)
    assert wave_fill(0, 128, 5, 170) == pytest.approx(640 / 680)


@pytest.mark.parametrize("packed", [False, True])
def test_a_split_last_wave_gives_the_same_result(packed):
    make = Maker(torch.float16)
    q, k, v = make(2, 140, 3, 16), make(2, 520, 3, 16), make(2, 520, 3, 16)

    def op(q, k, v):
        if not packed:
            return ops.attention(q, k, v, return_lse=True)
        starts = torch.arange(3)
        flat = [x.flatten(0, 1) for x in (q, k, v)]
        found = ops.varlen_attention(
            *flat, 140 * starts, 140, cu_seqlens_k=520 * starts, max_seqlen_k=520, return_lse=True
        )
        return [x.unflatten(0, (2, -1)) for x in found]

    with route("triton", replace(H100, processors=11 if packed else 10)) as launches:
        assert_accurate(op, partial(formulas.attention, return_lse=True), [q, k, v], traced=True)
        if not packed:
            assert_same([x.flip(0) for x in op(q.flip(0), k.flip(0), v.flip(0))], op(q, k, v))
    assert launches[0].arguments["whole"]
    assert launches[0].arguments["splits"] > 1
