"""`patch`, the summary that it gives, and `unpatch`."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from kinetrope import backend
from kinetrope._checks import check_choice
from kinetrope.integrations.patching import _eight_bits
from kinetrope.integrations.patching._step import PATCH, PatchedMethod, PatchError, PreHook, Recipe, Step, install
from kinetrope.integrations.patching.known import known_as, recipe_of, upgrade_for

# Libraries take some steps in float32 even for a float64 model; a changed formula errs far more.
MOST_DISAGREEMENT = 1e-4

_PIPELINES = ("DiffusionPipeline", "ModularPipeline")
_DENOISERS = "transformer", "unconditional_transformer", "unet"  # how their names begin in a pipeline

Sites = dict[str, tuple[nn.Module, Step]]  # by path


class Fallback(NamedTuple):
    step: str
    reason: str


class PatchSummary:
    """What was replaced in a model, and a running count of the calls that went back to the original code.

    Attributes:
        model: the name of the model's class.
        replaced: the step that each module now runs, by the module's path.
        skipped: the paths of modules left alone, because something else had already taken over their method.
        stock: the models, and parts with attention, in which nothing was replaced: by path, their class and any reason.
    """

    model: str
    replaced: dict[str, str]
    skipped: tuple[str, ...]
    stock: dict[str, str]

    def __init__(self, model: str, methods: Mapping[str, PatchedMethod | None], stock: dict[str, str]) -> None:
        self._methods = {path: method for path, method in methods.items() if method is not None}
        self.model, self.stock = model, stock
        self.replaced = {path: method.name for path, method in self._methods.items()}
        self.skipped = tuple(path for path, method in methods.items() if method is None)

    @property
    def fallbacks(self) -> Counter[Fallback]:
        """Calls so far, one for each module that made them. Calls inside `torch.compile` are not counted."""
        total: Counter[Fallback] = Counter()
        for method in self._methods.values():
            for reason, count in method.fallbacks.items():
                total[Fallback(method.name, reason)] += count
        return total

    def __repr__(self) -> str:
        lines = [f"Replaced in {self.model}:"]
        lines += [f"{count:>7}  {step}" for step, count in Counter(self.replaced.values()).items()]
        if self.skipped:
            lines += ["Left alone, as something else has replaced their method:"]
            lines += [f"{'':>7}  {path or self.model}" for path in self.skipped]
        if self.stock:
            lines += ["Left stock:", *(f"{'':>7}  {path}: {what}" for path, what in self.stock.items())]
        fallbacks = self.fallbacks.most_common()
        lines += ["Calls sent to the original code:" + ("" if fallbacks else " none")]
        lines += [f"{calls:>7}  {step}: {reason}" for (step, reason), calls in fallbacks]
        return "\n".join(lines)


class _Root(NamedTuple):
    """A known model or block."""

    path: str
    module: nn.Module
    cls: type
    maker: str | None  # of its recipe
    unit: str  # roots of one unit are all patched, or none: a model with what is in it, or the blocks of one list


def patch(model: object, *, quant: str | None = None, attention: str | None = None) -> PatchSummary:
    """Make this one instance run on the ops. Its class stays, and without `quant` so do its parameters.

    `model` is a known block, any module that holds some, or a diffusers pipeline. A call that the ops do not cover goes
    to the original code, and the summary counts it. Patching again only adds what is newly asked for.

    A part that is not built as expected is left stock, with a warning, if another can be patched. So is a
    pipeline's unknown denoiser.

    Args:
        quant: `"fp8"` or `"int8"` holds and multiplies in 8 bits the linear layers in the repeated blocks of any
            diffusers transformer, or of a pipeline's. It is for inference, and frees the 16-bit weights for good.
        attention: `"int8"` runs the attention in those blocks with `quant="int8"`.

    Raises:
        PatchError: nothing in the model is known and built as expected. Nothing was changed.
    """
    check_choice("quant", quant, (None, "fp8", "int8"))
    check_choice("attention", attention, (None, "int8"))
    name, parts = type(model).__name__, _modules_of(model)
    denoisers = {path: part for path, part in parts.items() if not path or path.startswith(_DENOISERS)}
    repeated: dict[str, nn.Module] = {}
    if quant or attention:
        repeated = {at: x for path, part in denoisers.items() for at, x in _eight_bits.repeated_modules(part, path)}
        if not repeated:
            raise PatchError(f"quant and attention are for diffusers' transformers, and {name} holds none")
    if quant:
        _eight_bits.check_quant(quant, list(denoisers.values()), repeated)
    units: dict[str, list[_Root]] = {}
    for root in (root for path, module in parts.items() for root in _find_roots(module, path)):
        units.setdefault(root.unit, []).append(root)
    sites: Sites = {}
    refusals: dict[str, PatchError] = {}
    rehearsed: dict[type, Recipe] = {}
    for unit, roots in units.items():
        try:
            sites |= _sites_of_unit(roots, rehearsed)
        except PatchError as error:
            advice = upgrade_for(roots[0].cls)
            refusals[unit] = PatchError(f"cannot patch {roots[0].cls.__name__}: {advice}") if advice else error
    if not (sites or repeated or _methods_in(parts)):
        raise next(iter(refusals.values()), PatchError(_unknown(next(iter(denoisers.values()), model))))
    for refusal in refusals.values():
        warnings.warn(f"{refusal}. It is left stock", stacklevel=2)
    methods = {path: install(*site) for path, site in sites.items()}
    methods |= _eight_bits.quantize_attention(attention, repeated) if attention else {}
    methods |= _eight_bits.quantize_products(quant, list(denoisers.values()), repeated) if quant else {}
    methods = {path: each for path, each in (methods | _methods_in(parts)).items() if not isinstance(each, PreHook)}
    stock = {path: what for prefix, part in parts.items() for path, what in _left_stock(part, prefix, methods, True)}
    for path, part in denoisers.items():
        if path and not any(site.partition(".")[0] == path for site in (*units, *methods)):
            warnings.warn(f"{name}'s {path} is left stock, so expect little gain: {_unknown(part)}", stacklevel=2)
    return PatchSummary(name, methods, stock | {unit: str(error) for unit, error in refusals.items()})


def unpatch(model: object) -> None:
    """Give `model` its original code back. A model that is not patched is left as it is."""
    methods = _methods_in(_modules_of(model)).values()
    if any(method.eight_bits for method in methods):
        _eight_bits.refuse("unpatch")
    for method in methods:
        if vars(method.module).pop(PATCH, None):
            method.remove()


def _methods_in(parts: dict[str, nn.Module]) -> dict[str, Any]:
    every = (each for prefix, part in parts.items() for each in part.named_modules(prefix=prefix))
    return {path: vars(module)[PATCH] for path, module in every if PATCH in vars(module)}


def _modules_of(model: object) -> dict[str, nn.Module]:
    """The model itself, or a pipeline's components, by path."""
    if isinstance(model, nn.Module):
        return {"": model}
    if any(cls.__module__.startswith("diffusers.") and cls.__name__ in _PIPELINES for cls in type(model).__mro__):
        return {name: part for name, part in vars(model).items() if isinstance(part, nn.Module)}
    raise TypeError(f"model must be a torch.nn.Module or a diffusers pipeline, got {type(model).__name__}")


