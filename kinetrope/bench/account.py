"""Where a whole model's step goes: to matrix products, to attention, or to the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

import kinetrope
from kinetrope import _torch
from kinetrope.bench.peers import Absent
from kinetrope.bench.problem import Benchmark, benchmark_of
from kinetrope.bench.timing import Timed, input_sets
from kinetrope.kernels.activation.call import LinearGeluCall
from kinetrope.kernels.attention.call import AttentionCall, DenseCall, RingCall, VarlenCall
from kinetrope.kernels.experts.call import ExpertCall, GroupedCall, RouterCall
from kinetrope.kernels.quantize.call import QuantizedLinearCall
from kinetrope.runtime import TRITON, Plan, Request, Routing, Target, recording, targeting, watching
from kinetrope.verify.problem import Filler, Workload, bytes_of, tensors_in

PRODUCTS, ATTENTION, REST, UNTIL_FRAMES = "products", "attention", "the rest", "control to frame"
UNCOUNTABLE = "chooses its steps by the values that it finds"

# By the class of a call of ours, or by torch's function.
_PARTS: dict[object, str] = {
    **dict.fromkeys((DenseCall, VarlenCall, RingCall, F.scaled_dot_product_attention), ATTENTION),
    **dict.fromkeys((ExpertCall, GroupedCall, LinearGeluCall, QuantizedLinearCall, RouterCall), PRODUCTS),
    **dict.fromkeys((F.linear, F.conv2d, F.conv3d, torch.addmm, torch.bmm, torch.matmul, Tensor.matmul), PRODUCTS),
}
_OF_A_RING = ("ring_", "key_scales", "value_scales", "key_offsets")
_KEEP_LAYOUT = (torch.ops.aten.convolution.default, torch.ops.aten.upsample_bilinear2d.default)  # on a GPU, not on meta


@dataclass
class Tally:
    launches: int = 0
    bytes: int = 0  # of every launch's tensors, whether a cache holds them or not
    flops: int = 0

    def add(self, launches: int, moved: int, flops: int) -> None:
        self.launches, self.bytes, self.flops = self.launches + launches, self.bytes + moved, self.flops + flops


def count_parts(workload: Workload, dtype: torch.dtype, target: Target) -> dict[str, Tally]:
    """What one step would ask of this GPU. It runs on meta tensors, so it takes rings as full and experts as distinct.

    Each of torch's operators that computes something is one launch, though its library may choose to make two.
    """
    with kinetrope.backend(TRITON), torch.no_grad(), targeting(target):
        problem = benchmark_of(workload.build(Filler(torch.device("meta"), dtype)))
        if problem.once:
            raise Absent(UNCOUNTABLE)
        counts = {part: Tally() for part in (PRODUCTS, ATTENTION, REST)}

        def count_kernels(routing: Routing, plan: Plan) -> Plan:
            op, request, chosen = routing

            def run(call: Any) -> list[Tensor]:
                launched.clear()
                outputs = op.plan(chosen.route, Request(call, request.x, ()))(call)
                moved, flops = _work_of(call)
                counts[_PARTS.get(type(call), REST)].add(len(launched), moved + bytes_of(*outputs), flops)
                return outputs

            return run if chosen.route.name == TRITON else plan  # whose operators are counted below

        def count_sdpa(function: object, given: list[Any], run: Timed) -> Any:
            """As one launch. On meta tensors torch would spell it out."""
            if function is not F.scaled_dot_product_attention:
                return run()
            q, k, v, *_ = tensors_in(given)
            counts[ATTENTION].add(1, bytes_of(q, k, v, q), 4 * q.numel() * k.shape[-2])
            return torch.empty_like(q)

        with recording() as launched, watching(Routing, count_kernels), _Counting(counts), _Intercepting(count_sdpa):
            problem.op(*problem.inputs)
    return counts


def _work_of(call: Any) -> tuple[int, int]:
    """The bytes that one of our ops reads, and its FLOPs."""
    moved = bytes_of([value for name, value in vars(call).items() if not name.startswith(_OF_A_RING)])
    if isinstance(call, RingCall):
        past = call.longest[1] - call.k.shape[1]
        moved += 2 * len(call.q) * bytes_of(*(x[0, :, :past] for x in (call.ring_k, call.key_scales) if x is not None))
    if isinstance(call, AttentionCall):
        return moved, 4 * call.q.numel() * call.longest[1]
    if isinstance(call, ExpertCall):
        pairs, expert = call.chosen.numel(), (call.gate_up[0], call.down[0])
        return moved - max(len(call.down) - pairs, 0) * bytes_of(*expert), 2 * pairs * sum(map(torch.numel, expert))
    if isinstance(call, GroupedCall | QuantizedLinearCall | RouterCall):
        return moved, 2 * call.x.numel() * call.weight.shape[-2]
    return moved, 0


class _Counting(_torch.DispatchMode):
    def __init__(self, counts: dict[str, Tally]) -> None:
        from torch.utils.flop_counter import flop_registry  # whose import logs a warning where Triton is missing

        super().__init__()
        aten = torch.ops.aten
        self._counts, self._formulas = counts, flop_registry | {aten._addmm_activation: flop_registry[aten.addmm]}

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operator(*arguments, **(options or {}))
        if operator in _KEEP_LAYOUT and arguments[0].dim() == 4 and arguments[0].stride(1) == 1:
            result = torch.empty_like(result, memory_format=torch.channels_last)
        name, tensors = operator.overloadpacket.__name__, list(tensors_in(arguments, result))
        if not (operator.is_view or "view" in name or "empty" in name) and any(x.is_meta for x in tensors):
            formula = self._formulas.get(operator.overloadpacket)
            flops = 0 if formula is None else formula(*arguments, **(options or {}), out_val=result)
            # These touch only some rows of their first argument.
            moved = 2 * bytes_of(arguments[1:]) if name == "index_put_" else bytes_of(tensors)
            moved = 2 * bytes_of(result) if name in ("embedding", "index") else moved
            self._counts[PRODUCTS if flops else REST].add(1, moved, flops)
        return result


class _Intercepting(TorchFunctionMode):
    """Leaves each call of a function of torch's to a hook, which takes the function, its arguments and the call."""

    def __init__(self, hook: Callable[[object, list[Any], Timed], Any]) -> None:
        super().__init__()
        self._hook = hook

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        return self._hook(function, [*arguments, *options.values()], partial(function, *arguments, **options))


