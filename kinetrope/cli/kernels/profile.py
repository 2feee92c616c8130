"""`kinetrope profile`."""

from pathlib import Path
from typing import Annotated

import typer

from kinetrope._files import check_writable
from kinetrope.cli import options
from kinetrope.cli.display import duration, print_table, say, track


def profile(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A folder, or a hub name such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers."),
    ],
    tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=2**20, help="That a block sees; by default 1024, but more for a DiT on a GPU."
        ),
    ] = None,
    text_tokens: Annotated[int, typer.Option(metavar="N", min=2, max=2**16, help="Of a DiT's prompt.")] = 512,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the model's calls here, for --cases.")] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    force: options.Force = False,
) -> None:
    """Measure what patch would save on a model. Only its config is downloaded."""
    if out is not None:
        check_writable(out, force)
    from kinetrope._checks import choose_device
    from kinetrope.bench import profile as profiler
    from kinetrope.bench.measure import measure
    from kinetrope.bench.results import Results
    from kinetrope.cli.kernels.bench_report import print_failures, print_totals
    from kinetrope.verify.machine import describe
    from kinetrope.verify.problem import Filler
    from kinetrope.verify.recording import Calls, cases_of

    where = choose_device(device)
    precision = options.choose_dtype(dtype, where)
    network, calls, results = profiler.build_without_weights(model, revision), Calls(), Results(describe(where))
    timed = [
        (blocks, profiler.run_block(blocks, text_tokens, Filler(where, precision), calls))
        for blocks in track(profiler.find_blocks(network, tokens, where), lambda blocks: blocks.name)
    ]
    if out is not None:
        calls.save(out, overwrite=force)
    cases = cases_of(calls)
    for case in track(cases, str):
        results.add(measure(case, case.dtype or precision, where, ()))

    say(f"{results.machine}\n{type(network).__name__}, from its config, with random weights in {str(precision)[6:]}.\n")
    saved = print_totals(results, cases)
    rows = [
        [blocks.name, str(blocks.count), str(blocks.tokens), *(duration(timing.median_us) for timing in times.values())]
        for blocks, times in timed
    ]
    whole = sum(blocks.count * times["stock"].median_us for blocks, times in timed)
    say(f"That is {saved / whole:.0%} of the {duration(whole)} that the stock blocks take. Timed whole:\n")
    print_table(("block", "in the model", "tokens", "stock", "patched"), rows, text_columns=1)
    say(f"\n{profiler.verdict(timed)}")
    say("The share falls as attention grows, so pass the --tokens that you run.")
    print_failures(results)
    raise typer.Exit(1 if any(case.failure for case in results.cases) else 0)
