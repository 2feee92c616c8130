"""The peers of the ops that stream rows: RoPE, the norms, and whatever quantises."""

import torch
from torch import Tensor

from kinetrope.bench.peers import COMPILE, EAGER, Absent, SetUps, installed
from kinetrope.ops.quantize import formula as eight_bits
from kinetrope.ops.rope.formula import normalised
from kinetrope.verify.accuracy import Function, outputs_of
from kinetrope.verify.problem import Problem


def rotate_in_float64(x: Tensor, turns: Tensor) -> Tensor:
    """As Wan's descendants do, with `turns` in complex128."""
    return torch.view_as_real(torch.view_as_complex(x.double().unflatten(-1, (-1, 2))) * turns).flatten(-2).to(x.dtype)


def rope(problem: Problem) -> SetUps:
    call, q = problem.arguments, problem.inputs[0]
    cos, sin, interleaved = call["cos"], call["sin"], call.get("interleaved", False)
    names = [name for name, x in call.items() if isinstance(x, Tensor) and name not in ("cos", "sin")]

    def sides(*inputs: Tensor) -> list[Tensor]:
        return normalised(**dict(call, **dict(zip(names, inputs, strict=True))))

    def flash_attn() -> Function:
        rotary = installed("flash_attn.layers.rotary", q)
        if q.dim() < 4 or cos.shape[:-1].numel() > q.shape[1]:
            raise Absent("takes one table for the batch")
        tables = [table.flatten(0, -2).to(q.dtype) for table in (cos, sin)]
        return lambda *inputs: [rotary.apply_rotary_emb(x, *tables, interleaved) for x in sides(*inputs)]

    def liger() -> Function:
        rope = installed("liger_kernel.transformers.rope", q)
        if interleaved or 2 * cos.shape[-1] != q.shape[-1]:
            raise Absent("rotates only whole heads, in halves")
        tables = [torch.cat([table, table], -1).to(q.dtype) for table in (cos, sin)]

        def rotate_copies(*inputs: Tensor) -> list[Tensor]:
            # It overwrites contiguous inputs and copies the others, so it gets its one copy here.
            copies = [x.clone(memory_format=torch.contiguous_format).transpose(1, 2) for x in sides(*inputs)]
            return [x.transpose(1, 2) for x in rope.liger_rotary_pos_emb(*copies, *tables)]

        return rotate_copies

    found: SetUps = {"flash-attn": flash_attn, "liger": liger}
    if getattr(problem.workload, "eager_float64", False) and interleaved and 2 * cos.shape[-1] == q.shape[-1]:
        turns = torch.complex(cos.double(), sin.double())[:, :, None]
        found[EAGER] = lambda: lambda *inputs: [rotate_in_float64(x, turns) for x in sides(*inputs)]
        found[COMPILE] = lambda: torch.compile(problem.formula, dynamic=False)
    return found


def adaln(problem: Problem) -> SetUps:
    call, eps = problem.arguments, problem.arguments.get("eps", 1e-6)

    def liger() -> Function:
        functional = installed("liger_kernel.transformers.functional", call["x"])
        if call.keys() - {"eps"} == {"x", "norm", "weight"}:
            return lambda x, weight: functional.liger_rms_norm(x, weight, eps)
        if call.keys() - {"eps"} == {"x", "weight", "bias"}:
            return lambda x, weight, bias: functional.liger_layer_norm(x, weight, bias, eps)
        raise Absent("is timed for plain norms only")

    return quantize(problem) or {"liger": liger}


def quantize(problem: Problem) -> SetUps:
    """For any op that may quantise its last result."""
    if problem.without_8_bits is None:
        return {}
    formula, dtype = problem.without_8_bits().formula, problem.arguments.get("quantize") or problem.arguments["dtype"]

    def eager(*inputs: Tensor) -> list[Tensor]:
        *others, y = outputs_of(formula(*inputs))
        return [*others, *eight_bits.quantize(y, dtype)]

    return {EAGER: lambda: eager}


gated_residual = residual_adaln = adaln
activation = quantize
