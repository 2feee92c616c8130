"""Wrong functions, with the classic faults of each family. Each is a right one with one thing changed."""

import inspect
import math
from functools import partial, wraps

import torch

from tests.verify import right

MUTANTS = {}


def given(op, name, **changes):
    """The right function, but on other arguments. Each change takes one, and then all of them by name."""
    function = getattr(right, op)

    @wraps(function)
    def wrong(*args, **kwargs):
        call = inspect.signature(function).bind(*args, **kwargs)
        call.apply_defaults()
        call = call.arguments
        return function(
            **call | {key: change(call[key], call) for key, change in changes.items() if call[key] is not None}
        )

    MUTANTS[f"{op}: {name}"] = wrong


def using(op, name, **parts):
    """The right function, but with another of its parts."""
    MUTANTS[f"{op}: {name}"] = partial(getattr(right, op), **parts)


def then(op, name, change):
    """The right function, with its result changed."""
    function = getattr(right, op)
    MUTANTS[f"{op}: {name}"] = wraps(function)(lambda *args, **kwargs: change(function(*args, **kwargs)))


def always(value):
    return lambda x, call: value


def first_sample(x, call):
    return x[:1].expand_as(x)


def as_if_contiguous(x, call):
    return x.as_strided(x.shape, torch.empty(x.shape).stride())


def as_if_last_axis_dense(x, call):
    return x.as_strided(x.shape, (*x.stride()[:-1], 1))


