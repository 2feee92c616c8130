"""`kinetrope bench`."""

from itertools import product
from pathlib import Path
from typing import Annotated

import typer

from kinetrope._files import check_writable, write_atomically
from kinetrope.bench.peers import PEERS, choose_peers
from kinetrope.cli import options
from kinetrope.cli.display import as_markdown, track
from kinetrope.cli.options import flag, number, option

_PEER_LINES = "\n".join(f"{name}: {peer.description}" for name, peer in PEERS.items())
# Help keeps the lines of a paragraph that starts with \b.
_PEERS_HELP = f"all, or some of these. By default those that need no compiling.\n\n\b\n{_PEER_LINES}"


def bench(
    ops: options.Ops = None,
    shapes: options.Shapes = None,
    settings: options.Settings = None,
    dtypes: options.Dtypes = None,
    device: options.Device = None,
    peers: Annotated[list[str] | None, option("PEER", _PEERS_HELP, "--peers")] = None,
    models: Annotated[bool, flag("--models", "Time whole models and blocks instead of ops.")] = False,
    backward: Annotated[bool, flag("--backward", "Time forward and backward together.")] = False,
    host: Annotated[bool, flag("--host", "Time only the host's work for each call. It needs no GPU.")] = False,
    threads: Annotated[int | None, number("The CPU's threads; by default torch's.", max=1024)] = None,
    summary: options.Summary = False,
    json: options.Json = False,
    out: Annotated[Path | None, option("FILE", "Save the JSON here, after each case.")] = None,
    plot: Annotated[Path | None, option("FILE", "Draw the results to a .png, .svg or .pdf.")] = None,
    resume: Annotated[bool, flag("--resume", "Skip the cases that --out already holds.")] = False,
    force: options.Force = False,
    file: options.Cases = None,
    functions: options.With = None,
    inputs: options.Inputs = None,
    markdown: options.Markdown = False,
) -> None:
    """Time the ops beside plain PyTorch and other peers. Each case is checked first."""
    if host and (models or json or out or plot or peers or device):
        raise ValueError(
            "--host prints one table: it does not go with --models, --json, --out, --plot, --peers or --device"
        )
    if backward and (models or host):
        raise ValueError("--backward times ops: it does not go with --models or --host")
    if functions and (models or host):
        raise ValueError("--with times your function in an op's place: it does not go with --models or --host")
    if inputs and not functions:
        raise ValueError("--inputs chooses the checks of your own function, so it needs --with")
    if markdown and (json or host):
        raise ValueError("--markdown does not go with --json or --host")
    if resume and out is None:
        raise ValueError("--resume needs --out, the file to continue")
    if out and plot and out.resolve() == plot.resolve():
        raise ValueError(f"--out and --plot both name {out}")
    for path in filter(None, (out, plot)):
        check_writable(path, overwrite=force or (resume and path is out))
    cases = options.choose_cases(ops, shapes, settings, models, file, functions)

    import torch

    from kinetrope._checks import choose_device
    from kinetrope.bench import measure, problem, results as stored, timing
    from kinetrope.cli.kernels.bench_report import print_host_times, print_results, print_totals
    from kinetrope.verify.cases import deal_inputs
    from kinetrope.verify.machine import describe

    if host:
        jobs = list(product(cases, options.choose_dtypes(dtypes, ["bfloat16"])))
        options.require_triton("bench --host")
        times = [timing.host_microseconds(case.real, dtype) for case, dtype in track(jobs, lambda job: job[0].id)]
        return print_host_times(jobs, times)
    cases = list(map(problem.with_user_function, cases))
    cases = problem.with_backward(cases) if backward else cases
    if plot is not None:
        from kinetrope.bench import plot as plotting

        plotting.picture_format(plot)
    if threads is not None:
        torch.set_num_threads(threads)
    where = choose_device(device)
    machine = describe(where)
    if machine.gpu:
        options.require_triton("bench on a GPU")
    asked = choose_peers(options.words(peers))
    results = stored.resume(out, machine) if out and resume else stored.Results(machine)
    saved = out.read_bytes() if out and resume and out.exists() else None
    jobs = options.choose_jobs(cases, dtypes, ["bfloat16" if machine.gpu else "float32"])
    jobs = deal_inputs(jobs, ["usual", *options.words(inputs)] if inputs else ()) if functions else jobs
    keys = [measure.blank_result(*job, where).key for job in jobs]
    remaining = [job for job, key in zip(jobs, keys, strict=True) if functions or not results.has(key, asked)]
    for case, dtype in track(remaining, lambda job: job[0].id):
        results.add(measure.measure(case, dtype, where, asked))
        if out is not None:
            is_ours = out.exists() and out.read_bytes() == saved
            write_atomically(out, saved := results.to_json().encode(), overwrite=force or is_ours)

    if json:
        print(results.to_json(), end="")
    else:
        with as_markdown(markdown):
            print_results(results, summary)
            if file is not None:
                print_totals(stored.Results(machine, [case for case in results.cases if case.key in keys]), cases)
    if plot is not None and results.timed:
        plotting.plot(results, plot, summary, overwrite=force)
    if any(case.failure for case in results.cases):
        raise typer.Exit(1)
    checked = {x.subject for x in results.cases if x.absent.get(x.subject) in (None, measure.INTERPRETED)}
    if unchecked := [case.user.name for case in cases if case.user and case.user.name not in checked]:
        raise ValueError(f"{unchecked[0]} was absent from every case, so it was not timed")
