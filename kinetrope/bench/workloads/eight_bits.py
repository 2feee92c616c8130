"""The ops in 8 bits. Each is held to a formula that rounds as it does, and its loss is measured beside that."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import ops
from kinetrope._checks import check_choice
from kinetrope.bench.accuracy import Function, outputs_of
from kinetrope.bench.peers import COMPILE, UNQUANTISED, library
from kinetrope.bench.workloads import attention as dense, experts, grouped
from kinetrope.bench.workloads.activation import Activation
from kinetrope.bench.workloads.adaln import AdaLN
from kinetrope.bench.workloads.problem import Case, Filler, Problem, Traits, Workload, bytes_of, make_case
from kinetrope.bench.workloads.ring import RingAppend, RingAttention
from kinetrope.kernels.runtime.calls import EIGHT_BITS
from kinetrope.kernels.runtime.launch import current_target
from kinetrope.models.quantized import EIGHT_BITS_BY_NAME
from kinetrope.ops import Quantized


def quantize(x: Tensor, dtype: torch.dtype) -> Quantized:
    largest = x.float().abs().amax(-1, keepdim=True)
    scales = largest / torch.full_like(largest, EIGHT_BITS[dtype])
    values = x.float() / scales.clamp(min=1e-30)
    return Quantized((values.round() if dtype is torch.int8 else values).to(dtype), scales)


def quantized_linear(x: Quantized, weight: Quantized, bias: Tensor | None = None, *, dtype: torch.dtype) -> Tensor:
    return F.linear(x.dequantize(dtype), weight.dequantize(dtype), bias)


def dtype_named(bits: str) -> torch.dtype:
    check_choice("bits", bits, tuple(EIGHT_BITS_BY_NAME))
    return EIGHT_BITS_BY_NAME[bits]


def nearest_source(rows: Quantized, exact: Tensor) -> Tensor:
    """Of all the numbers that round to these rows, those nearest to `exact`.

    A value within a rounding error of a midpoint may go either way, and so differ from any formula's by a whole step.
    """
    values = rows.values.double()
    step = 1 if rows.values.dtype is torch.int8 else values.abs().clamp(min=2**-6).log2().floor().exp2() / 8
    return exact.clamp((values - step / 2) * rows.scales, (values + step / 2) * rows.scales)


def quantizing(plain: Problem, dtype: torch.dtype) -> Problem:
    """For a problem whose op gives in 8 bits the last output of its formula."""

    def formula(*inputs: Tensor) -> list[Tensor]:
        *others, y = outputs_of(plain.formula(*inputs))
        return [*others, y, y.abs().amax(-1, keepdim=True)]

    def checked(*inputs: Tensor) -> list[Tensor]:
        *others, values, scales = outputs_of(plain.op(*inputs))
        exact = outputs_of(plain.formula(*(x.double() for x in inputs)))[-1]
        found = nearest_source(Quantized(values, scales), exact), scales * EIGHT_BITS[dtype]
        return [*others, *(x.to(inputs[0].dtype) for x in found)]

    def eager(*inputs: Tensor) -> list[Tensor]:
        *others, y = outputs_of(plain.formula(*inputs))
        return [*others, *quantize(y, dtype)]

    x = plain.inputs[0]
    moved = plain.least_bytes - bytes_of(x) + x.numel() + 4 * x[..., 0].numel()
    return Problem(plain.inputs, plain.op, formula, moved, eager=eager, checked=checked, unquantised=plain.formula)


@dataclass(frozen=True)
class Quantize(Workload):
    tokens: int
    width: int
    bits: str

    traits = Traits(lengths=("tokens",))

    @property
    def shape(self) -> str:
        return f"{self.tokens}×{self.width}"

    def build(self, fill: Filler) -> Problem:
        x, dtype = fill.normal(self.tokens, self.width), dtype_named(self.bits)
        return quantizing(Problem((x,), partial(ops.quantize, dtype=dtype), lambda x: x, 2 * bytes_of(x)), dtype)


@dataclass(frozen=True)
class QuantizingAdaLN(AdaLN):
    bits: str = "int8"

    def build(self, fill: Filler, quantize: torch.dtype | None = None) -> Problem:
        return quantizing(super().build(fill, dtype_named(self.bits)), dtype_named(self.bits))


@dataclass(frozen=True)
class QuantizingActivation(Activation):
    bits: str = "int8"

    def build(self, fill: Filler, quantize: torch.dtype | None = None) -> Problem:
        return quantizing(super().build(fill, dtype_named(self.bits)), dtype_named(self.bits))


@dataclass(frozen=True)
class QuantizedLinear(Workload):
    tokens: int
    inputs: int
    outputs: int
    bits: str

    traits = Traits(lengths=("tokens", "outputs"))

    @property
    def shape(self) -> str:
        return f"{self.tokens}×{self.inputs}→{self.outputs}"

    def build(self, fill: Filler) -> Problem:
        x, weight = fill.normal(self.tokens, self.inputs), fill.normal(self.outputs, self.inputs, std=self.inputs**-0.5)
        rows, matrix = (quantize(each, dtype_named(self.bits)) for each in (x, weight))

        def plain(bias: Tensor) -> Tensor:
            return F.linear(x.to(bias.dtype), weight.to(bias.dtype), bias)

        def torchao() -> Function:
            """It quantises x itself."""
            quantization = library("torchao.quantization", x)
            layer = torch.nn.Sequential(torch.nn.Linear(self.inputs, self.outputs, False, x.device, x.dtype))
            layer.get_parameter("0.weight").data.copy_(weight)
            if self.bits == "int8":
                config = quantization.Int8DynamicActivationInt8WeightConfig()
            else:
                config = quantization.Float8DynamicActivationFloat8WeightConfig(granularity=quantization.PerRow())
            quantization.quantize_(layer, config)
            return torch.compile(lambda bias: layer(x) + bias, dynamic=False)

        return Problem(
            (fill.normal(self.outputs),),
            partial(ops.quantized_linear, rows, matrix),
            lambda bias: quantized_linear(rows, matrix, bias, dtype=bias.dtype),
            least_bytes=bytes_of(*rows, *matrix) + (self.tokens + 1) * self.outputs * x.itemsize,
            flops=2 * self.tokens * weight.numel(),
            eager=plain,
            unquantised=plain,
            peers={"torchao": torchao},
        )


@dataclass(frozen=True)
class QuantizedGrouped(grouped.Grouped):
    bits: str = "int8"
    weights_only: bool = False

    def build(self, fill: Filler) -> Problem:
        plain = super().build(fill)
        (x, weight), ends = plain.inputs, self.ends().to(fill.device, torch.int32)
        rows, matrices = (quantize(each, dtype_named(self.bits)) for each in (x, weight))

        def formula(x: Tensor) -> Any:
            return plain.formula(x if self.weights_only else rows.dequantize(x.dtype), matrices.dequantize(x.dtype))

        def op(x: Tensor) -> Tensor:
            return ops.grouped_linear(x if self.weights_only else rows, matrices, ends, dtype=x.dtype)

        saved = self.groups_used * weight[0].numel() + (0 if self.weights_only else x.numel())
        return _beside(plain, op, formula, saved * (x.itemsize - 1))


@dataclass(frozen=True)
class QuantizedExpertMLP(experts.ExpertMLP):
    bits: str = "int8"

    def build(self, fill: Filler) -> Problem:
        plain = super().build(fill)
        weights = [quantize(each, dtype_named(self.bits)) for each in plain.inputs[1:]]
        read = plain.least_bytes - (1 + self.count) * bytes_of(plain.inputs[0])
        return _beside(
            plain,
            lambda x: plain.op(x, *weights),
            lambda x: plain.formula(x, *(each.dequantize(x.dtype) for each in weights)),
            read - read // fill.dtype.itemsize,
        )


def _beside(plain: Problem, op: Function, formula: Function, saved_bytes: int) -> Problem:
    """A call whose weights, which follow x in the plain problem's inputs, are in 8 bits."""
    x, *weights = plain.inputs

    def unquantised(x: Tensor) -> Any:
        return plain.formula(x, *(each.to(x.dtype) for each in weights))

    peers = {COMPILE: plain.peers[COMPILE], UNQUANTISED: lambda: lambda x: plain.op(x, *weights)}
    moved = plain.least_bytes - saved_bytes
    return replace(
        plain,
        inputs=(x,),
        op=op,
        formula=formula,
        least_bytes=moved,
        eager=unquantised,
        unquantised=unquantised,
        peers=peers,
    )


