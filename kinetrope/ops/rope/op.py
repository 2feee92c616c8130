"""Rotary position embedding: the op, with the QK norm that usually comes before it, and its tables."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from kinetrope import _checks
from kinetrope._checks import FLOATS, WIDEST_ROW, check_choice, check_number, check_shape, check_tensor, check_type
from kinetrope._tensors import may_overwrite, widened
from kinetrope.kernels.rope.call import RopeBackwardCall, RopeCall
from kinetrope.ops.shuffle.op import PackedGrids, read_sizes, runs_of
from kinetrope.runtime import TRITON, Gradients, Op, fresh_like, named, own_routes, public, triton_route

OptionalKeys = TypeVar("OptionalKeys", Tensor, None)
_REALS = (*FLOATS, *_checks.INDICES, torch.int16, torch.int8, torch.uint8)


@public
def rope(
    q: Tensor,
    k: OptionalKeys,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    norm: str | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    q_mean_square: Tensor | None = None,
    k_mean_square: Tensor | None = None,
) -> tuple[Tensor, OptionalKeys]:
    """Normalise and rotate q and k, in one launch.

    Pair `(a, b)` becomes `(a·cos − b·sin, a·sin + b·cos)`. Pair j is channels `(j, j + P)`, or `(2j, 2j + 1)` if
    `interleaved`; channels from 2P on pass through. Norm and rotation are in float32, rounded once at the end.

    Args:
        q: `[B,S,H,D]` or `[T,H,D]`.
        k: alike with its own head count, or None, which comes back as None.
        cos, sin: `[S,P]` or `[B,S,P]` (B may be 1), with 2P ≤ D. They get no gradient. `[B,S,H,P]` gives each head
            its own angles, where q and k have equally many heads.
        norm: first apply `x / sqrt(mean(x²) + eps) · weight`, over each `"head"` or over a whole `"token"`.
        q_weight, k_weight: optional; `[D]` for `"head"`, `[H·D]` for `"token"`.
        q_mean_square, k_mean_square: `[B,S]` or `[T]`, float32, to use as `mean(x²)` with `norm="token"` when
            the heads are split across ranks. They get a gradient.
    """
    _check_constant(cos, sin)
    if isinstance(q_mean_square, Tensor):  # they are small, and the kernels take no strides for them
        q_mean_square = q_mean_square.contiguous()
    if isinstance(k_mean_square, Tensor):
        k_mean_square = k_mean_square.contiguous()
    outputs = ROPE(RopeCall(q, k, cos, sin, q_weight, k_weight, q_mean_square, k_mean_square, interleaved, norm, eps))
    return outputs[0], k if k is None else outputs[1]


@public
def rope_with_value_residual(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    first_v: Tensor,
    share: Tensor,
    *,
    interleaved: bool = False,
    norm: str | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """`rope` of q and k, and in the same launch `v + share · (first_v − v)`, which mixes in a first layer's values.

    Args:
        v, first_v: like k.
        share: a tensor with no axes.
    """
    _check_constant(cos, sin)
    check_tensor("k", k, FLOATS)
    check_tensor("v", v, FLOATS)
    q, k, v = ROPE(RopeCall(q, k, cos, sin, q_weight, k_weight, None, None, interleaved, norm, eps, v, first_v, share))
    return q, k, v


def _check_constant(cos: Tensor, sin: Tensor) -> None:
    if torch.is_grad_enabled() and (getattr(cos, "requires_grad", False) or getattr(sin, "requires_grad", False)):
        raise ValueError("cos and sin get no gradient, but one of them requires it: pass them detached")


def _twin(call: RopeCall) -> list[Tensor]:
    outputs = []
    for given, weight, mean_square in call.sides.values():
        if given is None:
            continue
        x = widened(given)
        if call.norm is not None:
            x = _normalise(x, call.norm, weight, mean_square, call.eps)
        cos, sin = (table if table.dim() == 4 else table.unsqueeze(-2) for table in (call.cos, call.sin))
        x = _rotate(x, cos.to(x.dtype), sin.to(x.dtype), call.interleaved)
        outputs.append(x.to(given.dtype).contiguous())
    if call.v is not None and call.first_v is not None and call.share is not None:
        v = widened(call.v)
        outputs.append((v + call.share.to(v.dtype) * (call.first_v - v)).to(call.v.dtype).contiguous())
    return outputs


def _normalise(x: Tensor, norm: str, weight: Tensor | None, mean_square: Tensor | None, eps: float) -> Tensor:
    if mean_square is None:
        mean_square = x.square().mean(-1 if norm == "head" else (-2, -1), keepdim=True)
    else:
        mean_square = mean_square.to(x.dtype)[..., None, None]
    x = x * torch.rsqrt(mean_square + eps)
    return x if weight is None else x * weight.to(x.dtype).reshape(x.shape[-1 if norm == "head" else -2 :])


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Plain products and sums only. A CPU fuses others differently at a vector's tail, so equal rows would differ."""
    pairs, side = cos.shape[-1], -1 if interleaved else -2
    turning = x[..., : 2 * pairs]
    a, b = turning.unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(side)
    partners, cos, sin = (torch.stack(both, side).flatten(-2) for both in ((b, a), (cos, cos), (-sin, sin)))
    turned = (turning * cos).add_(partners.mul_(sin)) if may_overwrite(x) else turning * cos + partners * sin
    return turned if 2 * pairs == x.shape[-1] else torch.cat((turned, x[..., 2 * pairs :]), -1)


