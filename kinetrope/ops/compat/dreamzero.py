"""DreamZero's rotary embedding, for video tokens and the action and state tokens that follow them.

Results are float64, as upstream's are. The product is too only for a float64 x, and is otherwise in float32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kinetrope import ops
from kinetrope._checks import FLOATS, check_int, check_tensor
from kinetrope._tensors import widened

__all__ = ["causal_rope_action_apply", "rope_action_apply", "rope_apply", "rope_params"]

_COMPLEX = (torch.complex128, torch.complex64)


def rope_params(max_seq_len: int, dim: int) -> Tensor:
    """complex128 `[max_seq_len, dim/2]`: `exp(i · position · 10000**(−2j/dim))`, for a section of `dim` channels."""
    check_int("max_seq_len", max_seq_len, least=0)
    check_int("dim", dim, least=0)
    if dim % 2:
        raise ValueError(f"dim must be even, got {dim}")
    freqs = 10000.0 ** (torch.arange(0, dim, 2, dtype=torch.float64) / -dim)
    angles = torch.outer(torch.arange(max_seq_len, dtype=torch.float64), freqs)
    return torch.polar(torch.ones_like(angles), angles)


def rope_apply(x: Tensor, freqs: Tensor) -> Tensor:
    """Rotate adjacent channels of x, `[B,S,H,D]`, by `freqs`, complex `[S,1,D/2]`."""
    return _rotate(x, freqs)


def rope_action_apply(
    x: Tensor,
    freqs: Tensor,
    freqs_action: Tensor,
    freqs_state: Tensor,
    action_register_length: int | None,
    num_action_per_block: int = 32,
    num_state_per_block: int = 1,
) -> Tensor:
    """`rope_apply` for video tokens, then the action tokens of blocks 0, 1, …, then those blocks' state tokens.

    Args:
        freqs: the video tokens' rows.
        freqs_action, freqs_state: from `rope_params(positions, D)`.
        action_register_length: the action and state tokens together, or None if there are none.
    """
    if action_register_length is None:
        return rope_apply(x, freqs)
    counts = _check_counts(action_register_length, num_action_per_block, num_state_per_block)
    return _rotate(x, freqs, (freqs_action, freqs_state), counts, 0, action_register_length // sum(counts))


def causal_rope_action_apply(
    x: Tensor,
    freqs: Tensor,
    freqs_action: Tensor,
    freqs_state: Tensor,
    action_register_length: int | None,
    num_action_per_block: int,
    num_state_per_block: int,
    action_state_index: int,
) -> Tensor:
    """`rope_action_apply` for the action and state tokens of the one block `action_state_index`."""
    if action_register_length is None:
        return rope_apply(x, freqs)
    counts = _check_counts(action_register_length, num_action_per_block, num_state_per_block)
    if action_register_length != sum(counts):
        raise ValueError(
            f"action_register_length must be one block's {counts[0]} + {counts[1]} tokens, got {action_register_length}"
        )
    check_int("action_state_index", action_state_index, least=0)
    return _rotate(x, freqs, (freqs_action, freqs_state), counts, action_state_index)


def _check_counts(action_register_length: int, actions: int, states: int) -> tuple[int, int]:
    check_int("action_register_length", action_register_length, least=0)
    check_int("num_action_per_block", actions, least=1)
    check_int("num_state_per_block", states, least=0)
    return actions, states


def _rotate(
    x: Tensor, freqs: Tensor, tables: Sequence[Tensor] = (), counts: Sequence[int] = (), first: int = 0, blocks: int = 1
) -> Tensor:
    """By `freqs`, and then by each table's rows for so many `blocks` from the `first`, with `counts` rows in each."""
    check_tensor("x", x, FLOATS, "B,S,H,D")
    registers = []
    for name, table, count in zip(("freqs_action", "freqs_state"), tables, counts, strict=False):
        check_tensor(name, table, _COMPLEX, "positions,D/2", beside=("x", x))
        end = (first + blocks) * count
        if len(table) < end or 2 * table.shape[1] != x.shape[-1]:
            raise ValueError(
                f"{name} must have at least {end} rows, and a column for each pair of x's {x.shape[-1]} channels, "
                f"got {list(table.shape)}"
            )
        registers.append(table[first * count : end])
    video = x.shape[1] - sum([len(rows) for rows in registers])
    if x.shape[-1] % 2 or video < 0:
        raise ValueError(
            f"x must have an even head size and at least the {x.shape[1] - video} action and state tokens, "
            f"got {list(x.shape)}"
        )
    shape = video, 1, x.shape[-1] // 2
    check_tensor("freqs", freqs, _COMPLEX, shape, why="a row for each of x's video tokens", beside=("x", x))
    x = widened(x)
    turns = torch.cat([torch.view_as_real(rows.resolve_conj()).to(x.dtype) for rows in (freqs[:, 0], *registers)])
    return ops.rope(x, None, *turns.unbind(-1), interleaved=True)[0].double()
