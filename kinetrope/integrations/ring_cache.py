"""transformers' caches on a `RingKV`: one of fixed size that can generate without end, and a layer that grows."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer

from kinetrope import ops
from kinetrope._checks import check_int


class RingCache(Cache):
    """Pass it as `cache` to a patched Llama, Qwen2 or Qwen3. Each token sees `window` tokens in all.

    Those are the text's first `sink`, and the latest ones. The sinks are seen as if they came just before the others,
    so no distance grows past the window, however long the text.
    """

    def __init__(self, window: int, sink: int = 4) -> None:
        check_int("window", window, least=1)
        check_int("sink", sink, least=0, most=window - 1)
        super().__init__(layers=[])
        self.window, self.sink = window, sink
        self._rings: dict[int, ops.RingKV] = {}
        self._lengths: dict[int, int] = {}  # the rings' clocks, without a wait for the device
        self._tables: tuple[Any, Any] = None, None
        self._rotary: Any = None  # the model's rotary embedding, which its patch hands over

    @property
    def nbytes(self) -> int:
        return sum(ring.nbytes for ring in self._rings.values())

    def __repr__(self) -> str:
        return f"RingCache(window={self.window}, sink={self.sink})"

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The tokens so far, evicted ones included."""
        return self._lengths.get(layer_idx, 0)

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """A mask need cover only the new tokens."""
        return query_length, self.get_seq_length(layer_idx)

    def reset(self) -> None:
        self._rings, self._lengths, self._tables = {}, {}, (None, None)

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "a RingCache needs a Llama, Qwen2 or Qwen3 whose attention runs on the ops: call kinetrope.patch(model), "
            "whose summary gives the reason for any call that does not"
        )

    def reorder_cache(self, *args: Any) -> NoReturn:
        raise ValueError("a RingCache cannot do beam search: generate with num_beams=1")

    def crop(self, *args: Any) -> NoReturn:
        raise ValueError("a RingCache cannot take tokens back, as assisted and speculative decoding need")

    def batch_repeat_interleave(self, *args: Any) -> NoReturn:
        raise ValueError("a RingCache cannot change its batch: use one for each batch size")

    batch_select_indices = batch_repeat_interleave

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, **norm: Any) -> Tensor:
        """For q and k that are not yet rotated, with `rope`'s options for their `norm`. All are `[B,S,H,D]`."""
        start, tokens = self.get_seq_length(layer), q.shape[1]
        if q.requires_grad or k.requires_grad or v.requires_grad:
            raise ValueError("a RingCache gives no gradients: call the model under torch.no_grad()")
        if self._lengths.get(0, 0) != start + tokens * (layer > 0) or self._lengths.get(layer + 1, start) != start:
            raise ValueError("this RingCache was interrupted between two layers: reset() it, or make another")
        if layer not in self._rings:
            sizes = self.window, 1, *k.shape[2:]
            self._rings[layer] = ops.RingKV(*sizes, streams=len(k), sink=self.sink, dtype=k.dtype, device=k.device)
        ring = self._rings[layer]
        if ring.streams != len(k):
            self.batch_repeat_interleave()
        far, near = self._tables_at(start, tokens, q.device)
        moved = self.sink > 0 and start + tokens > self.window
        q_norm: dict[str, Any] = norm | {"k_weight": None}
        sink_q = ops.rope(q, None, *near, **q_norm)[0] if moved else None
        q, k = ops.rope(q, k, *far, **norm)
        if tokens == 1:
            out = ops.ring_attention(q, k, v, ring, scale=scale, sink_q=sink_q)
            ring.append(k, v)
        else:
            out = self._attend_to_many(ring, max(self.window - start, 0), q, k, v, sink_q, scale)
        self._lengths[layer] = start + tokens
        return out

    def _attend_to_many(
        self, ring: ops.RingKV, room: int, q: Tensor, k: Tensor, v: Tensor, sink_q: Tensor | None, scale: float
    ) -> Tensor:
        """As one token at a time would. The first `room` evict nothing, and each later one has its own window."""
        outs = []
        if room:
            outs.append(ops.ring_attention(q[:, :room], k[:, :room], v[:, :room], ring, scale=scale, causal_block=1))
            ring.append(k[:, :room], v[:, :room])
        if q.shape[1] > room:
            held, sink = ring.state(), self.sink
            keys, values = (held[name][:, :, 0] for name in ("keys", "values"))
            recent = [torch.cat([old[:, sink:], new[:, room:]], 1) for old, new in ((keys, k), (values, v))]
            options: dict[str, Any] = {"scale": scale, "return_lse": True}
            parts = [ops.attention(q[:, room:], *recent, causal_block=1, window=self.window - sink, **options)]
            if sink_q is not None:
                parts.append(ops.attention(sink_q[:, room:], keys[:, :sink], values[:, :sink], **options))
            outs.append(ops.merge_attention(*map(list, zip(*parts, strict=True)))[0])
            ring.append(k[:, room:], v[:, room:])
        return torch.cat(outs, 1)

    def _tables_at(self, start: int, tokens: int, device: torch.device) -> Any:
        """For the tokens' own positions, and for those from which they see the sinks.

        The model's own tables take their angles in float32, which blurs positions beyond some 100,000.
        """
        if self._tables[0] != (start, tokens, device):
            positions = torch.arange(start, start + tokens, device=device)
            both = torch.stack([positions, positions.clamp(max=self.window - 1)])[..., None]
            frequencies = self._rotary.inv_freq.to(device).double()
            cos, sin = (x * self._rotary.attention_scaling for x in ops.rope_table(both, [frequencies]))
            self._tables = (start, tokens, device), list(zip(cos, sin, strict=True))
        return self._tables[1]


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
            elif not torch.compiler.is_compiling() and not torch.is_inference_mode_enabled():
                if self._clock.is_inference():  # and so can be written only there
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
        window = 64  # tokens, in the smallest ring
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
