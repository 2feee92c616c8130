"""A picture of a run: each case's speed-up over its peers, and its share of the ceiling."""

from io import BytesIO
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator, PercentFormatter

from kinetrope._files import write_atomically
from kinetrope.bench.peers import COMPILE, EAGER, PEERS, ROUTE_PREFIX, ROUTES
from kinetrope.bench.results import Results


def picture_format(path: Path) -> str:
    suffix = path.suffix.lower().removeprefix(".")
    if suffix not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot tell what kind of picture {path} should be: end its name in .png, .svg or .pdf")
    return suffix


def plot(results: Results, path: Path, summary: bool = False, overwrite: bool = True) -> None:
    figure = (_each_op if summary else _each_case)(results)
    for axes in figure.axes:
        axes.grid(color="#e4e7eb", zorder=0)
        axes.spines[["top", "right"]].set_visible(False)
    what = "GPU kernels" if results.machine.gpu else "CPU kernels, at reduced shapes"
    figure.suptitle(f"{what}\n{results.machine}", fontsize=10, parse_math=False)
    figure.legend(loc="outside lower center", ncols=6, frameon=False, fontsize=9)
    picture = BytesIO()
    figure.savefig(picture, format=picture_format(path), dpi=110)
    write_atomically(path, picture.getvalue(), overwrite=overwrite)


def _as_speed_ups(axes: Axes) -> None:
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.set_xlim(min(axes.get_xlim()[0], 0.45), max(axes.get_xlim()[1], 2.2))
    axes.xaxis.set_major_locator(LogLocator(base=2))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}×"))
    axes.set_xlabel("speed-up over each peer (right of the line, the peer is slower)")


def _each_op(results: Results) -> Figure:
    ops = list(dict.fromkeys(case.op for case in results.timed))
    figure = Figure(figsize=(9, 1.6 + 0.27 * len(ops)), layout="constrained")
    axes = figure.subplots()
    axes.set_yticks(range(len(ops)), ops, fontsize=9)
    axes.set_ylim(len(ops) - 0.4, -0.6)
    for number, (peer, label) in enumerate(((EAGER, "eager PyTorch"), (COMPILE, "torch.compile"))):
        legend = [f"{label}: geometric mean, and each case"]
        style: dict[str, Any] = {"color": f"C{number}", "zorder": 3}
        for row, op in enumerate(ops):
            if ratios := [ratio for case in results.timed if case.op == op and (ratio := case.speed_up(peer))]:
                y = row + 0.4 * number - 0.2
                entry = legend.pop() if legend else ""
                axes.barh(y, geometric_mean(ratios) - 1, 0.36, 1, alpha=0.55, label=entry, **style)
                axes.scatter(ratios, [y] * len(ratios), s=7, **style)
    _as_speed_ups(axes)
    return figure


def _each_case(results: Results) -> Figure:
    cases = results.timed
    figure = Figure(figsize=(12, 1.9 + 0.24 * len(cases)), layout="constrained")
    speed, share = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    several_dtypes = len({case.dtype for case in cases}) > 1
    labels = [f"{case.function or case.op}  {case.name}{f'  {case.dtype}' * several_dtypes}" for case in cases]
    speed.set_yticks(range(len(cases)), labels, fontsize=8, parse_math=False)
    speed.set_ylim(len(cases) - 0.4, -0.6)

    for number, name in enumerate(results.peers):
        points = [(ratio, row) for row, case in enumerate(cases) if (ratio := case.speed_up(name)) is not None]
        if points:
            kind = ROUTES if name.startswith(ROUTE_PREFIX) else name
            # matplotlib would read dollars as maths, and hide a label that begins with an underscore.
            marker, label = PEERS[kind].marker if kind in PEERS else "x", " " + name.replace("$", r"\$")
            ratios, rows = zip(*points, strict=True)
            speed.scatter(ratios, rows, s=28, marker=marker, color=f"C{number}", alpha=0.85, label=label, zorder=3)
    _as_speed_ups(speed)

    for by_compute, label, colour in (
        (False, "of a copy's bandwidth", "#9aa5b1"),
        (True, "of a matrix product's rate", "#3e4c59"),
    ):
        if bars := {row: case.ceiling_share for row, case in enumerate(cases) if case.bound_by_compute == by_compute}:
            share.barh(list(bars), list(bars.values()), height=0.65, color=colour, label=label, zorder=3)
    share.axvline(1, color="black", linewidth=1, zorder=4)
    share.xaxis.set_major_formatter(PercentFormatter(1))
    share.set_xlabel("share of the ceiling measured in this run")
    share.tick_params(left=False)
    return figure
