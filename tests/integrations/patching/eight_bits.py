"""What the tests of `patch(quant=, attention=)` share."""

from torch import nn

from tests.integrations.patching import tiny_diffusers as tiny
from tests.integrations.patching.library import quick_patch

BOTH = {"quant": "int8", "attention": "int8"}
UNKNOWN = "BriaTransformer2DModel"


def error(found, expected):
    return float((found.float() - expected).norm() / expected.norm())


def in_8_bits(name, **options):
    model = tiny.build(name)
    quick_patch(model, **options or BOTH)
    return model


def held(model):
    return {path for path, x in model.named_modules() if isinstance(x, nn.Linear) and isinstance(x.weight, nn.Module)}
