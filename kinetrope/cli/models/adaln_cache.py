"""`kinetrope adaln-cache build` and `kinetrope adaln-cache check`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kinetrope._files import to_json
from kinetrope.cli import options
from kinetrope.cli.display import printable, progress_bar, size
from kinetrope.cli.options import option

if TYPE_CHECKING:
    from kinetrope.integrations.adaln_cache import AdaLNSidecar

app = typer.Typer(
    help="Build and check sidecars of MiniMax H3's modulation. One stands in for 24 GiB of its weights.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_CHECKPOINT = "A transformer's folder, or a folder or hub name that holds both, such as MiniMaxAI/MiniMax-H3."

Adapter = Annotated[
    Path | None, option("FILE", "An adapter that is already fused into the weights. Only its digest is taken.")
]


@app.command()
def build(
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT", help=_CHECKPOINT)],
    mode: Annotated[str, option("MODE", "t2va, fl2va, ref2va-image, ref2va-audio or ref2va-mixed.", "--mode")],
    out: Annotated[Path, option("FILE", "The file to write. It is never overwritten.")],
    steps: Annotated[
        int | None, option("N", "Forwards in a run, 50 by default: diffusers' num_inference_steps less one.")
    ] = None,
    base_schedule: Annotated[
        str | None, option("LEVELS", "Noise levels before the shift, such as 0.999,0.749,0.5,0.25,0.")
    ] = None,
    flow_shift: Annotated[float, option("X", "The shift of the video schedule.")] = 12.0,
    audio_flow_shift: Annotated[float, option("X", "The shift of the audio schedule.")] = 3.0,
    adapter: Adapter = None,
    device: options.Device = None,
    revision: options.Revision = None,
) -> None:
    """Compute the modulation for every step of a schedule. Run it on the kind of device that will use the file."""
    try:
        words = None if base_schedule is None else base_schedule.strip("[]() ").replace(",", " ").split()
        levels = None if words is None else [float(word) for word in words]
    except ValueError:
        raise ValueError(f"--base-schedule takes numbers with commas between them, got {base_schedule!r}") from None
    if steps is None:
        steps = 50 if levels is None else max(len(levels) - 1, 1)

    from kinetrope._checks import choose_device
    from kinetrope.integrations.adaln_cache import AdaLNSchedule, AdaLNSidecar

    schedule = AdaLNSchedule(mode.lower(), steps, levels, flow_shift, audio_flow_shift)
    where = choose_device(device)
    with progress_bar() as progress:
        sidecar = AdaLNSidecar.build(
            checkpoint, out, schedule, device=where, adapter=adapter, revision=revision, progress=progress
        )
    _print(_purpose(sidecar))
    print(f"Wrote {typer.format_filename(out)}.")


@app.command()
def check(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A sidecar, from kinetrope or vllm-omni.")],
    checkpoint: Annotated[str | None, typer.Argument(metavar="[CHECKPOINT]", help=_CHECKPOINT)] = None,
    adapter: Adapter = None,
    device: options.Device = None,
    revision: options.Revision = None,
    json: options.Json = False,
) -> None:
    """Say what a sidecar is for, and whether it fits this machine and these weights. Exits with 1 if it does not."""
    from kinetrope._checks import choose_device
    from kinetrope.integrations.adaln_cache.sidecar import AdaLNSidecar, misfits

    where, sidecar = choose_device(device), AdaLNSidecar(file)
    if not json:
        _print(_purpose(sidecar) | {"file": "whole: every tensor matches its digest"})
    with progress_bar() as progress:
        found = misfits(sidecar, where, checkpoint, adapter, revision, progress)
    if json:
        heading = {"format": "kinetrope-adaln-cache-check", "version": 1, "manifest": sidecar.manifest}
        checks = {subject: {"fits": cause is None, "cause": cause} for subject, cause in found.items()}
        print(to_json({**heading, "checks": checks}), end="")
    else:
        verdicts = {subject: f"NO FIT: {cause}" if cause else "OK" for subject, cause in found.items()}
        _print(verdicts | ({} if checkpoint is not None else {"weights": "not checked: name a CHECKPOINT"}))
    if any(found.values()):
        raise typer.Exit(1)


def _purpose(sidecar: "AdaLNSidecar") -> dict[str, str]:
    from kinetrope.integrations.adaln_cache.layout import Architecture

    manifest, schedule = sidecar.manifest, sidecar.schedule
    architecture = Architecture(**manifest["architecture"])
    if schedule.base_schedule is None:
        steps = f"uniform; in diffusers, num_inference_steps={schedule.num_steps + 1}"
    else:
        steps = f"from {', '.join(map(str, schedule.base_schedule))}"
    fused = f", with the adapter of SHA-256 {manifest['adapter_sha256']}" if manifest["adapter_sha256"] else ""
    return {
        "model": f"{schedule.variant}, {architecture.num_layers} layers of width {architecture.hidden_size}{fused}",
        "mode": schedule.mode,
        "forwards": f"{schedule.num_steps}, {steps}",
        "shifts": f"{schedule.flow_shift} for video, {schedule.audio_flow_shift} for audio",
        "built for": ", ".join(f"{key} {value}" for key, value in manifest["math"].items()),
        "size": f"{size(sidecar.path.stat().st_size)}, in place of {size(architecture.projection_bytes())} of weights",
    }


def _print(lines: dict[str, str]) -> None:
    for label, text in lines.items():
        print(f"{label:<10} {printable(text)}")