def _check(call: RopeCall) -> None:
    q, k, cos, sin, interleaved, norm = call.q, call.k, call.cos, call.sin, call.interleaved, call.norm
    check_tensor("q", q, FLOATS, "B,S,H,D", "T,H,D")
    tokens, head_dim = q.shape[:-2], q.shape[-1]
    if k is not None:
        check_tensor("k", k, [q.dtype], "B,S,H,D" if q.dim() == 4 else "T,H,D", beside=("q", q))
        check_shape("k", k, (*tokens, k.shape[-2], head_dim), why="q's, but for the heads")
    check_tensor("cos", cos, FLOATS, *(("S,P", "B,S,P", "B,S,H,P") if q.dim() == 4 else ("T,P",)), beside=("q", q))
    rows = (tokens[-1], cos.shape[-1])
    if cos.dim() == 4:
        for side in (q, q if k is None else k):
            shapes = ((size, *side.shape[1:3], rows[1]) for size in (1, len(q)))
            check_shape("cos", cos, *shapes, why="one for each head")
    else:
        batched = [(1, *rows), (len(q), *rows)] if q.dim() == 4 else []
        check_shape("cos", cos, rows, *batched, why="a row for each token")
    check_tensor("sin", sin, FLOATS, cos.shape, why="as cos", beside=("q", q))
    if 2 * cos.shape[-1] > head_dim:
        raise ValueError(
            f"cos must have at most {head_dim // 2} columns, one for each pair of channels, got {cos.shape[-1]}"
        )
    check_type("interleaved", interleaved, bool)
    check_choice("norm", norm, (None, "head", "token"))
    check_number("eps", call.eps, least=0)
    for name, (x, weight, mean_square) in call.sides.items():
        _check_norm(name, x, weight, mean_square, norm)
    if k is not None and (call.q_mean_square is None) != (call.k_mean_square is None):
        raise ValueError("q_mean_square and k_mean_square must be given together, got only one")
    if k is not None and call.v is not None:
        check_tensor("v", call.v, [q.dtype], k.shape, why="as k", beside=("q", q))
        check_tensor("first_v", call.first_v, [q.dtype], k.shape, why="as k", beside=("q", q))
        check_tensor("share", call.share, FLOATS, (), why="one number", beside=("q", q))


def _check_norm(
    name: str, x: Tensor | None, weight: Tensor | None, mean_square: Tensor | None, norm: str | None
) -> None:
    if x is None:
        if weight is not None or mean_square is not None:
            raise ValueError(f"{name}_weight and {name}_mean_square must be None, as {name} is, got a tensor")
        return
    covered = x.shape[-1] * (x.shape[-2] if norm == "token" else 1)
    if covered > WIDEST_ROW:
        raise ValueError(f"{name} must have at most {WIDEST_ROW} channels to a head, or to a norm, got {covered}")
    if weight is not None:
        if norm is None:
            raise ValueError(f"{name}_weight needs norm='head' or 'token', got norm=None")
        check_tensor(f"{name}_weight", weight, FLOATS, (covered,), why=f"norm={norm!r}", beside=(name, x))
    if mean_square is not None:
        if norm != "token":
            raise ValueError(f"{name}_mean_square needs norm='token', got norm={norm!r}")
        tokens, dtypes = x.shape[:-2], (torch.float32, torch.promote_types(x.dtype, torch.float32))
        check_tensor(f"{name}_mean_square", mean_square, dtypes, tokens, why="one for each token", beside=(name, x))


def _keep(call: Any, outputs: list[Tensor]) -> tuple[RopeCall, list[Tensor]]:
    return replace(call, q=None, k=None) if call.norm is None else call, []


def _backward(call: RopeCall, outputs: Sequence[Tensor], grads: Sequence[Tensor], wanted: set[str]) -> Gradients:
    found: dict[str, Tensor | None] = {}
    for grad, (name, (x, weight, mean_square)) in zip(grads, call.sides.items(), strict=False):
        side = RopeBackwardCall(grad, x, call.cos, call.sin, weight, mean_square, call.interleaved, call.norm, call.eps)
        places = {name: grad, f"{name}_weight": weight, f"{name}_mean_square": mean_square}
        found.update(named(_ROPE_BACKWARD(side, TRITON), **places))
    if call.v is not None and call.first_v is not None and call.share is not None:
        grad = widened(grads[2])
        share, gap = call.share.to(grad.dtype), call.first_v - widened(call.v)
        mixed = {"v": grad * (1 - share), "first_v": grad * share, "share": (grad * gap).sum()}
        found |= {name: value.to(getattr(call, name).dtype) for name, value in mixed.items()}
    return found


