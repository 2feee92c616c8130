"""What patching would save on a model, from its config alone: one block of each kind is built, recorded and timed."""

import copy
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn

from kinetrope._checks import check_int
from kinetrope.bench.blocks import arguments_for, share_weights
from kinetrope.bench.results import Timing
from kinetrope.bench.timing import race, stopwatch
from kinetrope.integrations.patching import patch, unpatch
from kinetrope.models.building import check_fits
from kinetrope.models.checkpoint import Checkpoint
from kinetrope.models.configs import MAX_LAYERS
from kinetrope.verify.check import describe_failure
from kinetrope.verify.problem import Filler
from kinetrope.verify.recording import Calls, add_calls, record


@dataclass(frozen=True)
class Blocks:
    """A model's blocks of one class, with the same weights' shapes."""

    one: nn.Module  # patched, and on the meta device
    count: int
    tokens: int

    @property
    def name(self) -> str:
        return type(self.one).__name__


def build_without_weights(name: str, revision: str | None) -> nn.Module:
    """A pipeline's transformer, or a model of diffusers or transformers. None of the checkpoint's code runs."""
    checkpoint = Checkpoint(name, revision)
    try:
        config = checkpoint.config("config.json")
    except FileNotFoundError as at_the_top:
        try:
            config = checkpoint.config("transformer/config.json")
        except FileNotFoundError:
            raise at_the_top from None
    _check_depth(config)
    library = "diffusers" if "_class_name" in config else "transformers"
    try:
        models = import_module(library)
    except ImportError:
        raise ImportError(f"{name} is a model of {library}: pip install {library}") from None
    try:
        with torch.device("meta"):
            if library == "diffusers":
                cls = getattr(models, config["_class_name"])
                if not issubclass(cls, models.ModelMixin):
                    raise TypeError(f"{cls.__name__} is not a model")
                return cls.from_config(config).eval()
            return models.AutoModel.from_config(models.AutoConfig.for_model(**config), trust_remote_code=False).eval()
    except Exception as error:  # a constructor can raise anything
        raise ValueError(f"{library} cannot build {name} from its config: {describe_failure(error)}") from None


def _check_depth(config: dict[str, Any]) -> None:
    for key, value in config.items():
        if isinstance(value, dict):
            _check_depth(value)
        elif isinstance(value, int) and key.endswith(("layers", "depth")):
            check_int(key, int(value), -1, MAX_LAYERS)


def find_blocks(model: nn.Module, tokens: int | None, device: torch.device) -> list[Blocks]:
    """Patches the model. Its blocks are the entries of its lists that have a step, but for a DiT's text refiner."""
    replaced = patch(model).replaced
    found: dict[object, list[nn.Module]] = {}
    for path, block in model.named_modules():
        above, _, last = path.rpartition(".")
        if last.isdecimal() and above != "context_refiner" and isinstance(model.get_submodule(above), nn.ModuleList):
            inside = [step for site, step in replaced.items() if f"{site}.".startswith(f"{path}.")]
            if path in replaced or any("attention" in step for step in inside):
                shapes = tuple((name, weight.shape) for name, weight in block.named_parameters())
                found.setdefault((type(block), shapes), []).append(block)
    return [Blocks(alike[0], len(alike), tokens or _usual_tokens(model, alike[0], device)) for alike in found.values()]


def _usual_tokens(model: nn.Module, block: nn.Module, device: torch.device) -> int:
    if not type(block).__module__.startswith("diffusers") or device.type == "cpu":
        return 1024
    return 32760 if any(word in type(model).__name__ for word in ("Video", "3D")) else 4096


def run_block(blocks: Blocks, words: int, fill: Filler, calls: Calls) -> dict[str, Timing]:
    """Times one of them "stock" and "patched", and adds to `calls` what they all make in one forward."""
    patched, stock = copy.deepcopy(blocks.one), copy.deepcopy(blocks.one)
    unpatch(stock)
    width = max(weight.shape[0] for weight in stock.parameters() if weight.dim() == 2)
    elements = sum(weight.numel() for weight in stock.parameters()) + 4 * blocks.tokens * width
    check_fits(f"one {blocks.name} with {blocks.tokens} tokens", elements * fill.dtype.itemsize, fill.device)
    share_weights(stock, patched, fill)
    arguments = arguments_for(stock, blocks.tokens, words, fill)
    with torch.no_grad():
        with record() as made:
            patched(**arguments)
        add_calls(calls, made, blocks.count)
        runs = {"stock": partial(stock, **arguments), "patched": partial(patched, **arguments)}
        return race(
            {name: stopwatch([run], fill.device, capturable=False) for name, run in runs.items()}, least_rounds=11
        )


def verdict(timed: list[tuple[Blocks, dict[str, Timing]]]) -> str:
    stock, patched = (
        sum(blocks.count * times[side].median_us for blocks, times in timed) for side in ("stock", "patched")
    )
    noise = sum(blocks.count * (t.high_us - t.low_us) / 2 for blocks, times in timed for t in times.values()) / stock
    saved = 1 - patched / stock
    if abs(saved) <= noise:
        return (
            f"Patching changes the blocks' time by less than this measurement's noise of {noise:.0%} ({-saved:+.0%})."
        )
    return f"Patching {'saves' if saved > 0 else 'adds'} about {abs(saved):.0%} of the blocks' time, ±{noise:.0%}."
