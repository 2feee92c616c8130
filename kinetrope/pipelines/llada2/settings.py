"""The settings of a generation."""

from dataclasses import dataclass
from typing import Annotated

import torch
from msgspec import Meta

from kinetrope._checks import check_choice
from kinetrope.models.configs import Count, Finite, Index, Limit, NonNegative, Size, validate
from kinetrope.models.quantized import EIGHT_BITS_BY_NAME


@dataclass(frozen=True, kw_only=True)
class BlockDenoiseConfig:
    """How `BlockDenoiseLoop` fills in masks. The ids are those of the published tokenizer.

    Attributes:
        steps: the most passes for a block's masks. Each commits at least its share of `block_length`.
        gen_length: the most tokens returned.
        threshold: a pass commits every candidate more probable than this. At 1 or more it commits only its share.
        minimal_topk: caps `steps` at `gen_length // minimal_topk`. It is not a minimum for each pass.
        temperature: 0 leaves the logits unscaled. Only `do_sample` chooses between drawing and the argmax.
        top_k, top_p: filters. Confidence is measured after them, and after the temperature.
        eos_early_stop: stop inside a block, once no mask is left before an EOS. A finished block with one always stops.
        eos_id: None never stops before `gen_length`.
        editing_threshold: turns on LLaDA2.1's editing, for which 0.5 is usual: a token of the current block gives way
            to a candidate more probable than this. Greedy confidence then ignores the temperature and the filters.
        max_post_steps: with editing, a block with no masks left gets at most this many passes and one more.
        quota: LLaDA2.1's own loop, usually with 1. A pass commits at least this many tokens, whatever `steps` and
            `minimal_topk` say. An `editing_threshold` of 0 then leaves editing on, and a block with no masks left
            gets at most `max_post_steps` passes.
        predictive_offload_enabled, jump_steps: ask the model to refresh its resident experts every `jump_steps`
            steps of a block. It is always asked throughout the first block.
        collect_stats: keep a record of each step.
        prefix_cache: keep the keys and values of finished blocks, instead of running the whole window at every step.
        cuda_graphs: with the cache, on a GPU and without offload, replay each pass as a CUDA graph.
        storage: `torch.int8` or `torch.float8_e4m3fn` holds the cache in 8 bits.
    """

    block_length: Size = 32
    steps: Size = 32
    gen_length: Size = 2048
    threshold: NonNegative = 0.9
    minimal_topk: Count = 1
    temperature: NonNegative = 0.0
    top_k: Index | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    do_sample: bool = False
    eos_early_stop: bool = False
    mask_id: Count = 156895
    eos_id: Index | None = 156892
    editing_threshold: Finite | None = None
    max_post_steps: Count = 16
    predictive_offload_enabled: bool = False
    jump_steps: Count = 1
    collect_stats: bool = False
    prefix_cache: bool = True
    cuda_graphs: bool = True
    storage: torch.dtype | None = None
    quota: Limit | None = None

    def __post_init__(self) -> None:
        check_choice("storage", self.storage, (None, *EIGHT_BITS_BY_NAME.values()))
        validate(self)
        if self.storage is not None and not self.prefix_cache:
            raise ValueError("a storage of 8 bits is for the prefix cache, which is turned off")
        if self.eos_id == self.mask_id:
            raise ValueError(f"eos_id and mask_id must differ, got {self.mask_id} for both")
        if self.minimal_topk > self.gen_length:
            raise ValueError(
                f"minimal_topk must be at most gen_length, {self.gen_length}, got {self.minimal_topk}: "
                "that leaves no steps, and so only masks"
            )

    @property
    def _editing(self) -> bool:
        threshold = self.editing_threshold
        return threshold is not None and (threshold > 0 or (threshold == 0 and self.quota is not None))