def replays(problem: Benchmark, device: torch.device) -> dict[str, Timed]:
    """Functions that repeat only a step's products, or only its attention, to be timed beside the whole."""
    steps: dict[str, list[Timed]] = {}
    kept: dict[object, list[Timed]] = {}
    inside = False

    def note(kind: object, given: list[Any], run: Timed, plan: Plan | None = None) -> Any:
        nonlocal inside
        if inside:  # torch's functions within one of our ops
            return run()
        if (part := _PARTS.get(kind)) is not None:
            # Keeping every call would keep every activation. Only enough are kept that no weight stays in L2.
            alike = kept.setdefault((kind, plan, *((x.shape, x.stride()) for x in tensors_in(given))), [])
            alike.append(run if len(alike) < input_sets(bytes_of(given), device) else alike.pop(0))
            steps.setdefault(part, []).append(alike[-1])
        inside = True
        try:
            return run()
        finally:
            inside = False

    def noting(routing: Routing, plan: Plan) -> Plan:
        return lambda call: note(type(call), list(vars(call).values()), partial(plan, call), plan)

    with watching(Routing, noting), _Intercepting(note):
        problem.op(*problem.inputs)
    found: dict[str, Timed] = {part: partial(_run_each, calls) for part, calls in steps.items()}
    if problem.until_frames is not None:
        found[UNTIL_FRAMES] = partial(problem.until_frames, *problem.inputs)
    return found


def _run_each(calls: list[Timed]) -> None:
    for call in calls:
        call()
