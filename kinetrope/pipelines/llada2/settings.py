"""The settings of a generation."""

from dataclasses import dataclass

import torch

from kinetrope._checks import check_choice, check_int, check_number
from kinetrope.models.configs import check_fields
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

    block_length: int = 32
    steps: int = 32
    gen_length: int = 2048
    threshold: float = 0.9
    minimal_topk: int = 1
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    do_sample: bool = False
    eos_early_stop: bool = False
    mask_id: int = 156895
    eos_id: int | None = 156892
    editing_threshold: float | None = None
    max_post_steps: int = 16
    predictive_offload_enabled: bool = False
    jump_steps: int = 1
    collect_stats: bool = False
    prefix_cache: bool = True
    cuda_graphs: bool = True
    storage: torch.dtype | None = None
    quota: int | None = None

    def __post_init__(self) -> None:
        check_fields(self, threshold=0, minimal_topk=0, temperature=0, mask_id=0, max_post_steps=0, jump_steps=0)
        check_choice("storage", self.storage, (None, *EIGHT_BITS_BY_NAME.values()))
        if self.storage is not None and not self.prefix_cache:
            raise ValueError("a storage of 8 bits is for the prefix cache, which is turned off")
        for name in ("top_k", "eos_id"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), least=0)
        if self.quota is not None:
            check_int("quota", self.quota, least=1)
        if self.editing_threshold is not None:
            check_number("editing_threshold", self.editing_threshold)
        if self.top_p is not None:
            check_number("top_p", self.top_p, least=0)
            if self.top_p > 1:
                raise ValueError(f"top_p must be at most 1, got {self.top_p}")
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