def _unknown(model: object) -> str:
    return (
        f"{type(model).__name__} holds no block that patch knows. The guide 'Speed up a model' lists the known models, "
        "and kinetrope.integrations.register adds your own"
    )


def _children(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    return ((f"{path}.{name}" if path else name, child) for name, child in module.named_children())


def _find_roots(module: nn.Module, path: str, outer: tuple[_Root, ...] = ()) -> Iterator[_Root]:
    """Outermost first. A root covers all within it that has the same maker."""
    if (known := known_as(type(module))) and (known[1] is None or all(root.maker != known[1] for root in outer)):
        above, _, last = path.rpartition(".")
        outer = (*outer, _Root(path, module, *known, outer[0].unit if outer else above if last.isdecimal() else path))
        yield outer[-1]
    for child_path, child in _children(module, path):
        yield from _find_roots(child, child_path, outer)


def _sites_of_unit(roots: list[_Root], rehearsed: dict[type, Recipe]) -> Sites:
    sites: Sites = {}
    for root in roots:
        recipe = rehearsed.get(root.cls) or recipe_of(root.cls, root.maker)
        sites |= find_sites(root.module, recipe, root.path)
        if root.cls not in rehearsed and recipe.miniature is not None:
            _check_on_miniature(recipe, root.cls.__name__)
        rehearsed[root.cls] = recipe
    return sites


def find_sites(root: nn.Module, recipe: Recipe, prefix: str = "") -> Sites:
    """Going by class finds the modules inside adapters' and checkpointing wrappers too."""
    sites, refusal = {}, f"cannot patch {type(root).__name__}"
    for step in recipe.steps:
        found = ((path, module) for path, module in root.named_modules(prefix=prefix) if isinstance(module, step.cls))
        modules = {path: module for path, module in found if step.applies is None or step.applies(module)}
        if step.required and not modules:
            raise PatchError(f"{refusal}: it holds no {step.cls.__name__}")
        for path, module in modules.items():
            if mismatch := step.mismatch(module):
                raise PatchError(f"{refusal}: {path or 'the model'} is not the {step.name} expected, as {mismatch}")
            sites[path] = module, step
    return sites


def _left_stock(module: nn.Module, path: str, sites: Mapping[str, object], is_part: bool) -> Iterator[tuple[str, str]]:
    if not any(f"{site}.".startswith(f"{path}." if path else "") for site in sites):
        is_model = is_part or hasattr(module, "save_pretrained")
        if is_model or any("Attention" in type(inner).__name__ for inner in module.modules()):
            listed = isinstance(module, nn.ModuleList) and len(module) > 0
            yield path, f"{len(module)} × {type(module[0]).__name__}" if listed else type(module).__name__  # type: ignore
    elif path not in sites or hasattr(module, "save_pretrained"):
        for child_path, child in _children(module, path):
            yield from _left_stock(child, child_path, sites, False)


def _check_on_miniature(recipe: Recipe, name: str) -> None:
    """Refuse a library whose code no longer computes what the steps do."""
    assert recipe.miniature is not None
    refusal = f"cannot patch {name}: a tiny copy of it, built with the installed library,"
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
        backend("torch"),
        warnings.catch_warnings(action="ignore"),  # such as about float64
    ):
        torch.default_generator.manual_seed(0)
        try:
            model, run = recipe.miniature()
            for parameter in model.double().eval().parameters():
                parameter.normal_(std=0.3)  # initial zeros and ones would hide a difference
            expected = run()
            for site in find_sites(model, recipe).values():
                install(*site)
            agrees = (run() - expected).abs().max() <= MOST_DISAGREEMENT * expected.abs().max()
        except Exception as error:
            raise PatchError(f"{refusal} fails with {type(error).__name__}: {error}") from error
    if not agrees:
        raise PatchError(f"{refusal} gives other results when patched")
