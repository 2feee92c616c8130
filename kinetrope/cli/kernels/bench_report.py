"""Printing benchmark results."""

from collections.abc import Sequence
from statistics import geometric_mean

import torch

from kinetrope.bench.account import ATTENTION, PRODUCTS, REST, UNTIL_FRAMES
from kinetrope.bench.peers import COMPILE, EAGER, PEERS
from kinetrope.bench.results import CaseResult, Results
from kinetrope.cli.display import duration, print_records, print_table, say, size
from kinetrope.runtime.routes import numba_obstacle
from kinetrope.verify.cases import Case
from kinetrope.verify.check import dtype_name
from kinetrope.verify.machine import describe


def print_results(results: Results, summary: bool = False) -> None:
    say(results.machine)
    if not results.machine.gpu and (obstacle := numba_obstacle()):
        say(f"The CPU kernels cannot run, so these are the times of plain PyTorch twins. {obstacle}")
    (_print_summary if summary else _print_cases)(results)
    print_failures(results)


def print_failures(results: Results) -> None:
    for case in results.cases:
        if case.failure:
            say(f"FAILED: {case.id}, {case.dtype}: {case.failure}")


def print_totals(results: Results, cases: Sequence[Case]) -> float:
    """For recorded calls, each as often as it was made. Returns the microseconds saved."""
    counts = {case.id: case.count for case in cases}
    timed = [case for case in results.timed if case.id in counts and EAGER in case.timings]
    if len({case.id for case in timed}) < len(timed):  # each was timed in several dtypes, or with several functions
        timed = [case for case in timed if (case.dtype, case.subject) == (timed[0].dtype, timed[0].subject)]
        say(f"In {timed[0].dtype}" + f", with {timed[0].function}" * bool(timed[0].function) + ":")
    rows, ours, plain = [], 0.0, 0.0
    for case in timed:
        our_us, plain_us = (counts[case.id] * case.timings[name].median_us for name in (case.subject, EAGER))
        ours, plain = ours + our_us, plain + plain_us
        rows.append([case.op, case.shape, str(counts[case.id]), duration(our_us), duration(plain_us)])
    print_table(
        ("op", "shape", "calls", next((case.function for case in timed), None) or "ours", "plain PyTorch"),
        rows,
        text_columns=2,
    )
    change = f"{duration(plain - ours)} less" if ours <= plain else f"{duration(ours - plain)} more"
    left_out = f" This leaves out {len(counts) - len(timed)} cases that were not timed." * (len(timed) < len(counts))
    say(f"\nIn each forward the ops take {duration(ours)}, and the plain code {duration(plain)}: {change}.{left_out}")
    return plain - ours


def _print_summary(results: Results) -> None:
    say("The speed-up over each peer, as a geometric mean of the op's cases. --long shows every case.\n")
    peers = [peer for peer in results.peers if peer in (EAGER, COMPILE) or peer not in PEERS]
    rows = []
    for op in dict.fromkeys(case.function or case.op for case in results.timed):
        cases = [case for case in results.timed if (case.function or case.op) == op]
        ratios = [[ratio for case in cases if (ratio := case.speed_up(peer))] for peer in peers]
        rows.append([op, str(len(cases)), *(f"{geometric_mean(found):.2f}×" if found else "" for found in ratios)])
    print_table(
        ("function" if any(case.function for case in results.timed) else "op", "cases", *peers), rows, text_columns=1
    )


