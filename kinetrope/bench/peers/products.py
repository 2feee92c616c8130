"""The peers of the matrix products. Beside 8 bits, the plain code is that without them."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope.bench.peers import COMPILE, EAGER, UNQUANTISED, Absent, SetUps, absent, installed
from kinetrope.verify.accuracy import Function
from kinetrope.verify.problem import Problem
from kinetrope.verify.survey import serves

_ONE_ROUTING = {COMPILE: absent("would compile one routing into the graph")}


def unquantised(problem: Problem) -> SetUps:
    if (make := problem.without_8_bits) is None:
        return {}
    return {UNQUANTISED: lambda: partial(_on_its_own_inputs, make().op, make())}


def _plain_code(problem: Problem) -> SetUps:
    if (make := problem.without_8_bits) is None:
        return {}
    return {EAGER: lambda: partial(_on_its_own_inputs, make().formula, make())}


def _on_its_own_inputs(function: Function, problem: Problem, *others: Tensor) -> Any:
    return function(*problem.inputs)


def expert_mlp(problem: Problem) -> SetUps:
    return _ONE_ROUTING | _plain_code(problem) | unquantised(problem)


def grouped_linear(problem: Problem) -> SetUps:
    def torchs_product() -> Function:
        if not serves("grouped-mm", problem):
            raise Absent("has no kernel for this device, dtype or width")
        ends = problem.arguments["ends"].to(problem.inputs[0].device, torch.int32)
        return lambda x, weight: F.grouped_mm(x, weight.mT, offs=ends)

    return expert_mlp(problem) | ({} if problem.without_8_bits else {"grouped-mm": torchs_product})


def quantized_linear(problem: Problem) -> SetUps:
    def torchao() -> Function:
        """It quantises x itself."""
        assert problem.without_8_bits is not None
        quantization = installed("torchao.quantization", problem.inputs[0])
        x, weight, *bias = problem.without_8_bits().inputs
        layer = torch.nn.Sequential(torch.nn.Linear(x.shape[-1], len(weight), False, x.device, x.dtype))
        layer.get_parameter("0.weight").data.copy_(weight)
        if problem.arguments["x"].values.dtype is torch.int8:
            config = quantization.Int8DynamicActivationInt8WeightConfig()
        else:
            config = quantization.Float8DynamicActivationFloat8WeightConfig(granularity=quantization.PerRow())
        quantization.quantize_(layer, config)
        return torch.compile(lambda first: layer(x) + first if bias else layer(x), dynamic=False)

    return _plain_code(problem) | {"torchao": torchao}
