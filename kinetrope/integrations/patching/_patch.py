"""`patch`, `unpatch`, the models that they know, and what they report."""

from collections import Counter
from collections.abc import Mapping
from importlib import import_module
from typing import NamedTuple

import torch
from torch import nn

from kinetrope import backend
from kinetrope.integrations._methods import OURS
from kinetrope.integrations.patching._step import Call, Family, PatchError, Step

# Of the largest output. Libraries take some steps in float32 even for a float64 model; a changed formula errs far more.
_MOST_DISAGREEMENT = 1e-4

_PIPELINES = ("DiffusionPipeline", "ModularPipeline")

_CALL = f"{OURS}_patch"

# For each library, the file whose `FAMILIES` holds each class. Classes go by name, so that no library is imported until
# its model comes.
_FILES = {
    "diffusers": {
        "FluxTransformer2DModel": "_flux",
        "MiniMaxH3Transformer3DModel": "_minimax_h3",
        "QwenImageTransformer2DModel": "_qwen_image",
        "WanTransformer3DModel": "_wan",
    },
    "transformers": {
        "Idefics3ForConditionalGeneration": "_smolvlm",
        "Idefics3Model": "_smolvlm",
        "MuseGlimmerVisionModel": "_muse",
        "MuseSparkVisionModel": "_muse",
        "Qwen2_5_VisionTransformerPretrainedModel": "_qwen_vl",
        "Qwen3VLVisionModel": "_qwen_vl",
        "SmolVLMForConditionalGeneration": "_smolvlm",
        "SmolVLMModel": "_smolvlm",
    },
}

_KNOWN = "; ".join(f"{library}: {', '.join(files)}" for library, files in _FILES.items())


class Fallback(NamedTuple):
    step: str
    reason: str


class PatchSummary:
    """What was replaced in a model, and a running count of the calls that went back to the original code.

    Attributes:
        model: the name of the model's class.
        replaced: the step that each module now runs, by the module's path.
        skipped: the paths of modules left alone, because something else had already taken over their method.
    """

    model: str
    replaced: dict[str, str]
    skipped: tuple[str, ...]

    def __init__(self, model: str, calls: Mapping[str, Call | None]) -> None:
        self._calls = [found for found in calls.values() if found is not None]
        self.model = model
        self.replaced = {path: found.step.name for path, found in calls.items() if found is not None}
        self.skipped = tuple(path for path, found in calls.items() if found is None)

    @property
    def fallbacks(self) -> Counter[Fallback]:
        """Calls so far, one for each module that made them. Calls inside `torch.compile` are not counted."""
        total: Counter[Fallback] = Counter()
        for call in self._calls:
            for reason, count in call.fallbacks.items():
                total[Fallback(call.step.name, reason)] += count
        return total

    def __repr__(self) -> str:
        lines = [f"Replaced in {self.model}:"]
        lines += [f"{count:>7}  {step}" for step, count in Counter(self.replaced.values()).items()]
        if self.skipped:
            lines += ["Left alone, as something else has replaced their method:"]
            lines += [f"{'':>7}  {path or self.model}" for path in self.skipped]
        fallbacks = self.fallbacks.most_common()
        lines += ["Calls sent to the original code:" + ("" if fallbacks else " none")]
        lines += [f"{calls:>7}  {step}: {reason}" for (step, reason), calls in fallbacks]
        return "\n".join(lines)


def patch(model: object) -> PatchSummary:
    """Make this one instance run on the ops. Its class, parameters and `state_dict` stay as they are.

    `model` is a known model, or a module that holds one, as PEFT's and `torch.compile`'s wrappers do, or a diffusers
    pipeline, of which every known model is patched. A call that the ops do not cover goes to the original code, and
    the summary counts it. Patching again only returns the summary.

    Raises:
        PatchError: the model is unknown, or is not built as expected. Nothing was changed.
    """
    name = type(model).__name__
    roots = [root for path, module in _modules_of(model).items() for root in _find_roots(module, path)]
    if not roots:
        raise PatchError(f"model must be or hold a known model, got {name}. Known models are, in {_KNOWN}")
    sites = {path: site for prefix, root, family in roots for path, site in _find_sites(root, family, prefix).items()}
    for _, root, family in roots:
        _check_on_miniature(family, type(root).__name__)
    return PatchSummary(name, {path: _install(module, step) for path, (module, step) in sites.items()})


