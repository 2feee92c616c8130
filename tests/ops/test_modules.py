import copy
import pickle

import pytest
import torch
from torch import nn

from kinetrope import ops
from tests import formulas
from tests.ops.support import Maker, assert_accurate, assert_same

FREQS = [torch.tensor([1.0, 1 / 3], dtype=torch.float64), torch.tensor([1 / 7], dtype=torch.float64)]
POSITIONS = torch.tensor([[0, 1], [70_000, 3], [2, 5]])


@pytest.mark.parametrize(
    ("stock", "options"),
    [
        (nn.LayerNorm(24, eps=0.1), {"affine": True}),
        (nn.LayerNorm(24, eps=0.1, bias=False), {"affine": True, "bias": False}),
        (nn.LayerNorm(24, eps=0.1, elementwise_affine=False), {}),
        (nn.RMSNorm(24, eps=0.1), {"norm": "rms", "affine": True}),
    ],
    ids=["layer", "no bias", "plain", "rms"],
)
@pytest.mark.parametrize("leading", [(), (5,), (2, 5), (2, 3, 2)], ids=str)
def test_adaln_stands_in_for_torchs_norms(stock, options, leading, backend):
    module, make = ops.AdaLN(24, eps=0.1, **options), Maker()
    torch.testing.assert_close(module.state_dict(), stock.state_dict(), rtol=0, atol=0)
    names = list(stock.state_dict())

    def calling(norm):
        return lambda x, *values: torch.func.functional_call(norm, dict(zip(names, values, strict=True)), (x,))

    for backward in (False, True):
        assert_accurate(
            calling(module), calling(stock), [make(*leading, 24), *(make(24) for _ in names)], backward=backward
        )


def test_adaln_takes_conditioning(backend):
    make = Maker()
    x, scale, shift, index = make(2, 5, 8), make(3, 8), make(3, 8), make.index(3, 5)
    assert_same(
        ops.AdaLN(8, norm="rms")(x, scale, shift, index=index), ops.adaln(x, scale, shift, norm="rms", index=index)
    )


def test_adaln_parameters_take_a_device_and_dtype():
    module = ops.AdaLN(8, affine=True, device="meta", dtype=torch.bfloat16)
    assert [(p.is_meta, p.dtype) for p in module.parameters()] == [(True, torch.bfloat16)] * 2


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding(interleaved, backend):
    module, make = ops.RotaryEmbedding(FREQS, interleaved=interleaved), Maker()
    q, k, table = make(3, 2, 8), make(3, 1, 8), ops.rope_table(POSITIONS, FREQS)
    assert_same(module(q, k, *module.table(POSITIONS)), ops.rope(q, k, *table, interleaved=interleaved))
    assert not module.state_dict()


def built_on_meta(module):
    with torch.device("meta"):
        return ops.RotaryEmbedding(FREQS).to("meta").to_empty(device="cpu")


@pytest.mark.parametrize(
    "change",
    [
        nn.Module.bfloat16,
        lambda module: module.type(torch.float16),
        lambda module: module.to_empty(device="cpu"),
        built_on_meta,
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
    ],
    ids=["bfloat16", "type", "to_empty", "built on meta", "deepcopy", "pickle"],
)
def test_frequencies_survive_whatever_is_done_to_the_model(change):
    module = change(nn.Sequential(ops.RotaryEmbedding(FREQS)))
    rotary = next(child for child in module.modules() if isinstance(child, ops.RotaryEmbedding))
    assert_same(rotary.table(POSITIONS), ops.rope_table(POSITIONS, FREQS))


@pytest.mark.parametrize("family", ["adaln", "rope", "shuffle"])
def test_a_pickle_that_names_a_modules_earlier_file_still_loads(family):
    kind = {"adaln": ops.AdaLN, "rope": ops.RotaryEmbedding, "shuffle": ops.PixelShuffleDownsample}[family]
    assert pickle.loads(f"ckinetrope.ops.{family}.module\n{kind.__name__}\n.".encode()) is kind


@pytest.mark.parametrize(("module", "name"), [("rope.tables", "RotaryEmbedding"), ("shuffle.grids", "PackedGrids")])
def test_a_pickle_that_names_a_file_since_joined_with_its_op_still_loads(module, name):
    assert pickle.loads(f"ckinetrope.ops.{module}\n{name}\n.".encode()) is getattr(ops, name)


def test_frequencies_follow_the_models_device():
    assert all(buffer.is_meta for buffer in ops.RotaryEmbedding(FREQS).to("meta").buffers())


def test_downsample(backend):
    make, grids = Maker(), [(3, 6), (3, 3)]
    x, rows = make(27, 4), make.permutation(27)
    expected = formulas.pixel_shuffle_downsample(x, grids, 3, order="cell", rows=rows)
    assert_same(ops.PixelShuffleDownsample(3, order="cell")(x, grids, rows=rows), expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ops.AdaLN(8, norm="batch"), "norm.*got 'batch'"),
        (lambda: ops.AdaLN(0), "width.*got 0"),
        (lambda: ops.AdaLN(8)(torch.ones(2, 16)), r"x.*8\], got \[2, 16\]"),
        (lambda: ops.RotaryEmbedding([]), "freqs"),
        (lambda: ops.PixelShuffleDownsample(order="row"), "order.*got 'row'"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()
