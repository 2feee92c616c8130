"""`kinetrope profile`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kinetrope._files import check_writable
from kinetrope.cli import options
from kinetrope.cli.display import duration, print_table, say, track
from kinetrope.cli.options import flag, number, option


def profile(
    model: Annotated[str, options.hub_model("Wan-AI/Wan2.1-T2V-1.3B-Diffusers")],
    tokens: Annotated[int | None, number("That a block sees; by default 1024, but more on a GPU.", max=2**20)] = None,
    text_tokens: Annotated[int, number("Of a DiT's prompt.", min=2, max=2**16)] = 512,
    quant: options.Quant = None,
    attention: Annotated[str | None, option("BITS", "int8: take attention's scores from 8-bit products.")] = None,
    compiles: Annotated[bool, flag("--compile/--no-compile", "Time the stock block under torch.compile too.")] = True,
    out: Annotated[Path | None, option("FILE", "Save the model's calls here, for --cases.")] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    force: options.Force = False,
) -> None:
    """Measure what patch would save on a model. Only its config is downloaded."""
    if out is not None:
        check_writable(out, force)
    from kinetrope._checks import check_choice, choose_device
    from kinetrope.bench import profile as profiler
    from kinetrope.bench.measure import measure
    from kinetrope.bench.results import Results
    from kinetrope.cli.kernels.bench_report import print_failures, print_totals
    from kinetrope.verify.machine import describe
    from kinetrope.verify.problem import Filler
    from kinetrope.verify.recording import Calls, cases_of

    where = choose_device(device)
    precision = options.choose_dtype(dtype, where)
    options.choose_storage(quant, None, where, precision)
    check_choice("--attention", attention, (None, "int8"))
    network, calls, results = profiler.build_without_weights(model, revision), Calls(), Results(describe(where))
    found = track(profiler.find_blocks(network, tokens, where), lambda blocks: blocks.name)
    run = partial(profiler.run_block, quant=quant, attention=attention)
    timed = [(blocks, run(blocks, text_tokens, Filler(where, precision), calls, compiles)) for blocks in found]
    if out is not None:
        calls.save(out, overwrite=force)
    cases = cases_of(calls)
    for case in track(cases, str):
        results.add(measure(case, case.dtype or precision, where, ()))

    say(f"{results.machine}\n{type(network).__name__}, from its config, with random weights in {str(precision)[6:]}.\n")
    saved = print_totals(results, cases)
    cells = [[f"{duration(x.timing.median_us)} ({x.error:.1%})" for x in forms.values()] for _, forms in timed]
    rows = [[x.name, str(x.count), str(x.tokens), *row] for (x, _), row in zip(timed, cells, strict=True)]
    whole = sum(blocks.count * forms[profiler.STOCK].timing.median_us for blocks, forms in timed)
    say(f"That is {saved / whole:.0%} of the {duration(whole)} that the stock blocks take. Timed whole:\n")
    print_table(("block", "in the model", "tokens", *timed[0][1]), rows, text_columns=1)
    say("\nIn brackets is each one's error, relative to what the stock block adds to its inputs.")
    say("\n".join(profiler.verdict(timed, form) for form in timed[0][1] if form.startswith(profiler.PATCHED)))
    say("The share falls as attention grows, so pass the --tokens that you run.")
    print_failures(results)
    raise typer.Exit(1 if any(case.failure for case in results.cases) else 0)
