"""Block masked diffusion: each block starts as masks, and each pass commits the candidates it is surest of.

A step reads its candidates from the device once. The rules then run on the host, where a block is a short list.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Annotated, Protocol, runtime_checkable

import torch
from msgspec import Meta
from torch import Tensor

from kinetrope import ops
from kinetrope._checks import FLOATS, INDICES, check_choice, check_int, check_seed, check_tensor, check_type
from kinetrope._tensors import widened
from kinetrope.models.configs import Count, Finite, Index, Limit, NonNegative, Size, validate
from kinetrope.models.quantized import EIGHT_BITS_BY_NAME
from kinetrope.pipelines.llada2.offload import TideOffloadStats

Pass = Callable[[Tensor, bool], Tensor]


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


@runtime_checkable
class BlockForward(Protocol):
    """A model that `BlockDenoiseLoop` can drive. One that keeps nothing between passes can be a bare pass instead.

    The loop never writes the mask, nor any of the model's `barred_ids`, if it has that attribute.
    """

    def start_generation(self, config: BlockDenoiseConfig, prompt: list[int]) -> Pass:
        """Refuse what cannot be generated, or return this generation's pass: `(window, refresh) -> logits`.

        `window` is int64 `[n·block_length]` on the CPU, from the start of the prompt to the end of the current block.
        All but that block is final, so it may be cached. `refresh` says when to move offloaded experts. The logits
        are `[rows, vocabulary]`, on any device, and their last `block_length` rows predict the block, with no shift.
        """


@dataclass(frozen=True)
class BlockDenoiseStepStats:
    """One pass. `block` counts from the start of the prompt, and `active_tokens` is the masks before the pass."""

    block: int
    step: int
    elapsed_ms: float
    active_tokens: int
    transferred_tokens: int
    edited_tokens: int = 0
    offload_stats: TideOffloadStats | None = None


Generated = tuple[list[int], list[BlockDenoiseStepStats]]


class BlockDenoiseLoop:
    """Generates one sequence at a time.

    Args:
        forward: an `LLaDA2`, another `BlockForward`, or a function `(window, refresh) -> logits` as described there.
        offload_stats: returns the counters since its last call, for the step records: `model.offload.take_stats`.
    """

    def __init__(
        self,
        config: BlockDenoiseConfig,
        forward: BlockForward | Pass,
        offload_stats: Callable[[], TideOffloadStats] | None = None,
    ) -> None:
        check_type("config", config, BlockDenoiseConfig)
        if not isinstance(forward, BlockForward) and not callable(forward):
            raise TypeError(f"forward must be a model with start_generation or a function, got {forward!r:.80}")
        check_type("offload_stats", offload_stats, (Callable, type(None)), "be a function or None")
        self.config, self.forward, self.offload_stats = config, forward, offload_stats

    def generate(self, prompt_ids: Sequence[int] | Tensor, *, seed: int | None = None) -> Generated:
        """The new tokens, up to and with the first EOS, and the step records if the config collects them.

        With `do_sample`, one `seed` gives one result on one kind of device. Without a seed, torch's generator draws.
        """
        blocks = list(self.stream(prompt_ids, seed=seed))
        return [token for tokens, _ in blocks for token in tokens], [step for _, steps in blocks for step in steps]

    def stream(self, prompt_ids: Sequence[int] | Tensor, *, seed: int | None = None) -> Iterator[Generated]:
        """What `generate` returns, in parts: each block's share as soon as the block is finished."""
        prompt = _read_prompt(prompt_ids)
        if seed is not None:
            check_seed(seed)
        return _Generation(self, prompt, seed).blocks()


