"""Other libraries' models, patched, beside the stock ones with the same weights: diffusers' blocks, and SmolVLM."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, ClassVar

import torch
from matplotlib import cbook
from PIL import Image
from torch import Tensor, nn

from kinetrope.bench.account import UNCOUNTABLE
from kinetrope.bench.peers import COMPILE, OURS_COMPILED, UNQUANTISED, Absent, SetUps, absent, installed
from kinetrope.bench.peers.ops import with_torchao
from kinetrope.bench.problem import Benchmark
from kinetrope.bench.profile import arguments_for, share_weights
from kinetrope.integrations.patching import patch
from kinetrope.integrations.patching.known import sample_of
from kinetrope.verify.accuracy import Function
from kinetrope.verify.builder import EightBits
from kinetrope.verify.problem import Case, Filler, Workload, bytes_of, make_case

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

BlockPair = tuple[nn.Module, nn.Module, dict[str, Any]]  # stock, patched, and their arguments, the tokens first


class _Patched(Workload):
    """A block that its patch can build at any size. Each kind has the attributes of `SampleBlock`."""

    length_fields = ("tokens",)
    in_float32: ClassVar[tuple[str, ...]] = ()  # the weights that `from_pretrained` leaves so

    @property
    def shape(self: Any) -> str:
        return f"{self.tokens}×{self.heads * self.head_dim}, {self.words} text tokens"

    def _lay_out(self: Any, cls: Any) -> nn.Module:
        return sample_of(cls)(self.heads, self.head_dim)[0]

    def _blocks(self: Any, fill: Filler) -> BlockPair:
        try:
            cls = resolve_name(f"diffusers.models.{self.block}")
        except (ImportError, AttributeError):
            raise Absent("needs diffusers 0.43 or later") from None
        with torch.device("meta"):
            stock = self._lay_out(cls).eval()
        patch(patched := copy.deepcopy(stock))
        share_weights((stock, patched), fill, self.in_float32)
        return stock, patched, arguments_for(stock, self.tokens, self.words, fill)

    def build(self, fill: Filler) -> Benchmark:
        from torch.utils.flop_counter import FlopCounterMode

        stock, _, arguments = self._blocks(Filler(torch.device("meta"), fill.dtype))
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            stock(**arguments)
        stock, patched, arguments = self._blocks(fill)
        x = arguments.pop(next(iter(arguments)))
        return Benchmark(
            (x,),
            partial(patched, **arguments),
            partial(stock, **arguments),
            least_bytes=bytes_of(x, x, *stock.parameters()),
            flops=counter.get_total_flops(),
            peers={
                COMPILE: lambda: partial(torch.compile(stock, dynamic=False), **arguments),
                OURS_COMPILED: lambda: partial(torch.compile(patched, dynamic=False), **arguments),
            },
        )


class SampleBlock(_Patched):
    block: str  # its module in `diffusers.models`, and its class
    tokens: int
    heads: int  # the other widths keep their proportions
    head_dim: int
    words: int  # text tokens, where they are a stream of their own


class _Block(_Patched):
    """One that has a class of its own, which stored results name."""

    tokens: int
    heads: int
    words: int = 0

    head_dim = 128


class WanBlock(_Block):
    block = "transformers.transformer_wan.WanTransformerBlock"
    in_float32 = ("scale_shift_table", "norm2")


class FluxBlock(_Block):
    block = "transformers.transformer_flux.FluxTransformerBlock"


class _In8Bits(EightBits, _Block):
    """With `quant`, and with attention in INT8."""

    def build(self, fill: Filler) -> Benchmark:
        problem, (stock, patched, arguments) = super().build(replace(fill)), self._blocks(replace(fill))  # one seed
        x, replaced = arguments.pop(next(iter(arguments))), patch(patched, quant=self.bits, attention="int8").replaced

        def on(backend: str, package: str = "torch") -> Function:
            installed(package, x)
            return import_module("diffusers").attention_backend(backend)(partial(stock, **arguments))

        products = [path for path, step in replaced.items() if "product" in step]
        peers: SetUps = {
            UNQUANTISED: lambda: problem.op,
            OURS_COMPILED: lambda: partial(torch.compile(patched, dynamic=False), **arguments),
            "sdpa-cudnn": partial(on, "_native_cudnn"),
            "sage": partial(on, "sage", "sageattention"),
            "torchao": lambda: partial(with_torchao(copy.deepcopy(stock), self.bits, x, products), **arguments),
        }
        return replace(problem, op=partial(patched, **arguments), peers=problem.peers | peers)


class QuantizedWanBlock(_In8Bits, WanBlock):
    pass


class QuantizedFluxBlock(_In8Bits, FluxBlock):
    pass


class QwenImageBlock(_Block):
    block = "transformers.transformer_qwenimage.QwenImageTransformerBlock"


class H3Block(_Block):
    block = "transformers.transformer_minimax_h3.MiniMaxH3TransformerBlock"

    @property
    def shape(self) -> str:
        return f"{self.tokens}×{96 * self.heads}"

    def _lay_out(self, cls: Any) -> nn.Module:
        """Its heads are together wider than its tokens."""
        widths = {"hidden_size": 96 * self.heads, "ffn_dim": 256 * self.heads, "time_embed_dim": 48 * self.heads}
        heads = {"num_attention_heads": self.heads, "attention_head_dim": self.head_dim}
        return cls(**widths, **heads, norm_eps=1e-5, qk_norm_eps=1e-5)


# The video or image tokens of a usual request, the heads and their size, and the text tokens.
_SAMPLES: dict[str, tuple[Any, ...]] = {
    "wan-vace": ("wan_vace.WanVACETransformerBlock", 32760, 40, 128, 512),
    "wan-animate": ("wan_animate.WanTransformerBlock", 32760, 40, 128, 512),
    "skyreels-v2": ("skyreels_v2.SkyReelsV2TransformerBlock", 32760, 12, 128, 512),
    "helios": ("helios.HeliosTransformerBlock", 12960, 40, 128, 512),
    "flux2": ("flux2.Flux2TransformerBlock", 4096, 48, 128, 512),
    "flux2/single": ("flux2.Flux2SingleTransformerBlock", 4096, 48, 128, 512),
    "hunyuan-video": ("hunyuan_video.HunyuanVideoTransformerBlock", 32760, 24, 128, 256),
    "hunyuan-video/single": ("hunyuan_video.HunyuanVideoSingleTransformerBlock", 32760, 24, 128, 256),
    "hunyuan-video-1.5": ("hunyuan_video15.HunyuanVideo15TransformerBlock", 24336, 16, 128, 1024),
    "sd3": ("attention.JointTransformerBlock", 4096, 24, 64, 333),
    "ltx": ("ltx.LTXVideoTransformerBlock", 7392, 32, 64, 128),
    "ltx-2": ("ltx2.LTX2VideoTransformerBlock", 6144, 32, 128, 128),
    "z-image": ("z_image.ZImageTransformerBlock", 4224, 30, 128, 128),
}


class Caption(Workload):
    """A pretrained SmolVLM captioning a real photo. It downloads 500 MB from the hub once."""

    new_tokens: int = 100  # at most

    pattern = "one 512×512 view, up to {new_tokens} tokens"

    def build(self, fill: Filler) -> Benchmark:
        if fill.device.type == "meta":
            raise Absent(UNCOUNTABLE)
        try:
            from transformers import AutoModelForImageTextToText, AutoProcessor

            stock = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=fill.dtype).to(fill.device)
            processor = AutoProcessor.from_pretrained(SMOLVLM)
        except (ImportError, OSError) as error:
            raise Absent(f"needs transformers, and {SMOLVLM} from the hub ({type(error).__name__})") from None
        patched = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
        patch(patched)
        with cbook.get_sample_data("grace_hopper.jpg") as file:  # type: ignore[union-attr]
            photo = Image.open(file).convert("RGB")
        content = [{"type": "image"}, {"type": "text", "text": "Describe this image briefly."}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

        def caption(model: Any) -> Tensor:
            inputs = processor(text=text, images=[photo], do_image_splitting=False, return_tensors="pt")
            return model.generate(**inputs.to(fill.device), max_new_tokens=self.new_tokens, do_sample=False)

        return Benchmark(
            (),
            partial(caption, patched),
            partial(caption, stock),
            least_bytes=bytes_of(*stock.parameters()),
            peers={COMPILE: absent("generate is compared only with stock")},
            exact=fill.dtype.itemsize == 4,  # in 16 bits a close tie may fall either way
            capturable=False,
        )


def cases() -> Iterator[Case]:
    for name, real in {
        "wan": WanBlock(32760, 40, words=512),  # 14B, 81 frames of 832×480
        "flux": FluxBlock(4096, 24, words=512),  # 1024²
        "qwen-image": QwenImageBlock(6889, 24, words=128),  # 1328²
        "h3": H3Block(59008, 56),  # 209 frames of 1248×768
        **{f"wan/{bits}": QuantizedWanBlock(32760, 40, 512, bits) for bits in ("fp8", "int8")},
        **{f"flux/{bits}": QuantizedFluxBlock(4096, 24, 512, bits) for bits in ("fp8", "int8")},
    }.items():
        medium, small = {"tokens": 384, "heads": 4, "words": real.words // 8}, {"tokens": 7, "heads": 1}
        yield make_case("block", name, real, medium, small | {"words": min(real.words, 3)})
    for name, (block, *sizes) in _SAMPLES.items():
        sampled = SampleBlock(block if "attention" in block else f"transformers.transformer_{block}", *sizes)
        medium, small = {"tokens": 384, "heads": 4, "words": 32}, {"tokens": 7, "heads": 1, "words": 3}
        yield make_case("block", name, sampled, medium, small)
    yield make_case("caption", "smolvlm", Caption(), {}, {"new_tokens": 2})
