"""The golden's tiny model, in the files that its kind is published in."""

import json

import torch
from safetensors.torch import load_file

from kinetrope.models import CausalWan
from kinetrope.models.causal_wan.releases import RELEASES
from kinetrope.models.checkpoint import Checkpoint
from kinetrope.pipelines import VideoStream
from kinetrope.pipelines.video.stream import find_published


def read(root):
    folder = root / "self-forcing"
    return json.loads((folder / "config.json").read_text()), load_file(folder / "case.safetensors")


def write(root, folder, variant="self-forcing", **changes):
    (config, case), release = read(root), RELEASES[variant]
    weights = load_file(root / "self-forcing" / "model.safetensors")
    if release.key == "generator_ema":
        weights = {name.replace("model.", "model._fsdp_wrapped_module.", 1): x for name, x in weights.items()}
    (folder / release.file).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"critic": {"x": torch.ones(1)}, release.key: weights}, folder / release.file)
    if release.lora:
        lora = {name.removeprefix("lora."): x for name, x in case.items() if ".lora_" in name}
        torch.save({"generator_lora": lora}, folder / release.lora)
    values = {key: value for key, value in (config | changes).items() if key != "runs" and value is not None}
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def roll(root, folder, name, most=None, storage=None, **options):
    """A run's latents, and those expected."""
    config, case = read(root)
    run, size = config["runs"][name], config["num_frame_per_block"]
    model = CausalWan.from_pretrained(write(root, folder, "longlive" if run["lora"] else "self-forcing"), **options)
    _, settings = find_published(
        Checkpoint(folder),
        None,
        **{"window": run["local_attn_size"]} if run["local_attn_size"] > 0 else {},
        sink=run["sink_size"],
        move_sinks=run["use_infinite_attention"],
        keep_sinks=run["global_sink"],
    )
    stream = VideoStream(model, settings, streams=case["noise"].shape[1], storage=storage)
    prompts, switches, chunks = iter(case["context"].to(model.device)), [0, *run["switch_frame_indices"]], []
    for noise in case["noise"][:, :, :, : run["num_output_frames"]].to(model.device).split(size, 3)[:most]:
        if switches and stream.clock >= switches[0]:
            stream.set_prompt(next(prompts))
            del switches[0]
        chunks.append(stream.step(noise))
    return torch.cat(chunks, 2).cpu(), case[f"{name}.latents"][:, :, : stream.clock]