@dataclass(frozen=True)
class QuantizedRingAttention(RingAttention):
    bits: str = "int8"

    def build(self, fill: Filler) -> Problem:
        (ring, history), dtype = self.roll(fill), dtype_named(self.bits)
        problem, plain = (self.build_on(each, history, fill) for each in (self.ring_of(history, dtype), ring))
        held = [quantize(side[:, self.visible].flatten(1, 2), dtype) for side in history]
        past = held[0].values.shape[1]

        def formula(q: Tensor, *kv: Tensor) -> Tensor:
            k, v = (torch.cat([old.dequantize(q.dtype), new], 1) for old, new in zip(held, kv, strict=True))
            on_geforce = current_target(q.device).name in ("sm_89", "sm_120")
            rounds_q = on_geforce and dtype is torch.int8 and fill.dtype.itemsize == 2 and self.head_dim % 32 == 0
            past_q = quantize(q, dtype).dequantize(q.dtype) if rounds_q else q
            return dense.attention(q, k, v, causal_block=self.causal_block, past=past, sink_q=past_q, sinks=past)

        return replace(
            problem,
            formula=formula,
            unquantised=problem.formula,
            least_bytes=2 * bytes_of(*problem.inputs[:2]) + bytes_of(*held[0], *held[1]),
            peers={**problem.peers, UNQUANTISED: lambda: plain.op},
            backward_kernel=False,
        )


