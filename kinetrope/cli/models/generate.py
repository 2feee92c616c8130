"""`kinetrope generate`."""

import sys
import time
from typing import Annotated

import typer

from kinetrope.cli import options
from kinetrope.cli.display import print_table, printable, progress_bar
from kinetrope.cli.options import flag, hub_model, number, option

_COUNTERS = ("gpu_tokens", "cpu_tokens", "gpu_calls", "cpu_calls", "promotions", "demotions")


def generate(
    model: Annotated[str, hub_model("inclusionAI/LLaDA2.0-mini")],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="Your turn of the chat.")],
    max_tokens: Annotated[
        int | None, number("The most new tokens; by default 2048, or what the model has room for.")
    ] = None,
    raw: Annotated[bool, flag("--raw", "Continue the prompt as it is, with no chat template.")] = False,
    block_length: Annotated[int, number("The tokens that are denoised together.")] = 32,
    steps: Annotated[int, number("The most passes for a block's masks.")] = 32,
    threshold: Annotated[float, option("P", "A pass commits every token more probable than this.", min=0, max=1)] = 0.9,
    editing_threshold: Annotated[
        float | None, option("P", "Let LLaDA2.1 revise its block; 0.5 is usual.", min=0, max=1)
    ] = None,
    temperature: Annotated[
        float, option("T", "Above 0, draw tokens instead of taking the most probable.", min=0)
    ] = 0.0,
    top_k: Annotated[int | None, number("Draw from the N most probable.")] = None,
    top_p: Annotated[
        float | None, option("P", "Draw from the fewest that add up to more than P.", min=0, max=1)
    ] = None,
    seed: Annotated[int, number("For the draws.", min=0, max=2**63 - 1)] = 0,
    gpu_experts: Annotated[
        int | None, number("Keep at most N of each layer's experts on the GPU; the CPU runs the rest.", min=0)
    ] = None,
    jump_steps: Annotated[int, number("With --gpu-experts, choose the GPU's experts anew every N steps.")] = 1,
    no_cache: Annotated[bool, flag("--no-cache", "Rerun the whole window at every step.")] = False,
    stats: Annotated[bool, flag("--stats", "After the text, print a row for each pass.")] = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    quant: options.Quant = None,
    kv: options.Kv = None,
    quota: Annotated[int | None, number("LLaDA2.1's own loop: a pass commits at least N tokens; 1 is usual.")] = None,
) -> None:
    """Answer a prompt with LLaDA2. Each block of text is printed as it is finished."""
    if (top_k is not None or top_p is not None) and not temperature:
        raise ValueError("--top-k and --top-p narrow a draw: pass --temperature too, such as --temperature 1")
    if jump_steps != 1 and gpu_experts is None:
        raise ValueError("--jump-steps paces the offload: pass --gpu-experts too")

    from kinetrope.models import LLaDA2Config
    from kinetrope.models.checkpoint import Checkpoint
    from kinetrope.models.configs import read_config
    from kinetrope.pipelines import BlockDenoiseConfig, BlockDenoiseLoop, BlockDenoiseStepStats, LLaDA2
    from kinetrope.pipelines.llada2.model import check_generation, check_length
    from kinetrope.pipelines.llada2.text import Tokenizer

    where = options.choose_placement(device, dtype)
    storage = options.choose_storage(quant, kv, **where)
    checkpoint = Checkpoint(model, revision)
    sizes, tokenizer = read_config(checkpoint, LLaDA2Config.from_dict), Tokenizer(checkpoint)
    prompt_ids = tokenizer.encode(prompt, chat=not raw)
    room = max(sizes.max_position_embeddings - len(prompt_ids), 1)
    check_length(sizes, len(prompt_ids), max_tokens or 1)
    config = BlockDenoiseConfig(
        block_length=block_length,
        steps=steps,
        gen_length=max_tokens or min(BlockDenoiseConfig.gen_length, room),
        threshold=threshold,
        editing_threshold=editing_threshold,
        do_sample=temperature > 0,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        mask_id=tokenizer.mask_id,
        eos_id=tokenizer.eos_id,
        # An EOS that editing may yet revise should not end the block.
        eos_early_stop=not (editing_threshold or (quota and editing_threshold == 0)),
        predictive_offload_enabled=gpu_experts is not None,
        jump_steps=jump_steps,
        prefix_cache=not no_cache,
        collect_stats=True,
        storage=storage,
        quota=quota,
    )
    check_generation(sizes, config, prompt_ids)  # so that a bad setting costs no download of weights

    with progress_bar(1, "loading"):
        network = LLaDA2.from_pretrained(model, revision=revision, gpu_experts=gpu_experts, quant=quant, **where)
    offload = network.offload
    if gpu_experts is not None:
        resident, holder = offload.gpu_expert_budget_per_layer, where["device"]
        print(f"{resident} of each layer's {sizes.num_experts} experts are resident on {holder}.", file=sys.stderr)

    loop = BlockDenoiseLoop(config, network, offload.take_stats if offload.enabled else None)
    decode, began = tokenizer.decoder(), time.perf_counter()
    tokens: list[int] = []
    records: list[BlockDenoiseStepStats] = []
    try:
        for new_tokens, new_records in loop.stream(prompt_ids, seed=seed):
            print(printable(decode(new_tokens), lines=True), end="", flush=True)
            tokens += new_tokens
            records += new_records
    finally:
        print(flush=True)
    seconds = time.perf_counter() - began

    if stats:
        counters, rows = _COUNTERS if offload.enabled else (), []
        for step in records:
            counts = step.block, step.step, step.active_tokens, step.transferred_tokens, step.edited_tokens
            offloaded = [getattr(step.offload_stats, counter) for counter in counters]
            rows.append([*map(str, counts), f"{step.elapsed_ms:.1f}", *map(str, offloaded)])
        print()
        print_table(("block", "step", "masks", "committed", "edited", "ms", *counters), rows, text_columns=0)
    if tokens[-1] != config.eos_id:
        print(f"Stopped at the limit of {config.gen_length} new tokens.", file=sys.stderr)
    print(
        f"{len(tokens)} tokens in {seconds:.2f} s and {len(records)} passes: "
        f"{len(tokens) / seconds:.1f} tokens per second, {len(tokens) / len(records):.2f} tokens per pass.",
        file=sys.stderr,
    )
