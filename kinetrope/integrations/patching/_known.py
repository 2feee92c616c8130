"""The classes that `patch` knows. They go by name, so that no library is imported until its model comes."""

from importlib import import_module

from torch.torch_version import TorchVersion

from kinetrope.integrations.patching._step import PatchError, Recipe

# For each library, what each file's `recipe` takes: blocks, and models that have steps outside their blocks.
_CLASSES = {
    "diffusers": {
        "image.chroma": "ChromaTransformerBlock ChromaSingleTransformerBlock",
        "image.flux": "FluxTransformer2DModel FluxTransformerBlock FluxSingleTransformerBlock",
        "image.flux2": "Flux2TransformerBlock Flux2SingleTransformerBlock",
        "image.flux3": "Flux3ModeTransformerBlock Flux3SingleTransformerBlock",
        "image.krea2": "Krea2TransformerBlock",
        "image.qwen_image": "QwenImageTransformer2DModel QwenImageTransformerBlock",
        "image.qwen_image21": "QwenImage21TransformerBlock",
        "image.sana": "SanaTransformerBlock",
        "image.sd3": "JointTransformerBlock",
        "image.z_image": "ZImageTransformerBlock",
        "video.cogvideox": "CogVideoXBlock",
        "video.cosmos": "CosmosTransformerBlock",
        "video.cosmos3": "Cosmos3VLTextMoTDecoderLayer",
        "video.hunyuan": "HunyuanVideoTransformerBlock HunyuanVideoSingleTransformerBlock "
        "HunyuanVideo15TransformerBlock HunyuanVideoTokenReplaceTransformerBlock "
        "HunyuanVideoTokenReplaceSingleTransformerBlock",
        "video.kandinsky5": "Kandinsky5TransformerDecoderBlock",
        "video.ltx": "LTXVideoTransformerBlock LTX2VideoTransformerBlock",
        "video.minimax_h3": "MiniMaxH3Transformer3DModel MiniMaxH3TransformerBlock",
        "video.wan": "WanTransformer3DModel WanTransformerBlock WanVACETransformerBlock SkyReelsV2TransformerBlock "
        "HeliosTransformerBlock",
    },
    "transformers": {
        "dinov3": "DINOv3ViTModel DINOv3ViTLayer",
        "llama": "LlamaForCausalLM LlamaModel LlamaDecoderLayer Qwen2ForCausalLM Qwen2Model Qwen2DecoderLayer "
        "Qwen3ForCausalLM Qwen3Model Qwen3DecoderLayer Qwen2VLTextModel Qwen2VLDecoderLayer Qwen2_5_VLTextModel "
        "Qwen2_5_VLDecoderLayer Qwen3VLTextModel Qwen3VLTextDecoderLayer Qwen3VLMoeTextModel "
        "Qwen3VLMoeTextDecoderLayer",
        "muse": "MuseGlimmerVisionModel MuseSparkVisionModel",
        "qwen_vl": "Qwen2VisionTransformerPretrainedModel Qwen2_5_VisionTransformerPretrainedModel Qwen3VLVisionModel "
        "Qwen3VLMoeVisionModel Qwen3_5VisionModel Qwen3_5MoeVisionModel Qwen2VLVisionBlock Qwen2_5_VLVisionBlock "
        "Qwen3VLVisionBlock Qwen3VLMoeVisionBlock Qwen3_5VisionBlock Qwen3_5MoeVisionBlock",
        "smolvlm": "Idefics3ForConditionalGeneration Idefics3Model SmolVLMForConditionalGeneration SmolVLMModel",
    },
}
_FILES = {
    (library, name): file for library, files in _CLASSES.items() for file in files for name in files[file].split()
}

OLDEST = {"diffusers": "0.43", "transformers": "5.27"}
REGISTERED: dict[type, Recipe] = {}  # users' own blocks


def known_as(kind: type) -> tuple[type, str | None] | None:
    """The nearest of its classes that is known, and that one's file, which a user's block has none of."""
    for cls in kind.__mro__:
        file = _FILES.get((cls.__module__.partition(".")[0], cls.__name__))
        if cls in REGISTERED or file:
            return cls, None if cls in REGISTERED else file
    return None


def recipe_of(cls: type, file: str | None) -> Recipe:
    if file is None:
        return REGISTERED[cls]
    library = cls.__module__.partition(".")[0]
    try:
        return import_module(f"{__package__}.{library}_models.{file}").recipe(cls)
    except (ImportError, AttributeError, KeyError) as error:
        raise PatchError(f"cannot patch {cls.__name__} from this version of {library}: {error}") from error


def upgrade_for(cls: type) -> str | None:
    """The likely cure of a refusal, where the class's library is older than those that the steps were written for."""
    library = cls.__module__.partition(".")[0]
    if library not in OLDEST or TorchVersion(found := import_module(library).__version__) >= OLDEST[library]:
        return None
    return f"{library} {found} is too old. Upgrade it with: pip install '{library}>={OLDEST[library]}'"