class _Generation:
    def __init__(self, loop: BlockDenoiseLoop, prompt: list[int], seed: int | None) -> None:
        config, forward = loop.config, loop.forward
        self.config, self.sample, self.offload_stats = config, Sampler(config, seed), loop.offload_stats
        self.run = forward.start_generation(config, list(prompt)) if isinstance(forward, BlockForward) else forward
        self.barred = [config.mask_id, *getattr(forward, "barred_ids", ())]
        self.start, self.end = len(prompt), len(prompt) + config.gen_length
        self.tokens = prompt + [config.mask_id] * (config.gen_length + -self.end % config.block_length)
        self.window = torch.tensor(self.tokens, device="cpu")  # the same, as the model takes it

    def blocks(self) -> Iterator[Generated]:
        size = self.config.block_length
        if self.config.collect_stats and self.offload_stats:
            self.offload_stats()  # what earlier work counted is not this generation's
        for first in range(self.start - self.start % size, self.end, size):
            records = self._denoise(range(first, first + size))
            new = self.tokens[max(first, self.start) : min(first + size, self.end)]
            if self.config.eos_id in new:
                yield new[: new.index(self.config.eos_id) + 1], records
                return
            yield new, records

    def _denoise(self, block: range) -> list[BlockDenoiseStepStats]:
        config, tokens = self.config, self.tokens
        steps = min(config.steps, config.gen_length // max(config.minimal_topk, 1))
        records: list[BlockDenoiseStepStats] = []
        step = passes_without_masks = 0
        while config.quota or step < steps:
            masked = [i for i in block if i >= self.start and tokens[i] == config.mask_id]
            may_edit = config._editing and passes_without_masks < config.max_post_steps + (not config.quota)
            if not masked and not may_edit:
                break
            began = time.perf_counter()
            candidate, confidence = self._predict(block, step)
            quota = config.quota or len(block) // steps + (step < len(block) % steps)
            commits = [i for i in masked if confidence[i] > config.threshold]
            if len(commits) < quota:  # then the surest fill it, and a tie goes to the earlier one
                commits = sorted(masked, key=confidence.__getitem__, reverse=True)[:quota]
            edits = self._edits(block, candidate, confidence)
            for i in commits + edits:
                tokens[i] = candidate[i]
            self.window[block.start : block.stop] = torch.tensor(tokens[block.start : block.stop], device="cpu")

            if config.collect_stats:
                elapsed_ms = (time.perf_counter() - began) * 1e3
                counts = len(masked), len(commits), len(edits)
                counters = self.offload_stats() if self.offload_stats else None
                records.append(BlockDenoiseStepStats(block.start // len(block), step, elapsed_ms, *counts, counters))
            if self._stops_early(commits + edits) or not (masked or edits):
                break
            step += bool(masked)
            passes_without_masks += not masked
        return records

    @torch.no_grad()
    def _predict(self, block: range, step: int) -> tuple[dict[int, int], dict[int, float]]:
        """Each position's candidate and confidence."""
        config = self.config
        due = config.predictive_offload_enabled and step % max(config.jump_steps, 1) == 0
        logits = self.run(self.window[: block.stop].clone(), block.start <= self.start or due)
        check_tensor("forward's result", logits, FLOATS, "rows,vocabulary")
        if len(logits) < len(block):
            raise ValueError(f"forward's result must have a row for the block's {len(block)} tokens, got {len(logits)}")
        candidates, confidences = self._choose(logits[-len(block) :])
        if any(map(math.isnan, confidences)):
            raise ValueError("the model's logits are not finite: its weights are damaged, or float16 overflowed")
        return dict(zip(block, map(int, candidates), strict=True)), dict(zip(block, confidences, strict=True))

    def _choose(self, logits: Tensor) -> tuple[list[float], list[float]]:
        """A barred candidate is rare, so only then is the choice made again, from the probability that it left."""
        candidates, confidences = torch.stack([x.double() for x in self.sample(logits)]).tolist()
        if rows := [row for row, token in enumerate(candidates) if token in self.barred]:
            barred = torch.tensor([token for token in self.barred if token < logits.shape[1]], device=logits.device)
            others = torch.stack([x.double() for x in self.sample(logits[rows].index_fill(1, barred, -torch.inf))])
            for row, token, share in zip(rows, *others.tolist(), strict=True):
                candidates[row], confidences[row] = token, share * (1 - confidences[row])
        return candidates, confidences

    def _edits(self, block: range, candidate: dict[int, int], confidence: dict[int, float]) -> list[int]:
        threshold = self.config.editing_threshold
        if threshold is None or not self.config._editing:
            return []
        settled = (i for i in block if i >= self.start and self.tokens[i] != self.config.mask_id)
        return [i for i in settled if candidate[i] != self.tokens[i] and confidence[i] > threshold]

    def _stops_early(self, written: list[int]) -> bool:
        config = self.config
        if not config.eos_early_stop or not any(self.tokens[i] == config.eos_id for i in written):
            return False
        # The search starts after the prompt, which may hold an EOS from an earlier turn.
        marks = (token for token in self.tokens[self.start :] if token in (config.eos_id, config.mask_id))
        return next(marks, None) == config.eos_id


def _read_prompt(prompt_ids: Sequence[int] | Tensor) -> list[int]:
    if isinstance(prompt_ids, Tensor):
        check_tensor("prompt_ids", prompt_ids, INDICES, "P")
        prompt_ids = prompt_ids.tolist()
    if not isinstance(prompt_ids, (list, tuple, range)) or not all(isinstance(i, Integral) for i in prompt_ids):
        raise TypeError(f"prompt_ids must be one sequence's token ids, as a list or a tensor, got {prompt_ids!r:.80}")
    prompt = [int(token) for token in prompt_ids]
    for extreme in (min(prompt, default=0), max(prompt, default=0)):
        check_int("each of prompt_ids", extreme, least=0)
    return prompt


class Sampler:
    """From logits to a candidate and a confidence for each row, on their device. Without a seed, torch draws."""

    def __init__(self, config: BlockDenoiseConfig, seed: int | None) -> None:
        self._config, self._seed = config, seed
        self._generator: torch.Generator | None = None

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        config = self._config
        top_k, top_p = config.top_k or 0, 1.0 if config.top_p is None else config.top_p
        if not config.do_sample and config._editing:
            return ops.token_confidence(logits)
        if not config.do_sample and not top_k and top_p == 1:
            return ops.token_confidence(logits, temperature=config.temperature)

        # The largest becomes 0 first, and the temperature stays within float32, so that none gives NaN.
        scaled = (widened(logits) - logits.amax(-1, keepdim=True)) / max(config.temperature or 1.0, 1e-30)
        kept = keep_top_p(keep_top_k(scaled, top_k), top_p)
        return self._draw(kept.softmax(-1)) if config.do_sample else ops.token_confidence(kept)

    def _draw(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        if self._generator is None and self._seed is not None:
            self._generator = torch.Generator(probabilities.device).manual_seed(self._seed)
        # A race of exponential clocks, as in torch.multinomial, which on a NaN would take the GPU down with an assert.
        waits = torch.empty_like(probabilities).exponential_(generator=self._generator)
        tokens = (probabilities / waits).argmax(-1)
        return tokens, probabilities.gather(-1, tokens[:, None])[:, 0]


def keep_top_k(logits: Tensor, k: int) -> Tensor:
    """Drops what is below the k-th largest, so ties with it stay."""
    if not 0 < k < logits.shape[-1]:
        return logits
    return logits.masked_fill(logits < logits.topk(k).values[:, -1:], -torch.inf)


def keep_top_p(logits: Tensor, p: float) -> Tensor:
    """Keeps the shortest descending run whose probabilities add up to more than p."""
    if p >= 1:
        return logits
    ranked, order = logits.sort(descending=True, stable=True)
    enough = ranked.softmax(-1).cumsum(-1)[:, :-1] > p
    return logits.masked_fill(torch.zeros_like(logits, dtype=torch.bool).scatter_(-1, order[:, 1:], enough), -torch.inf)
