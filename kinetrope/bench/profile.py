"""One block of another library's model, with random weights and inputs, and from it what patching would save."""

import copy
import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kinetrope._checks import check_int
from kinetrope.bench.results import Timing
from kinetrope.bench.timing import race, stopwatch
from kinetrope.integrations.patching import patch, unpatch
from kinetrope.integrations.patching.known import sample_of
from kinetrope.models.building import check_fits
from kinetrope.models.checkpoint import Checkpoint
from kinetrope.models.configs import MAX_LAYERS
from kinetrope.verify.accuracy import outputs_of
from kinetrope.verify.check import describe_failure
from kinetrope.verify.problem import Filler
from kinetrope.verify.recording import Calls, add_calls, record

STOCK, COMPILED, PATCHED, IN_8_BITS = "stock", "stock compiled", "patched", "patched in 8 bits"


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
    config = checkpoint.config(checkpoint.first_folder("", "transformer/", "high_noise_model/") + "config.json")
    if config.get("_class_name") in ("WanModel", "VaceWanModel"):
        release = next((x for x in Path(name).parts[::-1] if x.startswith("Wan2")), "Wan2.1-T2V-1.3B")
        raise ValueError(
            f"{name} is in Wan's own format: profile its diffusers form, such as Wan-AI/{release}-Diffusers"
        )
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


class Form(NamedTuple):
    timing: Timing
    error: float  # of what it adds to its inputs, relative to what the stock block adds


def run_block(blocks: Blocks, words: int, fill: Filler, calls: Calls, compiles: bool, **bits: Any) -> dict[str, Form]:
    """Runs one of them in each form, and adds to `calls` what they all make in one forward. `bits` go to `patch`."""
    forms = {name: copy.deepcopy(blocks.one) for name in (STOCK, PATCHED, *[IN_8_BITS] * any(bits.values()))}
    unpatch(stock := forms[STOCK])
    width = max(weight.shape[0] for weight in stock.parameters() if weight.dim() == 2)
    elements = sum(weight.numel() for weight in stock.parameters()) * len(forms) // 2 + 4 * blocks.tokens * width
    check_fits(f"one {blocks.name} with {blocks.tokens} tokens", elements * fill.dtype.itemsize, fill.device)
    share_weights(list(forms.values()), fill)
    if IN_8_BITS in forms:
        patch(forms[IN_8_BITS], **bits)
    arguments, last = arguments_for(stock, blocks.tokens, words, fill), list(forms)[-1]
    compiled = {COMPILED: torch.compile(stock, dynamic=False)} if compiles else {}
    runs = {name: partial(block, **arguments) for name, block in ({STOCK: stock} | compiled | forms).items()}
    with torch.no_grad():
        with record() as made:
            runs[last]()
        add_calls(calls, made, blocks.count)
        added = {name: _added(run(), arguments) for name, run in runs.items()}
        times = race({name: stopwatch([run], fill.device, False) for name, run in runs.items()}, least_rounds=11)
    errors = {name: float((y - added[STOCK]).norm() / added[STOCK].norm()) for name, y in added.items()}
    return {name: Form(times[name], error) for name, error in errors.items()}


def _added(result: Any, arguments: dict[str, Any]) -> Tensor:
    """A block returns mostly its inputs, which would hide an error."""
    inputs = {x.shape: x for x in reversed(arguments.values()) if isinstance(x, Tensor)}
    return torch.cat([(y.float() - inputs.get(y.shape, 0)).flatten() for y in outputs_of(result)])


def verdict(timed: list[tuple[Blocks, dict[str, Form]]], form: str = PATCHED) -> str:
    times = [(blocks.count, forms[STOCK].timing, forms[form].timing) for blocks, forms in timed]
    stock, patched = (sum(count * pair[side].median_us for count, *pair in times) for side in range(2))
    noise = sum(count * (t.high_us - t.low_us) / 2 for count, *pair in times for t in pair) / stock
    saved, doing = 1 - patched / stock, "Patching" if form == PATCHED else "Patching in 8 bits"
    if abs(saved) <= noise:
        return f"{doing} changes the blocks' time by less than this measurement's noise of {noise:.0%} ({-saved:+.0%})."
    return f"{doing} {'saves' if saved > 0 else 'adds'} about {abs(saved):.0%} of the blocks' time, ±{noise:.0%}."


def share_weights(blocks: Sequence[nn.Module], fill: Filler, in_float32: Collection[str] = ()) -> None:
    """Fills copies of a block that are on the meta device."""
    weights = {}
    for name, like in blocks[0].state_dict().items():
        gain, wide = like.dim() == 1 and name.endswith("weight"), {*name.split(".")} & {*in_float32}
        weights[name] = fill.normal(
            *like.shape, mean=float(gain), std=like.shape[-1] ** -0.5, dtype=torch.float32 if wide else None
        )
    for block in blocks:
        block.load_state_dict(weights, assign=True)


def arguments_for(block: nn.Module, tokens: int, words: int, fill: Filler) -> dict[str, Any]:
    """For one sample, with `words` tokens of text where that is a stream of its own."""
    attention: Any = next(part for part in block.modules() if "Attention" in type(part).__name__)
    if sample := sample_of(type(block)):
        sizes = vars(attention)
        heads = sizes.get("heads") or sizes.get("num_heads") or sizes["num_attention_heads"]
        width = sizes.get("inner_dim") or next(attention.children()).out_features
        with torch.device("meta"):
            return sample(heads, width // heads, tokens, words, fill.normal, block)[1]

    # transformers' layers all use the same few names.
    names = inspect.signature(block.forward).parameters
    width = next(part.in_features for part in attention.modules() if isinstance(part, nn.Linear))
    packed = "cu_seqlens" in names
    angles = fill.normal(tokens, attention.head_dim // 2, dtype=torch.float32).repeat(1, 2)
    tables = [(table[None] if attention.is_causal else table).to(fill.dtype) for table in (angles.cos(), angles.sin())]
    given = {
        "hidden_states": fill.normal(*[1] * (not packed), tokens, width),
        "attention_mask": None,
        "cu_seqlens": torch.tensor([0, tokens], dtype=torch.int32, device=fill.device),
        "position_embeddings": tuple(tables),
    }
    return {name: value for name, value in given.items() if name in names}
