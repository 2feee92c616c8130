"""Compiling launches for a GPU that need not be here, and reading what the compiler made of them."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from tempfile import NamedTemporaryFile
from typing import Any

import torch
import triton
from torch import Tensor

from kinetrope.runtime.context import targeting, watching
from kinetrope.runtime.launch import Launch, Runner
from kinetrope.runtime.offline import harness
from kinetrope.runtime.targets import Target
from kinetrope.runtime.tiles import wave_fill

Code = list[tuple[int, str]]  # each instruction's address and text

# For each tile of scores.
_FORWARD = ("attention_kernel", "attention_hopper_kernel")
_PRODUCTS = {**dict.fromkeys(_FORWARD, 2), "attention_q_gradient_kernel": 3, "attention_kv_gradient_kernel": 4}
# H, I and Q are for 16-bit floats, INT8 and FP8. On sm_120 only FP8's scaled form, .SF, runs at full rate.
_PRODUCT = r"\b(?:UTC[HIQ]MMA|[HIQ]G?MMA(?:\.SF)?)"
_AMD_BITS = {"byte": 8, "short": 16, "dword": 32, "dwordx2": 64, "dwordx3": 96, "dwordx4": 128}


@dataclass(frozen=True)
class Compiled:
    launch: Launch
    binary: Any  # Triton's CompiledKernel
    tensors: dict[str, torch.dtype]
    target: Target


@dataclass(frozen=True)
class MainLoop:
    """Attention's loop over whole tiles of keys, as one thread runs it."""

    instructions: int
    masked: bool
    serialised: bool  # it waits for each wgmma, instead of for each product
    padding: float | None  # matrix work done ÷ needed − 1, where the instructions give their shapes
    overlapped: float  # the share of its exponentials that are issued between a wgmma and the wait for it
    shuffles: int
    spills: int  # its loads and stores of local memory


@dataclass(frozen=True)
class Report:
    kernel: str
    programs: int
    warps: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    load_bits: tuple[int, ...]  # the widths of global accesses, leaving out those of integer indices where that shows
    store_bits: tuple[int, ...]
    tensor_core: str | None
    pipelined: bool
    main_loop: MainLoop | None = None
    instructions: int | None = None  # of one thread's longest way through, if the kernel has no loop
    resident: int | None = None  # how many programs fit an SM at once
    wave_fill: float | None = None  # of attention: the share of the SMs' places that is busy, while any is
    traded_registers: tuple[int, ...] = ()  # the counts that its warps change to, if they have different jobs


@contextmanager
def compiling(target: Target) -> Iterator[list[Compiled]]:
    """Compile this thread's launches, ours or not, for `target` instead of running them. Meta tensors serve."""
    compiled: list[Compiled] = []

    def compile_instead(launch: Launch, run: Runner) -> Runner:
        def compile_launch(*tensors: Tensor | None) -> None:
            dtypes = {name: tensor.dtype for name, tensor in launch.named(tensors).items()}
            with harness.absent_gpu(target):
                compiled.append(Compiled(launch, launch.compile(tensors), dtypes, target))

        return compile_launch

    def compile_anothers(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any], compile_for: Any) -> None:
        dtypes = {name: x.dtype for name, x in arguments.items() if isinstance(x, Tensor)}
        compiled.append(Compiled(Launch(kernel, prod(grid), {}), compile_for(target), dtypes, target))

    with targeting(target), watching(Launch, compile_instead), harness.catching_launches(compile_anothers):
        yield compiled


def read(compiled: Compiled) -> Report:
    launch, binary = compiled.launch, compiled.binary
    details = _read_amd(binary.asm["amdgcn"]) if "amdgcn" in binary.asm else _read_nvidia(compiled)
    warps, shared_bytes = binary.metadata.num_warps, binary.metadata.shared
    return Report(launch.name, launch.programs, warps, shared_bytes=shared_bytes, **details)