def _print_cases(results: Results) -> None:
    gpu = results.machine.gpu
    if gpu:
        say("Timing what auto takes: device time from CUDA graphs over rotating inputs, with host time apart.")
    else:
        say("No GPU in use: timing the CPU's routes, on smaller shapes. This says nothing about a GPU's speed.")
    say("Medians, ± half the range between the quartiles. Under each peer is the speed-up over it.\n")

    with_peaks = gpu or any(case.timing.peak_bytes for case in results.timed)
    theirs = any(case.function for case in results.timed)
    rows = [
        ({"function": case.subject} if theirs else {}) | _row(case, gpu, with_peaks, results.peers)
        for case in results.timed
    ]
    print_records(rows, text_columns=4 + gpu + theirs)
    say()
    _print_parts([case for case in results.timed if case.parts])
    for dtype, ceilings in {case.dtype: case.ceilings for case in results.timed}.items():
        if ceilings is not None:
            copy, product = f"{ceilings.gb_per_s:.0f} GB/s", f"{ceilings.tflop_per_s:.3g} TFLOP/s"
            say(f"Ceilings: a copy ran at {copy}, a {dtype} matrix product at {product}.")
    if not gpu and any(case.ceiling_share > 1 for case in results.timed):
        say("A case that fits in the CPU's cache can pass the copy, which does not.")
    for case in results.timed:
        if gpu and case.timing.host_us is None:
            say(f"{case.id} has a peer that no CUDA graph can hold: all its times are wall time, host included.")

    absences: dict[tuple[str, str], list[str]] = {}
    for case in results.cases:
        for peer, reason in case.absent.items():
            absences.setdefault((peer, reason), []).append(case.id)
    for (peer, reason), cases in sorted(absences.items()):
        say(f"Absent from {cases[0] if len(cases) == 1 else f'{len(cases)} cases'}: {peer}, {reason}.")


def _row(case: CaseResult, gpu: bool, with_peaks: bool, peers: list[str]) -> dict[str, str]:
    ours = case.timing
    row = {"op": case.op, "case": case.name, "dtype": case.dtype, "shape": case.shape}
    if gpu:
        row["route"] = case.route or ""
    row |= {"time": duration(ours.median_us), "±": f"{ours.spread / 2:.0%}"}
    bandwidth = f"{case.gb_per_s:.{1 if case.gb_per_s < 100 else 0}f} GB/s"
    row["rate"] = f"{case.tflop_per_s:.3g} TFLOP/s" if case.bound_by_compute else bandwidth
    row["ceiling"] = f"{case.ceiling_share:.0%}"
    if gpu:
        row["host"] = "" if ours.host_us is None else duration(ours.host_us)
    for heading, name in (("memory", case.subject), ("eager's", EAGER)) if with_peaks else ():
        peak = case.timings[name].peak_bytes if name in case.timings else None
        row[heading] = "" if peak is None else size(peak)
    for peer in peers:
        row[peer] = f"{ratio:.2f}×" if (ratio := case.speed_up(peer)) else "absent" * (peer in case.absent)
    return row


def _print_parts(cases: list[CaseResult]) -> None:
    rows = []
    for case in cases:
        whole, parts = case.timing.median_us, {name: t.median_us for name, t in (case.parts or {}).items()}
        times = [parts.get(part, 0.0) for part in (PRODUCTS, ATTENTION)]
        times.append(max(whole - sum(times), 0.0))
        shares = [f"{duration(time)} ({time / whole:.0%})" for time in times]
        rows.append([case.id, case.dtype, *shares, duration(parts[UNTIL_FRAMES]) if UNTIL_FRAMES in parts else ""])
    if rows:
        say("Where our time goes. Products and attention are timed alone, and the rest is what is left.\n")
        print_table(("case", "dtype", PRODUCTS, ATTENTION, REST, UNTIL_FRAMES), rows, text_columns=2)
        say()


def print_host_times(jobs: Sequence[tuple[Case, torch.dtype]], times: Sequence[float]) -> None:
    say(describe())
    say("Host time for one eager call at the real shape, with the driver's launch stubbed out. No kernel ran.\n")
    timed = zip(jobs, times, strict=True)
    rows = [[case.op, case.name, dtype_name(dtype), f"{time:.1f}"] for (case, dtype), time in timed]
    print_table(("op", "case", "dtype", "µs"), rows, text_columns=3)
    say(f"\nFrom {min(times):.1f} to {max(times):.1f} µs.")
