"""Users' own blocks. The manual's example of one runs with the other pages' code."""

import copy
import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kinetrope
from kinetrope import ops
from kinetrope.integrations import PatchError, register


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)

    def forward(self, x, cache):
        cache["last"] = x[:, -1]
        return self.norm(x)


def fused(block, x, cache):
    if x.dim() > 3:
        raise NotImplementedError("a video")
    cache["last"] = x[:, -1]
    return ops.adaln(x, weight=block.norm.weight, bias=block.norm.bias, eps=block.norm.eps)


def test_a_registered_block_is_patched_and_unpatched(request, launches):
    model, x, cache = nn.ModuleList([Block(), nn.Linear(1, 1)]), torch.randn(2, 3, 8), {}
    expected, state = model[0](x, {}), copy.deepcopy(model.state_dict())
    request.addfinalizer(forget := register(model[0], fused, (x, cache)))
    assert not cache
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    summary = kinetrope.patch(model)
    launches.clear()
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_close(each[0](x, {}), expected)
    assert model[0](x[None], {}).equal(expected[None])
    assert (summary.replaced, dict(summary.fallbacks)) == ({"0": "Block"}, {("Block", "a video"): 1})
    kinetrope.unpatch(model)
    assert model[0](x, {}).equal(expected) and len(launches) == 2
    forget()
    with pytest.raises(PatchError, match="register"):
        kinetrope.patch(model)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda block, x, cache: ops.adaln(x + 0 * fused(block, x, cache), eps=1e-5), "result differs by"),
        (lambda block, x, cache: fused(block, x, {}), r"args\[1\]\['last'\] differs"),
        (lambda block, x, cache: fused(block, x, cache).double(), "dtype"),
        (lambda block, x, cache: fused(block, x, cache) * torch.nan, "result differs"),
        (lambda block, x, cache: fused(block, x[None], cache), "does not run"),
        (lambda block, x: x, r"takes \(x, cache\)"),
    ],
    ids=["weights of ones", "cache", "dtype", "nan", "falls back", "signature"],
)
def test_a_wrong_forward_is_not_registered(forward, message):
    with pytest.raises(PatchError, match=message):
        register(Block(), forward, (torch.randn(2, 3, 8), {}))
    with pytest.raises(PatchError, match="known"):
        kinetrope.patch(Block())


@dataclass(slots=True)
class Output:
    x: torch.Tensor


class Stateful(nn.Module):
    def forward(self, x, cache, ring, skip=None):
        cache.owner, self.past = cache, x * (skip != "past")
        cache.k = x * (skip != "k")
        ring.append(x, x * (skip != "values"))
        return Output(x * (skip != "x"))


@pytest.mark.parametrize("wrong", ["past", "k", "values", "x"])
def test_objects_and_attributes_are_compared_too(wrong):
    def forward(block, x, cache, ring, skip=None):
        return Stateful.forward(block, x, cache, ring, wrong)

    example = torch.randn(1, 1, 1, 8), SimpleNamespace(), ops.RingKV(3, 1, 1, 8)
    register(Stateful(), Stateful.forward, example)()
    with pytest.raises(PatchError, match=rf"\['{wrong}'\] differs"):
        register(Stateful(), forward, example)


def test_a_forward_that_is_registered_anew_takes_over(request):
    block, example, calls = Block(), (torch.randn(2, 3, 8), {}), []
    for forward in (fused, lambda block, x, cache: calls.append(0) or fused(block, x, cache)):
        request.addfinalizer(register(block, forward, example))
        kinetrope.patch(block)
    calls.clear()
    block(*example)
    assert calls == [0]
