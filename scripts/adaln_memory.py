"""Measures the AdaLN cache's memory on MiniMax H3 at its real width, with a few layers of random weights.

    python -m scripts.adaln_memory

Figures are the resident memory of a fresh process, above what it held after its imports. It needs Linux, diffusers,
3 GiB of memory and 4.5 GiB in the temporary folder. Attention and the MLP, which the cache ignores, are shrunk.
"""

import gc
import json
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from kinetrope.integrations import AdaLNCache, AdaLNSchedule, AdaLNSidecar
from kinetrope.integrations.adaln_cache.layout import Architecture
from kinetrope.integrations.diffusers_internals import float32_modules
from kinetrope.models.checkpoint import Checkpoint, load_into

BUILT_LAYERS = (1, 2, 4, 8)
RELEASED_LAYERS = 4
SCHEDULE = AdaLNSchedule("t2va", num_steps=10)
SHRUNK = {"num_attention_heads": 1, "ffn_dim": 8, "text_dim": 8, "num_refiner_layers": 1}
WEIGHTS = "diffusion_pytorch_model.safetensors"


def empty_model(layers: int) -> Any:
    from diffusers import MiniMaxH3Transformer3DModel

    with torch.device("meta"):
        model = MiniMaxH3Transformer3DModel(num_layers=layers, **SHRUNK).bfloat16()
    for name in float32_modules(model):
        getattr(model, name).float()
    model.rope = type(model.rope)()
    return model.eval()


def write_checkpoints(root: Path) -> None:
    """A folder for each depth. They share their shards, of which each block has one."""
    shapes = empty_model(max(BUILT_LAYERS)).state_dict()
    shard_of = {name: name.split(".")[1] if name.startswith("transformer_blocks") else "rest" for name in shapes}
    for shard in set(shard_of.values()):
        names = [name for name in shapes if shard_of[name] == shard]
        tensors = {name: torch.empty_like(shapes[name], device="cpu").uniform_(-0.02, 0.02) for name in names}
        save_file(tensors, root / shard)
    for layers in BUILT_LAYERS:
        model, folder = empty_model(layers), root / f"layers-{layers}"
        model.save_config(folder)
        index = {name: shard_of[name] for name in model.state_dict()}
        (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": index}))
        for shard in set(index.values()):
            (folder / shard).symlink_to(root / shard)


def resident(field: str = "VmRSS") -> float:
    """In MiB. VmHWM is the peak."""
    gc.collect()
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def baseline() -> float:
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    return resident()


@torch.no_grad()
def forwards(model: Any) -> list[float]:
    """The outputs of six tokens at every step."""
    torch.manual_seed(0)
    tokens, outputs = torch.arange(6), []
    video, text, audio = tokens.chunk(3)
    latents = torch.randn(1, 2, 96), torch.randn(1, 2, 32), torch.randn(1, 2, SHRUNK["text_dim"])
    for plan in SCHEDULE.plans():
        layout = tokens % len(plan), tokens // 2, torch.ones(6, 3), video, audio, text
        outputs += [output.flatten() for output in model(*latents, torch.tensor(plan), *layout, return_dict=False)]
    return torch.cat(outputs).tolist()


def build(folder: Path) -> float:
    start = baseline()
    AdaLNSidecar.build(folder, folder / "sidecar", SCHEDULE, device="cpu")
    return resident("VmHWM") - start


def release(folder: Path) -> tuple[float, float, list[float], list[float]]:
    model = empty_model(RELEASED_LAYERS)
    start = baseline()
    load_into(model, Checkpoint(folder).tensors(WEIGHTS).__getitem__, device="cpu")
    stock, before = forwards(model), resident()
    AdaLNCache.attach(model, sidecar=folder / "sidecar", release=True)
    return before - start, resident() - start, stock, forwards(model)


def load(folder: Path) -> tuple[float, float, list[float]]:
    empty_model(1)  # for its imports
    start = baseline()
    model = AdaLNCache.load_transformer(folder, sidecar=folder / "sidecar", device="cpu")
    return resident("VmHWM") - start, resident() - start, forwards(model)


def in_a_new_process(measure: Callable[[Path], Any], folder: Path) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, folder).result()


def payload_mib(architecture: Architecture, schedule: AdaLNSchedule) -> float:
    return sum(entry.nbytes for entry in architecture.payload(schedule.plans()).values()) / 2**20


def main() -> None:
    real = Architecture()
    one = real.inputs()["blocks.0.adaln_proj.linear.weight"].nbytes / 2**20
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        in_a_new_process(write_checkpoints, root)
        print(f"Measured, in MiB, for {SCHEDULE.mode} in {SCHEDULE.num_steps} steps. One projection is {one:.0f}.")
        for layers in BUILT_LAYERS:
            peak, sizes = in_a_new_process(build, root / f"layers-{layers}"), Architecture(layers)
            weights, payload = sizes.projection_bytes() / 2**20, payload_mib(sizes, SCHEDULE)
            print(f"build, {layers} layers: projections {weights:.0f}, payload {payload:.0f}, peak {peak:.0f}")

        folder = root / f"layers-{RELEASED_LAYERS}"
        before, after, stock, released = in_a_new_process(release, folder)
        print(f"release, {RELEASED_LAYERS} layers: {before:.0f} before, {after:.0f} after, {before - after:.0f} freed")
        peak, after, loaded = in_a_new_process(load, folder)
        print(f"load_transformer, {RELEASED_LAYERS} layers: peak {peak:.0f}, {after:.0f} after")
    if not stock == released == loaded:
        raise SystemExit("The outputs differ from the stock model's.")
    print("Both give the stock model's outputs at every step, bit for bit.")

    weights = real.projection_bytes() / 2**30
    print(f"Computed from the real model's shapes, in GiB, for 50 steps. Its projections are {weights:.2f}.")
    for mode in ("t2va", "ref2va-mixed"):
        payload = payload_mib(real, AdaLNSchedule(mode)) / 1024
        print(f"{mode}: sidecar {payload:.2f}, saving {weights - payload:.2f}")


if __name__ == "__main__":
    main()
