"""From a block's logits to a candidate and a confidence for each position, all on the logits' device."""

import torch
from torch import Tensor

from kinetrope import ops
from kinetrope._tensors import widened
from kinetrope.pipelines.llada2.settings import BlockDenoiseConfig


class Sampler:
    """Draws from its own generator if it has a seed, and otherwise from torch's."""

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