def as_if_aligned(x, call):
    return x.as_strided(x.shape, x.stride(), x.storage_offset() // 4 * 4)


def through_float16(x, call):
    return x.half().to(x.dtype)


def only_first(count, axis):
    """What a kernel writes if its grid or its loop stops there."""
    return lambda y: y * (torch.arange(y.shape[axis]) < count(y.shape[axis])).view(-1, *[1] * (-axis - 1))


def centred(x, norm):
    return x.float() - x.float().mean(-1, keepdim=True) if norm == "layer" else x.float()


def squares_in_own_dtype(x, norm, eps):
    y = centred(x, norm)
    return y * (y.to(x.dtype).square().float().mean(-1, keepdim=True) + eps).rsqrt()


def eps_outside_the_root(x, norm, eps):
    return centred(x, norm) / (centred(x, norm).square().mean(-1, keepdim=True).sqrt() + eps)


def variance_in_one_pass(x, norm, eps):
    variance = x.float().square().mean(-1, keepdim=True) - (norm == "layer") * x.float().mean(-1, keepdim=True) ** 2
    return centred(x, norm) * (variance + eps).rsqrt()


def padding_in_the_variance(x, norm, eps):
    padding = 2 ** math.ceil(math.log2(x.shape[-1])) - x.shape[-1]
    spill = (norm == "layer") * padding * x.float().mean(-1, keepdim=True) ** 2 / x.shape[-1]
    return centred(x, norm) * (centred(x, norm).square().mean(-1, keepdim=True) + spill + eps).rsqrt()


def mean_in_own_dtype(x, norm, eps):
    return right.normed(x.float() - (norm == "layer") * x.mean(-1, keepdim=True), "rms", eps)


def statistics_without_gradient(x, norm, eps):
    return centred(x, norm) * (centred(x, norm).detach().square().mean(-1, keepdim=True) + eps).rsqrt()


def bare_softmax(scores):
    total = scores.exp().sum(-1, keepdim=True)
    return scores.exp() / total.clamp(min=1e-30), total.log()[..., 0]


def shifted_by_the_largest_of_all(scores):
    return bare_softmax(scores - scores.detach().nan_to_num(0, 0).amax())[0], right.softmax(scores)[1]


def maximum_starts_at_0(scores):
    return bare_softmax(scores - scores.detach().amax(-1, keepdim=True).clamp(min=0))[0], right.softmax(scores)[1]


def into_one_buffer(y, buffers={}):  # noqa: B006
    return buffers.setdefault((y.shape, y.dtype), torch.empty_like(y)).copy_(y.detach())


class TrustsItsGradientsLayout(torch.autograd.Function):
    forward = staticmethod(lambda ctx, y: y.clone())
    backward = staticmethod(lambda ctx, grad: as_if_contiguous(grad, None))


given("adaln", "no eps", eps=always(0))
given("adaln", "eps built in", eps=always(1e-6))
given("adaln", "ignores strides", x=as_if_contiguous)
given("adaln", "ignores the last stride", x=as_if_last_axis_dense)
given("adaln", "assumes alignment", x=as_if_aligned)
given("adaln", "takes bfloat16 through float16", x=lambda x, call: x if x.itemsize == 4 else through_float16(x, call))
given("adaln", "first sample's shift", shift=lambda x, call: first_sample(x, call) if x.dim() == 3 else x)
given("adaln", "first sample's index", index=lambda x, call: x[0] if x.dim() == 2 else x)
given("adaln", "sorted index", index=lambda x, call: x.sort().values)
given("adaln", "no bias after RMS", bias=lambda x, call: x if call["norm"] == "layer" else 0 * x)
given("adaln", "looks up rows by a product", scale=lambda x, call: x if call["index"] is None else x + 0 * x.sum(0))
for fault in (
    squares_in_own_dtype, eps_outside_the_root, variance_in_one_pass, padding_in_the_variance, mean_in_own_dtype,
    statistics_without_gradient,
):  # fmt: skip
    using("adaln", fault.__name__.replace("_", " "), normed=fault)
then("adaln", "reuses its output", into_one_buffer)
then("adaln", "hides NaN", torch.nan_to_num)
then("adaln", "drops the last columns", only_first(lambda width: width // 8 * 8, -1))
then("adaln", "one tile of tokens", only_first(lambda tokens: 64, -2))
then("adaln", "ignores its gradient's strides", TrustsItsGradientsLayout.apply)
given(
    "gated_residual", "first sample's gate", gate=lambda x, call: x[0] if x.dim() == 2 and call["index"] is None else x
)
given("gated_residual", "first frame's gate", gate=lambda x, call: x[:, :1].expand_as(x) if x.dim() == 3 else x)
given("gated_residual", "ignores the branch's strides", branch=as_if_contiguous)
then(
    "gated_residual",
    "flushes small values",
    lambda y: y + (y.where(y.abs() > 2**-14, 0) - y).detach() * (y.itemsize == 2),
)
given("residual_adaln", "no eps", eps=always(0))

using("activation", "SiLU overflows", functions=right.ACTIVATIONS | {"silu": lambda y: y * y.exp() / (1 + y.exp())})
using("activation", "the exact GELU", functions=right.ACTIVATIONS | {"gelu_tanh": torch.nn.functional.gelu})
using("activation", "ReLU hides NaN", functions=right.ACTIVATIONS | {"relu": lambda y: y.where(y > 0, 0)})
given("activation", "first sample's bias", bias=lambda x, call: x[0] if x.dim() == 2 else x)
given("activation", "no residual beside a gate", residual=lambda x, call: x if call["up"] is None else None)

given("rope", "no eps", eps=always(0))
given("rope", "first sample's table", **dict.fromkeys(("cos", "sin"), lambda x, call: x[0] if x.dim() == 3 else x))
given("rope", "first head's table", **dict.fromkeys(("cos", "sin"), lambda x, call: x[:, :, 0] if x.dim() == 4 else x))
given("rope", "pairs in multiples of four", sin=lambda x, call: only_first(lambda pairs: pairs // 4 * 4, -1)(x))
given("rope", "tables in bfloat16", cos=lambda x, call: x.bfloat16().float())
given("rope", "ignores the table's strides", cos=as_if_contiguous)
using("rope", "squares in own dtype", normed=squares_in_own_dtype)

using("attention", "never subtracts its maximum", softmax=bare_softmax)
using("attention", "maximum starts at 0", softmax=maximum_starts_at_0)
using("attention", "one maximum for all rows", softmax=shifted_by_the_largest_of_all)
using("attention", "NaN where there are no keys", softmax=lambda scores: (scores.softmax(-1), scores.logsumexp(-1)))
using("attention", "masks with -1e4", softmax=lambda scores: right.softmax(scores.nan_to_num(math.nan, math.inf, -1e4)))
using(
    "attention",
    "lse in base 2",
    softmax=lambda scores: (right.softmax(scores)[0], right.softmax(scores)[1] / math.log(2)),
)
given("attention", "scale built in", scale=always(None))
given("attention", "no softcap", softcap=always(None))
given("attention", "no lookahead", lookahead=always(0))
given("attention", "window one too long", window=lambda x, call: x + 1)
given("attention", "first sample's mask", key_mask=first_sample)
given("attention", "first sample's values", v=first_sample)
given("attention", "groups of heads interleaved", k=lambda x, call: x.repeat(1, 1, call["q"].shape[2] // x.shape[2], 1))
given("attention", "multiplies masked values by 0", v=lambda x, call: x + 0 * x.detach().amax(1, keepdim=True))
given(
    "attention",
    "keeps bfloat16 values in float16",
    v=lambda x, call: x if x.itemsize == 4 else through_float16(x, call),
)
given("varlen_attention", "q's spans for the keys", cu_seqlens_k=always(None))
given("varlen_attention", "never causal", causal_block=always(None))
given("ring_attention", "ignores stream_ids", stream_ids=always(None))
given("ring_attention", "scale built in", scale=always(None))
given("ring_attention", "takes extra tokens for frames", extra=always(0))

MUTANTS["token_confidence: never subtracts its maximum"] = lambda logits: (
    logits.argmax(-1),
    logits.float().amax(-1).exp() / logits.float().exp().sum(-1),
)
MUTANTS["token_confidence: maximum starts at 0"] = lambda logits: (
    logits.argmax(-1),
    maximum_starts_at_0(logits.float())[0].amax(-1),
)
MUTANTS["token_confidence: the last of a tie"] = lambda logits: (
    logits.shape[-1] - 1 - logits.float().flip(-1).argmax(-1),
    right.token_confidence(logits)[1],
)
given("token_confidence", "no temperature", temperature=always(1))
given(
    "token_confidence",
    "a tile of -inf gives NaN",
    logits=lambda x, call: x + 0 * x[:, :128].amax(-1, keepdim=True).clamp(max=0),
)
given("route_experts", "always normalises", normalise=always(True))
given("route_experts", "no groups", kept_groups=lambda x, call: call["groups"])
given("expert_mlp", "reads every expert", down=lambda x, call: right.only_floats(x) + 0 * x.sum(0))
given("weighted_sum", "shares in bfloat16", shares=lambda x, call: x.bfloat16().float())
given("grouped_linear", "reads empty groups", weight=lambda x, call: right.only_floats(x) + 0 * x.sum(0))
given(
    "grouped_linear",
    "ignores the weight's strides",
    weight=lambda x, call: as_if_contiguous(right.only_floats(x), call),
)

MUTANTS["quantize: truncates bfloat16"] = lambda x, dtype: right.quantize(
    x, dtype, rounding=torch.trunc if x.dtype is torch.bfloat16 else torch.round
)
using("quantize", "divides by a scale of 0", least=0)
then(
    "quantize",
    "leaves half of the range unused",
    lambda y: ((y[0].float() / 2).round().to(y[0].dtype), 2 * y[1]) if y[0].dtype is torch.int8 else y,
)
then("quantize", "hides NaN", lambda y: (y[0].float().nan_to_num().to(y[0].dtype), y[1].nan_to_num(1, 1)))
using("quantize", "a large least scale", least=1e-5)
given("quantized_linear", "first row's scale", x=lambda x, call: x._replace(scales=first_sample(x.scales, call)))
given("pixel_shuffle", "always NCHW", x=as_if_contiguous)
given("pixel_unshuffle", "factor built in", factor=lambda x, call: 2 if call["x"].shape[-1] % 2 == 0 else 1)
