"""`kinetrope video`."""

import re
from bisect import bisect_left
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from kinetrope.cli import options, ranks
from kinetrope.cli.display import progress_bar
from kinetrope.cli.models.writing import write_video
from kinetrope.cli.options import hub_model, option

_LONGEST = 24 * 3600  # seconds


class VideoCommand(TyperCommand):
    """typer cannot repeat an option that takes two values, so each `--then` gets them as one, joined by a space."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = chain.from_iterable(word.split("=", 1) if word.startswith("--then=") else [word] for word in args)
        joined = [_then(next(words, ""), next(words, None)) if word == "--then" else word for word in words]
        return super().parse_args(ctx, joined)


def _then(seconds: str, prompt: str | None) -> str:
    with suppress(ValueError):
        if prompt is not None and not re.match(r"--\w|-h$", prompt):  # the next option, if a value was forgotten
            return f"--then={float(seconds)} {prompt}"
    given = f"{seconds} {prompt or ''}".strip()
    raise ValueError(f'--then takes a number of seconds and a prompt, as in --then 5 "a dog", got {given!r:.80}')


def video(
    model: Annotated[str, hub_model("Efficient-Large-Model/LongLive-1.3B")],
    prompts: Annotated[list[str], typer.Argument(metavar="PROMPT", help="What the video shows, in quotes.")],
    out: Annotated[Path, option("FILE", "The .mp4 to write.")],
    seconds: Annotated[float, option("S", "The video's length, at 16 frames a second.")] = 5.0,
    then: Annotated[
        list[str] | None, option("SECONDS PROMPT", "Go on with another prompt from this time. Repeatable.")
    ] = None,
    window: options.Window = None,
    sink: options.Sink = None,
    replace_sinks: options.ReplaceSinks = False,
    move_sinks: options.MoveSinks = None,
    variant: options.Variant = None,
    wan: options.Wan = None,
    lora: options.Lora = None,
    taehv: Annotated[str | None, option("FILE", "Decode with TAEHV's taew2_1, which is faster than the VAE.")] = None,
    seed: options.NoiseSeed = 0,
    random_weights: options.RandomWeights = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    quant: options.Quant = None,
    kv: options.Kv = None,
    revision: options.Revision = None,
    force: options.Force = False,
) -> None:
    """Turn a prompt into a video of any length, with Self-Forcing, LongLive or Causal-Forcing."""
    if len(prompts) != 1:
        raise ValueError(f"give one prompt, and any others with --then, got {len(prompts)}. Put each prompt in quotes")
    later = [text.split(" ", 1) for text in then or ()]
    times, prompts = [float(time) for time, _ in later], [*prompts, *(prompt for _, prompt in later)]
    if not 0 < seconds <= _LONGEST:
        raise ValueError(f"--seconds must be above 0 and at most {_LONGEST}, got {seconds:g}")
    if random_weights and (wan or taehv or lora):
        raise ValueError("--random-weights loads nothing, so it does not go with --lora, --wan or --taehv")

    from kinetrope.media import VideoWriter
    from kinetrope.models import CausalWan
    from kinetrope.pipelines.video import clip
    from kinetrope.pipelines.video.parts import WAN, TextEncoder
    from kinetrope.pipelines.video.stream import FPS, VideoStream, check_cache_fits, load_decoder

    where = options.choose_placement(device, dtype)
    storage = options.choose_storage(quant, kv, **where)
    changes = options.choose_settings(window, sink, replace_sinks, move_sinks)
    config, settings = clip.choose_release(model, variant, revision, random_weights, **changes)
    mesh = ranks.mesh_for(where["device"])
    check_cache_fits(config, 1, storage, mesh, **where)
    frames = max(round(seconds * FPS), 1)
    starts = clip.chunk_starts(settings, frames)
    switches = [0, *(bisect_left(starts, time * FPS) for time in times)]
    if switches != sorted(set(switches)) or switches[-1] == len(starts):
        raise ValueError(
            f"the times of --then must rise from above 0 to at most {starts[-1] / FPS:g}, where the last chunk begins, "
            f"with at most one in each chunk of {4 * settings.chunk_frames / FPS:g} s, "
            f"got {', '.join(f'{time:g}' for time in times)}"
        )
    writer = VideoWriter(out, overwrite=force, fps=FPS) if ranks.is_first() else None

    with progress_bar(len(starts), "loading") as update:
        if random_weights:
            network, decoder, encode = clip.random_parts(config, seed, quant, mesh, **where)
            contexts = encode(prompts, config.text_len).split(1)
        else:
            decoder = load_decoder(wan or WAN, taehv, **where)
            # The encoder is the largest of the three, so it is gone before the transformer comes.
            contexts = ranks.from_first(
                lambda: TextEncoder.from_pretrained(wan or WAN, **where)(prompts, config.text_len).cpu()
            ).split(1)
            chosen: dict[str, Any] = {"revision": revision, "variant": variant, "lora": lora, "quant": quant, **where}
            network = CausalWan.from_pretrained(model, mesh=mesh, split="tokens", **chosen)
        stream = VideoStream(network, settings, decoder=decoder, seed=seed, storage=storage)
        timed = {starts[chunk]: context for chunk, context in zip(switches, contexts, strict=True)}
        report = write_video(writer, clip.play(stream, timed, frames), update)
    print(report)
