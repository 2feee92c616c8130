"""The peers that ops have of their own, each in a function of the op's name."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kinetrope.bench.peers import COMPILE, EAGER, UNQUANTISED, Absent, SetUps, absent, installed, need_gpu
from kinetrope.kernels.quantize.call import bits_of
from kinetrope.ops.attention.formula import Visibility, block_causal, block_causal_rule
from kinetrope.ops.quantize import formula as eight_bits
from kinetrope.ops.rope.formula import normalised
from kinetrope.runtime import TWIN
from kinetrope.runtime.context import backend
from kinetrope.verify.accuracy import Function, outputs_of
from kinetrope.verify.problem import Problem
from kinetrope.verify.survey import serves


def attention(problem: Problem) -> SetUps:
    call, (q, k, _) = problem.arguments, problem.inputs
    if call.keys() & {"softcap", "return_lse"}:
        return _the_twin(problem)
    block, sizes = call.get("causal_block"), (q.shape[1], k.shape[1])
    window = {name: call[name] for name in ("window", "sink", "lookahead") if name in call}
    is_causal = block == 1 and sizes[0] == sizes[1] and not window and "key_mask" not in call
    mask = None if block is None or is_causal else block_causal(*sizes, block, q.device, **window)
    if "key_mask" in call:
        mask = call["key_mask"][:, None, None] if mask is None else mask & call["key_mask"][:, None, None]
    found = _on_sdpa(partial(sdpa, mask=mask, is_causal=is_causal, scale=call.get("scale")), q) | _in_8_bits(problem)
    if call.keys() & {"key_mask", "scale", "lookahead"}:
        return found
    found["flex"] = lambda: _flex(q, sizes[1], block_causal_rule(*sizes, 0, block, **window))
    return found | {"flash-attn": lambda: _flash_attn(q, block, **window)}


def varlen_attention(problem: Problem) -> SetUps:
    call, q = problem.arguments, problem.inputs[0]
    lengths, longest = call["cu_seqlens"].diff().tolist(), call["max_seqlen"]
    if call.keys() - {"q", "k", "v", "cu_seqlens", "max_seqlen"} or {sum(lengths)} != set(map(len, problem.inputs)):
        return _the_twin(problem)
    cu_seqlens = call["cu_seqlens"].to(q.device, torch.int32)

    def span_by_span(*qkv: Tensor) -> Tensor:
        spans = zip(*(x[None].split(lengths, 1) for x in qkv), strict=True)
        return torch.cat([sdpa(*span) for span in spans], 1)[0]

    def packed(module: str, name: str) -> Function:
        attend = getattr(installed(module, q, name), name)
        return lambda q, k, v: attend(q, k, v, cu_seqlens, cu_seqlens, longest, longest)

    def masked() -> Function:
        span = torch.searchsorted(cu_seqlens.long(), torch.arange(len(q), device=q.device), right=True)
        attend = _flex(q[None], len(q), lambda query, key: span[query] == span[key])
        return lambda q, k, v: attend(q[None], k[None], v[None])[0]

    return _on_sdpa(span_by_span, q) | {
        "varlen": partial(packed, "torch.nn.attention.varlen", "varlen_attn"),
        "flex": masked,
        "flash-attn": partial(packed, "flash_attn", "flash_attn_varlen_func"),
    }


def ring_attention(problem: Problem) -> SetUps:
    sizes, ring, (q, k, v) = problem.workload, problem.arguments["ring"], problem.inputs
    past_k, past_v = ring.history[:, :, sizes.visible].flatten(2, 3)
    if turned := problem.arguments.get("sink_q"):  # the peers are given sinks that have been moved
        sinks = past_k[:, : sizes.sink * sizes.frame_tokens]
        sinks.copy_(turned(sinks))
    past, queries, block = past_k.shape[1], sizes.queries, sizes.causal_block
    mask = None if block is None else block_causal(queries, queries, block, q.device, past)

    def joined(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([past_k, k], 1), torch.cat([past_v, v], 1)

    def in_place(attend: Function) -> Function:
        """As Waypoint's engine has it: a cache that is never copied, whose last rows take this call's keys."""
        caches = [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in joined(k, v)]

        def write_and_attend(q: Tensor, *kv: Tensor) -> Any:
            held = [cache.detach() for cache in caches] if q.requires_grad else caches
            for cache, new in zip(held, kv, strict=True):
                cache[:, past:] = new
            return attend(q, *held)

        return write_and_attend

    whole = _on_sdpa(partial(sdpa, mask=mask), q)
    found = _on_sdpa(lambda q, k, v: sdpa(q, *joined(k, v), mask=mask), q) | {
        "cudnn-in-place": lambda: in_place(whole["sdpa-cudnn"]()),
        "flash-in-place": lambda: in_place(whole["sdpa-flash"]()),
        "flex": lambda: in_place(_flex(q, past + queries, block_causal_rule(queries, queries, past, block))),
        "flash-attn": lambda: in_place(_flash_attn(q, block)),
    }
    return found | _in_8_bits(problem, in_place)


def ring_append(problem: Problem) -> SetUps:
    sizes, ring = problem.workload, problem.arguments["self"]
    cache, kept = ring.history[:, :, ring.visible(sizes.frame_tokens)].flatten(2, 3), sizes.window * sizes.frame_tokens

    def concatenate_and_slice(*kv: Tensor) -> list[Tensor]:
        return [torch.cat([old, new], 1)[:, -kept:] for old, new in zip(cache, kv, strict=True)]

    return {EAGER: lambda: concatenate_and_slice} | without_8_bits(problem, UNQUANTISED)


def _in_8_bits(problem: Problem, wrap: Callable[[Function], Function] = lambda attend: attend) -> SetUps:
    def sage() -> Function:
        if problem.arguments.keys() & {"key_mask", "causal_block", "scale"}:
            raise Absent("is given no masks and no scale")
        return wrap(partial(installed("sageattention", problem.inputs[0]).sageattn, tensor_layout="NHD"))

    return {} if problem.without_8_bits is None else {"sage": sage} | without_8_bits(problem, UNQUANTISED)


def _the_twin(problem: Problem) -> SetUps:
    """For options that SDPA lacks. The formula would take far longer than any model's own code."""
    return {EAGER: lambda: backend(TWIN)(problem.op)}


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
    """SDPA on [B,S,H,D], as a model calls it."""
    return _heads_first(F.scaled_dot_product_attention, q, k, v, attn_mask=mask, **options)


