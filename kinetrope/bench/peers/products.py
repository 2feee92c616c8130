"""The peers of the matrix products. Beside 8 bits, the plain code is that without them."""

from collections.abc import Collection
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope.bench.peers import COMPILE, EAGER, UNQUANTISED, Absent, SetUps, absent, installed
from kinetrope.kernels.quantize.call import bits_of
from kinetrope.verify.accuracy import Function
from kinetrope.verify.problem import Problem
from kinetrope.verify.survey import serves


def without_8_bits(problem: Problem, *peers: str) -> SetUps:
    """Peers that run an 8-bit call without them, on inputs of their own: `EAGER` by its formula, or `UNQUANTISED`."""
    if (make := problem.without_8_bits) is None:
        return {}

    def set_up(peer: str) -> Function:
        wide = make()
        function = wide.formula if peer == EAGER else wide.op
        return lambda *inputs: function(*wide.inputs)

    return {peer: partial(set_up, peer) for peer in peers}


def expert_mlp(problem: Problem) -> SetUps:
    return {COMPILE: absent("would compile one routing into the graph")} | without_8_bits(problem, EAGER, UNQUANTISED)


def grouped_linear(problem: Problem) -> SetUps:
    def torchs_product() -> Function:
        if not serves("grouped-mm", problem):
            raise Absent("has no kernel for this device, dtype or width")
        ends = problem.arguments["ends"].to(problem.inputs[0].device, torch.int32)
        return lambda x, weight: F.grouped_mm(x, weight.mT, offs=ends)

    return expert_mlp(problem) | ({} if problem.without_8_bits else {"grouped-mm": torchs_product})


def with_torchao(module: torch.nn.Module, bits: str, x: Tensor, names: Collection[str]) -> Function:
    """Compiled, with these of its linear layers in 8 bits. It quantises their inputs itself."""
    torchao = installed("torchao.quantization", x)
    fp8 = partial(torchao.Float8DynamicActivationFloat8WeightConfig, granularity=torchao.PerRow())
    config = torchao.Int8DynamicActivationInt8WeightConfig if bits == "int8" else fp8
    torchao.quantize_(module, config(), lambda layer, name: name in names)
    return torch.compile(module, dynamic=False)


def quantized_linear(problem: Problem) -> SetUps:
    def torchao() -> Function:
        assert problem.without_8_bits is not None
        x, weight, *bias = problem.without_8_bits().inputs
        layer = torch.nn.Linear(x.shape[-1], len(weight), bool(bias), "meta")
        layer.load_state_dict(dict(zip(("weight", "bias"), (weight, *bias), strict=False)), assign=True)
        product = with_torchao(torch.nn.Sequential(layer), bits_of(problem.arguments["x"].values.dtype), x, ["0"])
        return lambda *inputs: product(x)

    return without_8_bits(problem, EAGER) | {"torchao": torchao}
