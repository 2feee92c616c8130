"""The classes that `patch` knows. They go by name, so that no library is imported until its model comes."""

from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from torch.torch_version import TorchVersion

from kinetrope.integrations.patching._step import PatchError, Recipe

# For each library, what each maker of a recipe takes: blocks, and models that have steps outside their blocks.
_CLASSES = {
    "diffusers": {
        "_blocks:final_recipe": "FluxTransformer2DModel QwenImageTransformer2DModel",
        "flux:recipe": "FluxTransformerBlock FluxSingleTransformerBlock",
        "flux:chroma_recipe": "ChromaTransformerBlock ChromaSingleTransformerBlock",
        "flux:flux2_recipe": "Flux2TransformerBlock Flux2SingleTransformerBlock",
        "flux:flux3_recipe": "Flux3ModeTransformerBlock Flux3SingleTransformerBlock",
        "ltx:recipe": "LTXVideoTransformerBlock LTX2VideoTransformerBlock",
        "one_stream:krea2_recipe": "Krea2TransformerBlock",
        "one_stream:z_image_recipe": "ZImageTransformerBlock",
        "one_stream:h3_recipe": "MiniMaxH3TransformerBlock",
        "one_stream:h3_model_recipe": "MiniMaxH3Transformer3DModel",
        "one_stream:qwen21_recipe": "QwenImage21TransformerBlock",
        "three_branches:sana_recipe": "SanaTransformerBlock",
        "three_branches:kandinsky5_recipe": "Kandinsky5TransformerDecoderBlock",
        "three_branches:cosmos_recipe": "CosmosTransformerBlock",
        "two_streams:cosmos3_recipe": "Cosmos3VLTextMoTDecoderLayer",
        "two_streams:qwen_recipe": "QwenImageTransformerBlock",
        "two_streams:sd3_recipe": "JointTransformerBlock",
        "two_streams:cog_recipe": "CogVideoXBlock",
        "two_streams:hunyuan_recipe": "HunyuanVideoTransformerBlock HunyuanVideoSingleTransformerBlock "
        "HunyuanVideo15TransformerBlock HunyuanVideoTokenReplaceTransformerBlock "
        "HunyuanVideoTokenReplaceSingleTransformerBlock",
        "wan:recipe": "WanTransformerBlock WanVACETransformerBlock SkyReelsV2TransformerBlock HeliosTransformerBlock",
    },
    "transformers": {
        "llama:recipe": "LlamaForCausalLM LlamaModel LlamaDecoderLayer Qwen2ForCausalLM Qwen2Model Qwen2DecoderLayer "
        "Qwen3ForCausalLM Qwen3Model Qwen3DecoderLayer Qwen2VLTextModel Qwen2VLDecoderLayer Qwen2_5_VLTextModel "
        "Qwen2_5_VLDecoderLayer Qwen3VLTextModel Qwen3VLTextDecoderLayer Qwen3VLMoeTextModel "
        "Qwen3VLMoeTextDecoderLayer",
        "towers:smolvlm_recipe": "Idefics3ForConditionalGeneration Idefics3Model SmolVLMForConditionalGeneration "
        "SmolVLMModel",
        "towers:dinov3_recipe": "DINOv3ViTModel DINOv3ViTLayer",
        "towers:muse_recipe": "MuseGlimmerVisionModel MuseSparkVisionModel",
        "towers:qwen_recipe": "Qwen2VisionTransformerPretrainedModel Qwen2_5_VisionTransformerPretrainedModel "
        "Qwen3VLVisionModel Qwen3VLMoeVisionModel Qwen3_5VisionModel Qwen3_5MoeVisionModel Qwen2VLVisionBlock "
        "Qwen2_5_VLVisionBlock Qwen3VLVisionBlock Qwen3VLMoeVisionBlock Qwen3_5VisionBlock Qwen3_5MoeVisionBlock",
    },
}
_MAKERS = {
    (library, name): maker for library, makers in _CLASSES.items() for maker in makers for name in makers[maker].split()
}

OLDEST = {"diffusers": "0.43", "transformers": "5.27"}
REGISTERED: dict[type, Recipe] = {}  # users' own blocks


def known_as(kind: type) -> tuple[type, str | None] | None:
    """The nearest of its classes that is known, and that one's maker, which a user's block has none of."""
    for cls in kind.__mro__:
        maker = _MAKERS.get((cls.__module__.partition(".")[0], cls.__name__))
        if cls in REGISTERED or maker:
            return cls, None if cls in REGISTERED else maker
    return None


def recipe_of(cls: type, maker: str | None) -> Recipe:
    if maker is None:
        return REGISTERED[cls]
    library = cls.__module__.partition(".")[0]
    try:
        return resolve_name(f"{__package__}.{library}_models.{maker}")(cls)
    except (ImportError, AttributeError, KeyError) as error:
        raise PatchError(f"cannot patch {cls.__name__} from this version of {library}: {error}") from error


def sample_of(cls: type) -> Any:
    """The `sample` of its recipe, or None if there is none."""
    known = known_as(cls)
    return known and recipe_of(*known).sample


def upgrade_for(cls: type) -> str | None:
    """The likely cure of a refusal, where the class's library is older than those that the steps were written for."""
    library = cls.__module__.partition(".")[0]
    if library not in OLDEST or TorchVersion(found := import_module(library).__version__) >= OLDEST[library]:
        return None
    return f"{library} {found} is too old. Upgrade it with: pip install '{library}>={OLDEST[library]}'"