ROPE = Op(
    "rope",
    RopeCall,
    own_routes(_twin, "forward:plan_rope", "cpu:plan_rope"),
    fake=lambda call: fresh_like(call.q, call.k, call.v),
    check=_check,
    keep=_keep,
    backward=_backward,
)
_ROPE_BACKWARD = Op(
    "rope_backward",
    RopeBackwardCall,
    [triton_route("backward:plan_rope_backward")],
    fake=lambda call: fresh_like(call.grad, call.weight, call.mean_square),
)


def rope_table(positions: Tensor, freqs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """cos and sin, float32 `[..., P]`, of the angles `positions[..., a] · freqs[a]`, joined in axis order.

    The angles are computed in float64 whatever autocast says, so positions have no upper limit. A forward
    pass builds one table for all its layers, so plain PyTorch serves.

    Args:
        positions: `[..., A]`, integer or real.
        freqs: a 1-D float64 tensor for each axis. For a CUDA graph, keep them on the positions' device.
    """
    check_tensor("positions", positions, _REALS)
    _check_freqs(freqs)
    if positions.dim() == 0 or positions.shape[-1] != len(freqs):
        raise ValueError(
            f"positions must have shape [..., {len(freqs)}], a column for each of freqs, got {list(positions.shape)}"
        )
    exact = positions.double()
    axes = [exact[..., axis, None] * freq.to(exact.device) for axis, freq in enumerate(freqs)]
    angles = torch.cat(axes, -1) if len(axes) > 1 else axes[0]
    return angles.cos().float(), angles.sin().float()


def _check_freqs(freqs: Sequence[Tensor]) -> None:
    check_type("freqs", freqs, (list, tuple), "be a list with one tensor for each axis")
    if not freqs:
        raise ValueError("freqs must hold at least one tensor, got none")
    for axis, freq in enumerate(freqs):
        check_tensor(f"freqs[{axis}]", freq, [torch.float64], "P")


def rope_table_2d(
    grids: Sequence[Sequence[int]] | PackedGrids,
    head_dim: int,
    *,
    theta: float = 10000.0,
    start: int = 0,
    axes: str = "yx",
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor]:
    """cos and sin, float32 `[T, head_dim / 2]`, for packed images in raster order.

    Args:
        grids: each image's `(height, width)`.
        head_dim: a multiple of 4. Each axis gets the frequencies `theta**(-4k / head_dim)`, for k below a quarter.
        start: the number of the first row and column.
        axes: `"yx"` puts the row's angles first, `"xy"` the column's.
        device: by default that of `grids` if it is a `PackedGrids`, else torch's.
    """
    sizes = read_sizes(grids)
    _checks.check_int("head_dim", head_dim, least=4)
    if head_dim % 4:
        raise ValueError(f"head_dim must be a multiple of 4, got {head_dim}")
    check_number("theta", theta)
    if theta <= 0:
        raise ValueError(f"theta must be positive, got {theta}")
    _checks.check_int("start", start, least=-(2**53), most=2**53)
    check_choice("axes", axes, ("yx", "xy"))
    if device is None and isinstance(grids, PackedGrids):
        device = grids.device

    positions = [torch.empty((0, 2), dtype=torch.int64, device=device)]
    for count, height, width in runs_of(sizes):
        y, x = torch.meshgrid(torch.arange(height, device=device), torch.arange(width, device=device), indexing="ij")
        positions.append(torch.stack((y, x) if axes == "yx" else (x, y), -1).flatten(0, 1).repeat(count, 1))
    freq = theta ** (torch.arange(head_dim // 4, dtype=torch.float64, device=device) * (-4 / head_dim))
    return rope_table(torch.cat(positions) + start, [freq, freq])


class RotaryEmbedding(nn.Module):
    """`rope` with its frequencies, one float64 tensor for each axis. Build one `table` for all layers.

    The frequencies follow the model's device, and survive casts and `to_empty`. So in a model that is built on the
    meta device, make them on the CPU.
    """

    _freq_bits: Tensor

    def __init__(self, freqs: Sequence[Tensor], *, interleaved: bool = False) -> None:
        super().__init__()
        _check_freqs(freqs)
        self.interleaved = interleaved
        self._pairs = [len(freq) for freq in freqs]
        # Held as integers, which mixed-precision wrappers leave alone.
        self._given = torch.cat(list(freqs)).detach().view(torch.int64)
        self.register_buffer("_freq_bits", self._given.clone(), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every move or cast of a model comes through here. Only the move is kept."""
        super()._apply(fn, recurse)
        self._freq_bits = self._given.to(self._freq_bits.device, copy=True)
        return self

    def table(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin for `positions`, which is `[..., axes]`."""
        return rope_table(positions, self._freq_bits.view(torch.float64).split(self._pairs))

    def forward(self, q: Tensor, k: OptionalKeys, cos: Tensor, sin: Tensor) -> tuple[Tensor, OptionalKeys]:
        return rope(q, k, cos, sin, interleaved=self.interleaved)

    def extra_repr(self) -> str:
        return f"pairs={self._pairs}, interleaved={self.interleaved}"