def _heads_first(attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    grouped = q.shape[2] != k.shape[2]
    out = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), enable_gqa=grouped, **options)
    return out.transpose(1, 2)


def _on_sdpa(eager: Function, q: Tensor) -> SetUps:
    def set_up(back_end: SDPBackend) -> Function:
        if back_end is SDPBackend.CUDNN_ATTENTION:
            need_gpu(q)
        return sdpa_kernel(back_end)(eager)

    back_ends = {"sdpa-cudnn": SDPBackend.CUDNN_ATTENTION, "sdpa-flash": SDPBackend.FLASH_ATTENTION}
    return {EAGER: lambda: eager} | {name: partial(set_up, back_end) for name, back_end in back_ends.items()}


def _flash_attn(q: Tensor, causal_block: int | None, window: int = 0, sink: int = 0) -> Callable[..., Tensor]:
    attend = installed("flash_attn", q, "flash_attn_func").flash_attn_func
    if causal_block not in (None, 1) or sink:
        raise Absent("has no block-causal mask, and no sinks")
    return partial(attend, causal=causal_block == 1, window_size=(window - 1, -1))


def _flex(q: Tensor, keys: int, sees: Visibility) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, query, key: sees(query, key), None, None, q.shape[1], keys, device=q.device)
    return partial(_heads_first, torch.compile(flex_attention, dynamic=False, fullgraph=True), block_mask=mask)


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
