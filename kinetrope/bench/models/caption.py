"""A pretrained SmolVLM captioning a real photo, patched and stock. It downloads 500 MB from the hub once."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

from matplotlib import cbook
from PIL import Image
from torch import Tensor

from kinetrope.bench.account import UNCOUNTABLE
from kinetrope.bench.peers import COMPILE, Absent, absent
from kinetrope.bench.problem import Benchmark
from kinetrope.integrations.patching import patch
from kinetrope.verify.problem import Case, Filler, Workload, bytes_of, make_case

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


class Caption(Workload):
    new_tokens: int = 100  # at most

    @property
    def shape(self) -> str:
        return f"one 512×512 view, up to {self.new_tokens} tokens"

    def build(self, fill: Filler) -> Benchmark:
        if fill.device.type == "meta":
            raise Absent(UNCOUNTABLE)
        try:
            from transformers import AutoModelForImageTextToText, AutoProcessor

            stock = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=fill.dtype).to(fill.device)
            processor = AutoProcessor.from_pretrained(MODEL)
        except (ImportError, OSError) as error:
            raise Absent(f"needs transformers, and {MODEL} from the hub ({type(error).__name__})") from None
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
    yield make_case("caption", "smolvlm", Caption(), {}, {"new_tokens": 2})
