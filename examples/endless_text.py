"""Generate far past a model's training length, in fixed memory.

python examples/endless_text.py "Tell me a story that never ends." --tokens 10000
"""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import kinetrope
from kinetrope.integrations import RingCache


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate text through a RingCache.")
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2000, help="how many to generate")
    parser.add_argument("--window", type=int, default=256, help="how many each token sees")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    kinetrope.patch(model)
    turns = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    cache = RingCache(options.window, sink=4)
    model.generate(
        **prompt,
        cache=cache,
        min_new_tokens=options.tokens,
        max_new_tokens=options.tokens,
        do_sample=True,
        streamer=TextStreamer(tokenizer, skip_prompt=True),
    )
    print(f"{cache.get_seq_length()} tokens went through a cache of {cache.nbytes / 2**20:.1f} MiB.")


if __name__ == "__main__":
    main()