@dataclass(frozen=True)
class QuantizedRingAppend(RingAppend):
    bits: str = "int8"

    def build(self, fill: Filler) -> Problem:
        (ring, history), dtype = self.roll(fill), dtype_named(self.bits)
        problem, plain = (self.build_on(each, history, fill) for each in (self.ring_of(history, dtype), ring))
        k = problem.inputs[0]
        return replace(
            problem,
            formula=lambda *kv: [quantize(x, dtype).dequantize(x.dtype) for x in outputs_of(problem.formula(*kv))],
            unquantised=problem.formula,
            least_bytes=2 * (bytes_of(k) + k.numel() + 4 * k[..., 0].numel()),
            peers={UNQUANTISED: lambda: plain.op},
            exact=False,
        )


def cases() -> Iterator[Case]:
    for bits in EIGHT_BITS_BY_NAME:
        name, few = f"waypoint/{bits}", {"tokens": 3}
        yield make_case("quantize", name, Quantize(512, 2048, bits), {}, few)
        norm = QuantizingAdaLN(512, 2048, norm="rms", residual=True, conditioning="shared", bits=bits)
        yield make_case("residual_adaln", name, norm, {}, few)
        yield make_case("activation", name, QuantizingActivation(512, 8192, "silu", bits=bits), {}, few)
        for model, sizes in (("waypoint", (512, 2048, 8192)), ("dreamzero", (1785, 5120, 13824))):
            linear, small = QuantizedLinear(*sizes, bits), {"tokens": 70 if model == "dreamzero" else 5, "outputs": 80}
            yield make_case("quantized_linear", f"{model}/{bits}", linear, {"tokens": 128, "outputs": 1024}, small)
        ring = QuantizedRingAttention(16, 512, 16, 64, clock=41, group=2, bounded=True, bits=bits)
        small = {"frame_tokens": 10, "kv_heads": 1}
        yield make_case("ring_attention", f"waypoint/720p-{bits}", ring, {"frame_tokens": 128}, small)
        append = QuantizedRingAppend(16, 512, 16, 64, clock=41, bits=bits)
        yield make_case("ring_append", name, append, {"frame_tokens": 64}, {"frame_tokens": 3, "kv_heads": 4})

    yield make_case(
        "adaln", "dreamzero/int8", QuantizingAdaLN(1785, 5120, conditioning="index", rows=2), {"tokens": 513}, few
    )
    ring = QuantizedRingAttention(12, 1560, 12, 128, clock=18, frames=3, sink=3)
    medium, small = {"frame_tokens": 104, "kv_heads": 4}, {"frame_tokens": 13, "kv_heads": 1}
    yield make_case("ring_attention", "self-forcing/int8", ring, medium, small)
    medium, small = {"rows": 512, "groups": 8}, {"rows": 70, "groups": 3, "outputs": 80}
    yield make_case("grouped_linear", "llada2/prompt-int8", QuantizedGrouped(16384, 256, 2048, 1024), medium, small)
    medium, small = {"tokens": 1, "experts": 8}, {"tokens": 3, "count": 2, "experts": 3, "width": 208, "hidden": 80}
    yield make_case("expert_mlp", "llada2/fp8", QuantizedExpertMLP(32, bits="fp8"), medium, small)
