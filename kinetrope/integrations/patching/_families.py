"""The models that can be patched. They are listed by name, so that no library is imported until its model comes."""

from importlib import import_module

from torch import nn

from kinetrope.integrations.patching._step import Family, PatchError

# For each library, the file whose `FAMILIES` holds each class.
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

KNOWN = "; ".join(f"{library}: {', '.join(files)}" for library, files in _FILES.items())


def family_of(module: nn.Module) -> Family | None:
    for cls in type(module).__mro__:
        library = cls.__module__.partition(".")[0]
        if file := _FILES.get(library, {}).get(cls.__name__):
            try:
                return import_module(f"{__package__}.{file}").FAMILIES[cls]
            except (ImportError, AttributeError, KeyError) as error:
                raise PatchError(f"cannot patch {cls.__name__} from this version of {library}: {error}") from error
    return None
