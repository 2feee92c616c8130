"""`patch` and `unpatch`."""

import torch
from torch import nn

from kinetrope.integrations.patching._families import KNOWN, family_of
from kinetrope.integrations.patching._replacement import install, remove
from kinetrope.integrations.patching._step import Family, PatchError, Step
from kinetrope.integrations.patching._summary import PatchSummary
from kinetrope.ops._routes import backend

# Of the largest output. Libraries take some steps in float32 even for a float64 model; a changed formula errs far more.
_MOST_DISAGREEMENT = 1e-4

_PIPELINES = ("DiffusionPipeline", "ModularPipeline")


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
        raise PatchError(f"model must be or hold a known model, got {name}. Known models are, in {KNOWN}")
    sites = {path: site for prefix, root, family in roots for path, site in _find_sites(root, family, prefix).items()}
    for _, root, family in roots:
        _rehearse(family, type(root).__name__)
    return PatchSummary(name, {path: install(module, step) for path, (module, step) in sites.items()})


def unpatch(model: object) -> None:
    """Give `model` its original code back. A model that is not patched is left as it is."""
    for part in _modules_of(model).values():
        for module in part.modules():
            remove(module)


def _modules_of(model: object) -> dict[str, nn.Module]:
    """The model itself, or a pipeline's components, by path."""
    if isinstance(model, nn.Module):
        return {"": model}
    if any(cls.__module__.startswith("diffusers.") and cls.__name__ in _PIPELINES for cls in type(model).__mro__):
        return {name: part for name, part in vars(model).items() if isinstance(part, nn.Module)}
    raise TypeError(
        f"model must be a torch.nn.Module or a diffusers pipeline, got {type(model).__name__}. "
        f"Known models are, in {KNOWN}"
    )


def _find_roots(module: nn.Module, path: str = "") -> list[tuple[str, nn.Module, Family]]:
    """The outermost known models."""
    if family := family_of(module):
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


def _rehearse(family: Family, name: str) -> None:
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
                install(module, step)
            agrees = (run() - expected).abs().max() <= _MOST_DISAGREEMENT * expected.abs().max()
        except Exception as error:
            raise PatchError(f"{refusal} fails with {type(error).__name__}: {error}") from error
    if not agrees:
        raise PatchError(f"{refusal} gives other results when patched")
