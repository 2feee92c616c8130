"""Caption a photo with SmolVLM-256M, running on Kinetrope's ops.

    python examples/caption.py photo.jpg

The caption goes to standard output, and the summary of the patch to standard error.
"""

import argparse
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from PIL import Image

import kinetrope
from kinetrope.media import read_picture

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "Describe this image briefly."


def load_model() -> tuple[Any, Any]:
    # Imported late, so that a wrong path is reported at once.
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    device = "cuda" if torch.cuda.is_available() else "cpu"
    half = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.bfloat16 if half else torch.float32)
    return model.to(device), AutoProcessor.from_pretrained(MODEL)


def caption(model: Any, processor: Any, photo: Image.Image) -> str:
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]
    text = processor.apply_chat_template(question, add_generation_prompt=True)
    # One view of the photo is enough for a caption. Splitting it would run the vision tower on up to 17.
    inputs = processor(text=text, images=[photo], do_image_splitting=False, return_tensors="pt").to(model.device)
    tokens = model.generate(**inputs, max_new_tokens=100, do_sample=False)
    return processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description="Caption a photo with SmolVLM-256M, running on Kinetrope's ops.")
    parser.add_argument("photo", type=Path, help="a picture in any format that Pillow reads")
    parser.add_argument(
        "--backend",
        choices=["auto", "triton", "torch"],
        help="by default the kernels on a GPU and PyTorch elsewhere; without a GPU, triton takes minutes",
    )
    arguments = parser.parse_args()
    try:
        photo = Image.fromarray(read_picture(arguments.photo))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    model, processor = load_model()
    summary = kinetrope.patch(model)
    with kinetrope.backend(arguments.backend) if arguments.backend else nullcontext():
        print(caption(model, processor, photo))
    print(summary, file=sys.stderr)


if __name__ == "__main__":
    main()