def unpatch(model: object) -> None:
    """Give `model` its original code back. A model that is not patched is left as it is."""
    for part in _modules_of(model).values():
        for module in part.modules():
            if call := vars(module).pop(_CALL, None):
                call.remove()


def _install(module: nn.Module, step: Step) -> Call | None:
    """New, or from an earlier `patch`. None if a wrapper keeps the method out of reach."""
    own = vars(module)
    if _CALL not in own or step.method not in own:
        if not (call := Call(module, step)).install():
            return None
        own[_CALL] = call
    return own[_CALL]


def _modules_of(model: object) -> dict[str, nn.Module]:
    """The model itself, or a pipeline's components, by path."""
    if isinstance(model, nn.Module):
        return {"": model}
    if any(cls.__module__.startswith("diffusers.") and cls.__name__ in _PIPELINES for cls in type(model).__mro__):
        return {name: part for name, part in vars(model).items() if isinstance(part, nn.Module)}
    raise TypeError(
        f"model must be a torch.nn.Module or a diffusers pipeline, got {type(model).__name__}. "
        f"Known models are, in {_KNOWN}"
    )


def _family_of(module: nn.Module) -> Family | None:
    for cls in type(module).__mro__:
        library = cls.__module__.partition(".")[0]
        if file := _FILES.get(library, {}).get(cls.__name__):
            try:
                return import_module(f"{__package__}.{file}").FAMILIES[cls]
            except (ImportError, AttributeError, KeyError) as error:
                raise PatchError(f"cannot patch {cls.__name__} from this version of {library}: {error}") from error
    return None


def _find_roots(module: nn.Module, path: str = "") -> list[tuple[str, nn.Module, Family]]:
    """The outermost known models."""
    if family := _family_of(module):
        return [(path, module, family)]
    prefix = f"{path}." if path else ""
    return [root for name, child in module.named_children() for root in _find_roots(child, prefix + name)]


def _find_sites(root: nn.Module, family: Family, prefix: str = "") -> dict[str, tuple[nn.Module, Step]]:
    """Each module to patch, by path. Going by class finds those inside adapters' and checkpointing wrappers too."""
    sites, refusal = {}, f"cannot patch {type(root).__name__}"
    for step in family.steps:
        modules = {
            path: module for path, module in root.named_modules(prefix=prefix) if isinstance(module, step.classes)
        }
        if step.required and not modules:
            raise PatchError(f"{refusal}: it holds no {' or '.join(cls.__name__ for cls in step.classes)}")
        for path, module in modules.items():
            if mismatch := step.mismatch(module):
                raise PatchError(f"{refusal}: {path or 'the model'} is not the {step.name} expected, as {mismatch}")
            sites[path] = module, step
    return sites


def _check_on_miniature(family: Family, name: str) -> None:
    """Refuse a library whose code no longer computes what the steps do."""
    refusal = f"cannot patch {name}: a tiny copy of it, built with the installed library,"
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
        backend("torch"),
    ):
        torch.default_generator.manual_seed(0)
        try:
            model, run = family.miniature()
            for parameter in model.double().eval().parameters():
                parameter.normal_(std=0.3)  # initial zeros and ones would hide a difference
            expected = run()
            for module, step in _find_sites(model, family).values():
                _install(module, step)
            agrees = (run() - expected).abs().max() <= _MOST_DISAGREEMENT * expected.abs().max()
        except Exception as error:
            raise PatchError(f"{refusal} fails with {type(error).__name__}: {error}") from error
    if not agrees:
        raise PatchError(f"{refusal} gives other results when patched")