def _read_nvidia(compiled: Compiled) -> dict[str, Any]:
    with NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.binary.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        sass = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = compiled.binary.asm["ptx"]
    copies = {8 * int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\.shared\.global \[.*?\], \[.*?\], (\w+)", ptx)}
    # Triton packs 16-bit data into vectors of 32-bit words, so a lone 64-bit word is an index.
    index_words = {"64", "32"} if torch.int32 in compiled.tensors.values() else {"64"}

    def widths(verb: str) -> set[int]:
        accesses = re.findall(rf"\b{verb}\.global[.\w:]*?(?:\.v(\d))?\.[bufs](\d+)\s", ptx)
        return {int(count or 1) * int(word) for count, word in accesses if count or word not in index_words}

    code = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    launch, registers = compiled.launch, _number(r"REG:(\d+)", sass)
    resident = compiled.target.resident(compiled.binary.metadata.num_warps, registers, compiled.binary.metadata.shared)
    return {
        "registers": registers,
        "traded_registers": tuple(sorted({int(count, 0) for count in re.findall(r"USETMAXREG[^;]* (0x\w+)", sass)})),
        "instructions": _longest_path(code),
        "resident": resident,
        "wave_fill": _wave_fill(launch, "cu_seqlens_q" in compiled.tensors, resident * compiled.target.processors),
        "spilled_bytes": _number(r"STACK:(\d+)", sass),
        "load_bits": tuple(sorted(widths("ld") | copies)),
        "store_bits": tuple(sorted(widths("st"))),
        "tensor_core": "+".join(sorted(set(re.findall(_PRODUCT, sass)))) or None,
        "pipelined": "LDGSTS" in sass or "UTMALDG" in sass,
        "main_loop": _main_loop(code, launch) if launch.arguments and launch.name in _PRODUCTS else None,
    }


def _wave_fill(launch: Launch, packed: bool, places: int) -> float | None:
    if launch.name not in _FORWARD or not launch.arguments or not places:
        return None
    samples = 1 if packed else launch.arguments["samples"]
    whole, splits = (launch.arguments["whole"] or 0) * samples, launch.arguments["splits"]
    return wave_fill(whole, (launch.programs - whole) // splits, splits, places)


def _branch_target(text: str) -> int | None:
    branch = re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)
    return None if branch is None else int(branch[1], 16)


def _longest_path(code: Code) -> int | None:
    """It does not enter calls, which are the slow paths of divisions."""
    before = {code[0][0]: 0}  # the most instructions that come before each one that is reached
    longest = 0
    for (address, text), (following, _) in pairwise(code):
        if address not in before:
            continue
        count, target, is_exit = before[address] + 1, _branch_target(text), "EXIT" in text
        if target is not None and target <= address:
            return None
        longest = max(longest, count * is_exit)
        falls_through = text.startswith("@") or "P" in text.partition("0x")[0] or not (is_exit or target)
        for place in filter(None, (target, following * falls_through)):
            before[place] = max(before.get(place, 0), count)
    return longest


def _overlapped(lines: list[str]) -> float:
    running, is_open, during = 0, False, []  # it counts groups of wgmma, of which a wait may leave some running
    for line in 2 * lines:  # the second time round counts, since a wgmma may run on from the loop's end
        if "GMMA" in line:
            running, is_open = running + (not is_open), "gsb0" not in line
        if wait := re.search(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", line):
            running = min(running, int(wait[1], 0))
        during += [running > 0] * ("MUFU.EX2" in line)
    return sum(during[len(during) // 2 :]) / max(len(during) // 2, 1)


def _product_loops(code: Code) -> Iterator[list[str]]:
    """The innermost loops that multiply matrices, in the order in which they close."""
    end = -1
    for address, text in code:
        start = _branch_target(text)
        if start is not None and end < start < address:
            lines = [line for place, line in code if start <= place <= address]
            if any(re.search(_PRODUCT, line) for line in lines):
                end = address
                yield lines


def _main_loop(code: Code, launch: Launch) -> MainLoop | None:
    """In the general kernel it is the first, and the masked one comes after it. The Hopper kernel has one for each of
    two warpgroups, each after any masked one, and the longer is taken."""
    loops, form, pieces = list(_product_loops(code)), launch.arguments["FORM"], launch.arguments["PIECES"]
    if not loops:
        return None
    lines, warps = loops[0], launch.warps
    if launch.registers is not None:
        each = 1 if launch.arguments["slots"] is None else 2
        lines, warps = max(loops[each - 1], loops[2 * each - 1], key=len), 2 * launch.warps
    body, products = "\n".join(lines), _PRODUCTS[launch.name]
    shapes = re.findall(r"GMMA\.(\d+)x(\d+)x(\d+)", body)
    work = sum(int(m) * int(n) * int(k) for m, n, k in shapes) * (warps // 4)
    scores_per_thread = form.queries * form.keys // (32 * warps)
    return MainLoop(
        instructions=len(lines),
        masked=body.count("FSEL") >= scores_per_thread // 2,  # a mask selects every score
        serialised=bool(shapes) and body.count("WARPGROUP.DEPBAR") > products * len(pieces),
        padding=work / (products * form.queries * form.keys * form.head_dim) - 1 if shapes else None,
        overlapped=_overlapped(lines),
        shuffles=body.count("SHFL"),
        spills=len(re.findall(r"\b(?:LDL|STL)\b", body)),
    )


def _read_amd(assembly: str) -> dict[str, Any]:
    def widths(verb: str) -> tuple[int, ...]:
        sizes = re.findall(rf"(?:global|buffer)_{verb}_[us]?(byte|short|dword(?:x\d)?)", assembly)
        return tuple(sorted({_AMD_BITS[size] for size in sizes}))

    return {
        "registers": _number(r"\.vgpr_count:\s+(\d+)", assembly),
        "spilled_bytes": 4 * _number(r"\.vgpr_spill_count:\s+(\d+)", assembly),
        "load_bits": widths("load"),
        "store_bits": widths("store"),
        "tensor_core": "MFMA" if "v_mfma" in assembly else None,
        "pipelined": bool(re.search(r"_load_\w+ .* lds\b|global_load_lds", assembly)),
    }


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])
