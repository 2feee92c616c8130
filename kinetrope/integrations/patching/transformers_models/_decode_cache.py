"""A `RingKV` inside the cache that transformers' `generate` makes."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, GenerationMixin

from kinetrope import ops
from kinetrope.integrations._stock_code import stock_code
from kinetrope.integrations.patching._step import Step, patch_on, taking
from kinetrope.integrations.ring_cache import RingCache
from kinetrope.integrations.transformers_internals import PREPARE_CACHE

_SMALLEST_RING = 64  # tokens


def _outside_the_ring(name: str) -> property:
    def get(layer: "RingLayer") -> Tensor | None:
        if layer.ring is not None:
            layer._leave()
        return getattr(layer, name)

    def put(layer: "RingLayer", past: Tensor | None) -> None:
        if past is not None or layer.ring is not None:
            layer._leave()
        setattr(layer, name, past)

    return property(get, put)


class RingLayer(DynamicLayer):
    """One layer's past, in a ring of one-token frames that doubles before it would evict.

    All other code reaches a layer through `keys` and `values`. The first such use moves the past out of the ring, and
    leaves a plain `DynamicLayer`. So whatever transformers or a caller does to a cache works, in-place edits included.

    Attributes:
        left_for: why the ring was given up, or None while it is in use.
    """

    def __init__(self) -> None:
        self.ring: ops.RingKV | None = None
        self.left_for: str | None = None
        self._length = 0  # the ring's clock, without a wait for the device
        self._keys: Tensor | None = None
        self._values: Tensor | None = None
        super().__init__()

    def serves(self, q: Tensor, k: Tensor, v: Tensor, masked: bool) -> bool:
        """Whether `attend` can take these. If not, the ring is given up."""
        if masked:
            self._leave("a mask")
        elif q.requires_grad or k.requires_grad or v.requires_grad:
            self._leave("gradients")  # a ring's past is constant, and has moved on by the time of a backward
        elif self.ring is not None:
            if self._made_for != (k.shape[0], k.dtype, k.device):
                self._leave("another batch, dtype or device")
            elif _is_frozen(self._clock):
                self._leave("use outside inference mode")
        return self.left_for is None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Causal attention over the past and these tokens, which then join it. All are `[B,S,H,D]`."""
        ring = self._ring_with_room(k)
        if self._length:
            out = ops.ring_attention(q, k, v, ring, scale=scale, causal_block=1)
        else:
            out = ops.attention(q, k, v, scale=scale, causal_block=1)  # whose twin needs no mask
        ring.append(k, v)
        self._length += k.shape[1]
        return out

    def decode(self, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, **options: Any) -> Tensor:
        """The same for one token, whose q and k are not yet rotated."""
        out = ops.ring_step(q, k, v, self._ring_with_room(k), cos, sin, **options)
        self._length += 1
        return out

    def _ring_with_room(self, k: Tensor) -> ops.RingKV:
        batch, tokens, heads, head_dim = k.shape
        if self.ring is not None and self._length + tokens <= self.ring.window:
            return self.ring
        window = _SMALLEST_RING
        while window < self._length + tokens:
            window *= 2
        ring = ops.RingKV(window, 1, heads, head_dim, streams=batch, dtype=k.dtype, device=k.device)
        if self.ring is not None:
            ring.append(*self._past(self.ring))
        self.ring, self.device, self.is_initialized = ring, k.device, True
        self._made_for, self._clock = (batch, k.dtype, k.device), ring.clock  # the ring's properties are slower
        return ring

    def _past(self, ring: ops.RingKV) -> tuple[Tensor, Tensor]:
        state = ring.state()
        return state["keys"][:, : self._length, 0], state["values"][:, : self._length, 0]

    def _leave(self, reason: str = "direct use of keys or values") -> None:
        if self.ring is not None:
            self._keys, self._values = (past.transpose(1, 2).contiguous() for past in self._past(self.ring))
            self.ring = None
        if self.left_for is None:
            self.left_for = reason

    keys, values = _outside_the_ring("_keys"), _outside_the_ring("_values")

    def get_seq_length(self) -> int:
        return self._length if self.left_for is None else super().get_seq_length()

    # The properties would cover these three. They are here to give the summary a better reason.

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._leave("an earlier fallback")
        return super().update(*args, **kwargs)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._leave("beam search")
        super().reorder_cache(beam_idx)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            self._leave("cropping")
        super().crop(tokens_to_remove)


def _is_frozen(tensor: Tensor) -> bool:
    """A tensor made in inference mode can be written only there."""
    return not torch.compiler.is_compiling() and tensor.is_inference() and not torch.is_inference_mode_enabled()


def only_grows(cache: Any, layers: slice = slice(None)) -> bool:
    """Whether the cache hands back exactly the tokens it was given, with no unused slots and no window."""
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    return all(type(layer) in (DynamicLayer, RingLayer) for layer in cache.layers[layers])


@taking("generation_config model_kwargs generation_mode batch_size max_cache_length")
def _prepare_cache(model: Any, generation_config: Any, model_kwargs: dict[str, Any], *others: Any) -> Any:
    method, given = patch_on(model), model_kwargs.get("cache")
    result = method.original(generation_config, model_kwargs, *others)
    cache: Any = model_kwargs.get("cache")
    if isinstance(given, RingCache):
        return result
    if given is not None:
        method.count("the caller's own cache")
    elif only_grows(cache):
        # A ring never calls `update`, in which tools compress or quantise the past.
        if any(stock_code(type(each), "update").replaced(each) for each in (cache, *cache.layers[:1])):
            method.count("update was replaced")
        else:
            cache.layers[:] = [RingLayer() for _ in cache.layers]
    elif cache is not None:
        method.count(f"cache_implementation is {generation_config.cache_implementation}")
    return result


DECODE_CACHE = Step("decode cache", GenerationMixin, _prepare_cache, PREPARE_CACHE, always=True)
