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


class Gated(nn.Module):
    def __init__(self, dtype=torch.float32, fill=None, dropout=0.0):
        super().__init__()
        self.linear, self.dropout, self.fill = nn.Linear(64, 64, dtype=dtype), nn.Dropout(dropout), fill

    def helper(self, y):
        return y

    def forward(self, x, gate):
        y = self.dropout(self.linear(self.helper(nn.functional.layer_norm(x, (64,), eps=1e-6))))
        return self.masked(x + gate[:, None] * y)

    def masked(self, x):
        return x if self.fill is None else x + torch.full_like(x, self.fill).triu(1)


def gated(block, x, gate):
    return block.masked(ops.gated_residual(x, block.dropout(block.linear(ops.adaln(x))), gate))


def gated_example(dtype=torch.float32, gate=1.0):
    return torch.randn(2, 64, 64).to(dtype), (gate * (1 + 0.1 * torch.randn(2, 64))).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("gate", [1, 0.02, 0.001])
def test_what_a_residual_block_adds_is_judged_by_its_own_size(dtype, gate):
    block, example = Gated(dtype), gated_example(dtype, gate)
    register(block, gated, example)()
    for wrong in (lambda block, x, gate: x.clone(), lambda block, x, gate: gated(block, x, 1.5 * gate)):
        with pytest.raises(PatchError, match="result differs by"):
            register(block, wrong, example)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fill", [-1e4, -1e9, "min", -torch.inf])
def test_a_masks_filling_hides_nothing(dtype, fill):
    block, example = Gated(dtype, torch.finfo(dtype).min if fill == "min" else fill), gated_example(dtype)
    register(block, gated, example)()
    with pytest.raises(PatchError, match="result differs by"):
        register(block, lambda block, x, gate: gated(block, x, -gate), example)


def without_dropout(block, x, gate):
    return ops.gated_residual(x, block.linear(ops.adaln(x)), gate)


def for_inference(block, x, gate):
    if block.training:
        raise NotImplementedError("training")
    return without_dropout(block, x, gate)


def test_training_is_checked_too():
    block, example, random = Gated(dropout=0.1).eval(), gated_example(), torch.get_rng_state()
    for right in (gated, for_inference):
        register(block, right, example)()
    assert torch.get_rng_state().equal(random)
    with pytest.raises(PatchError, match=r"result differs .* in training mode"):
        register(block, without_dropout, example)
    with pytest.raises(PatchError, match=r"whether linear\.weight gets a gradient differs"):
        register(block, torch.no_grad()(gated), example)


class Negating(Gated):
    def helper(self, y):
        return -y


@pytest.mark.parametrize("where", ["subclass", "class", "instance"])
def test_a_helper_other_than_the_checked_one_brings_the_original_code_back(where, request, monkeypatch):
    block, example = (Negating if where == "subclass" else Gated)(), gated_example()
    request.addfinalizer(register(Gated(), gated, example))
    summary = kinetrope.patch(block)
    if where != "subclass":
        monkeypatch.setattr(*((Gated, "helper", Negating.helper) if where == "class" else (block, "helper", torch.neg)))
    assert block(*example).equal(Gated.forward(block, *example))
    assert dict(summary.fallbacks) == {("Gated", "helper was replaced"): 1}


class Joined(Gated):
    def forward(self, x, gate):
        return super().forward(x + x.flip(1), gate)

    @property
    def gain(self):
        return 1


def test_a_small_branch_is_judged_where_its_stream_is_no_argument():
    block, example = Joined(torch.bfloat16), gated_example(torch.bfloat16, 0.002)
    register(block, lambda block, x, gate: gated(block, x + x.flip(1), gate), example)()
    with pytest.raises(PatchError, match="result differs by"):
        register(block, lambda block, x, gate: gated(block, x + x.flip(1), -gate), example)


def test_a_detached_input_and_a_rare_random_draw_are_noticed():
    class Skipping(Gated):
        def forward(self, x, gate):
            return x if self.training and torch.rand(()) < 1e-9 else super().forward(x, gate)

    with pytest.raises(PatchError, match="first input's gradient differs"):
        register(Gated(), lambda block, x, gate: gated(block, x.detach(), gate) + (x - x.detach()), gated_example())
    with pytest.raises(PatchError, match="next random number differs"):
        register(Skipping(), gated, gated_example())


def test_the_tolerance_is_that_of_the_arithmetic():
    block, example = Gated(), gated_example()
    with torch.autocast("cpu", torch.bfloat16):
        register(block, lambda block, x, gate: Gated.forward(block, x * (1 + 2**-10), gate), example)()
    block.scales = nn.Parameter(torch.ones(4).to(torch.float8_e4m3fn), requires_grad=False)
    with pytest.raises(PatchError, match="result differs by"):
        register(block, lambda block, x, gate: gated(block, x, 1.01 * gate), example)


class Scaled(Joined):
    def forward(self, x, gate):
        return super().forward(x, gate) * self.gain


@pytest.mark.parametrize(
    "override", [{"gain": property(lambda self: 3)}, {"helper": Negating.helper}], ids=["property", "super"]
)
def test_a_property_and_what_a_base_class_calls_are_watched(override, request):
    block, example = type("Other", (Scaled,), override)(), gated_example()
    request.addfinalizer(register(Scaled(), lambda block, x, gate: gated(block, x + x.flip(1), gate), example))
    expected, summary = block(*example), kinetrope.patch(block)
    assert block(*example).equal(expected) and summary.fallbacks


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.norm.register_forward_hook(lambda module, args, out: -out),
        lambda block: setattr(block, "norm", nn.RMSNorm(8)),
    ],
    ids=["hook", "another layer"],
)
def test_a_layer_that_the_new_forward_does_not_call_is_watched(change, request):
    block, x = Block(), torch.randn(2, 3, 8)
    request.addfinalizer(register(block, fused, (x, {})))
    kinetrope.patch(block)
    change(block)
    assert block(x, {}).equal(Block.forward(block, x, {}))
