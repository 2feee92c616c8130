"""Lengths, clocks and image sizes are run-time values: they must not each cost a compilation."""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch

import kinetrope
from kinetrope import ops
from kinetrope.runtime.offline.binary import compiling
from kinetrope.runtime.targets import TARGETS

LENGTHS = [1, 2, 15, 16, 17, *range(100, 201), 4096, 100_003]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@contextmanager
def at_most(**limits):
    with kinetrope.backend("triton"), compiling(TARGETS["sm_90"]) as compiled:
        yield
    counts = Counter(name for name, _ in {(each.launch.name, each.binary.hash) for each in compiled})
    assert set(counts) == {f"{name}_kernel" for name in limits}
    assert all(counts[f"{name}_kernel"] <= limit for name, limit in limits.items()), counts


def test_rope_at_any_length():
    with at_most(rope=1):
        for length in LENGTHS:
            q, k, _ = empty(2, length, 3, 16, 96).unbind(2)
            ops.rope(q, k, *empty(2, length, 48, dtype=torch.float32), norm="head")


def test_adaln_at_any_length():
    with at_most(adaln=1):
        for length in LENGTHS:
            x, index = empty(2, length, 1536), empty(2, length, dtype=torch.int64)
            ops.residual_adaln(x, x, *empty(length % 7 + 1, 3, 1536).unbind(1), index=index)


def test_confidence_for_any_number_of_rows():
    with at_most(confidence=2, confidence_merge=1):  # a single row has no stride
        for length in LENGTHS:
            ops.token_confidence(empty(1, length, 157184), temperature=length / 10)


def test_grouped_linear_for_any_number_of_rows():
    with at_most(grouped_linear=2):  # a tile for few rows in a group, and one for many
        for length in LENGTHS[1:]:
            ops.grouped_linear(empty(length, 512), empty(8, 2048, 512), empty(8, dtype=torch.int32))


@pytest.mark.slow
def test_packed_images_of_any_size():
    # Attention has a tile for few queries and one for many, each with its keys split or not.
    with at_most(attention=4, attention_merge=1, packed_shuffle=2):
        for side in range(2, 130, 2):
            for grids in ([(side, 32)], [(side, side), (2, side + 2), (6, 4)]):
                tokens = sum(height * width for height, width in grids)
                q, k, v = empty(tokens, 3, 16, 96).unbind(1)
                longest = max(height * width for height, width in grids)
                ops.varlen_attention(q, k, v, empty(len(grids) + 1, dtype=torch.int32), longest)
                ops.pixel_shuffle_downsample(empty(tokens, 1536), grids, rows=empty(tokens, dtype=torch.int64))


@pytest.mark.parametrize(("layout", "kernel"), [(torch.contiguous_format, "planar"), (torch.channels_last, "narrow")])
def test_pictures_of_any_size(layout, kernel):
    with at_most(**{f"{kernel}_shuffle": 3}):  # rows aligned to 8 elements, to 4, or not at all
        for height, width in zip(range(2, 200, 2), range(400, 4, -4), strict=True):
            ops.pixel_unshuffle(empty(2, 3, height, width + height).contiguous(memory_format=layout), 2)


@pytest.mark.slow
def test_a_rollout_of_any_length_in_any_batch():
    ring = ops.RingKV(16, 128, 16, 64, streams=8, dtype=torch.bfloat16, device="meta")
    # Every tile is whole, or every tile is split, or only the last wave's are.
    with at_most(attention=3, attention_merge=1, ring_append=1, ring_advance=1):
        for step in range(100):
            batch = step % 8 + 1
            q, k, ids = empty(batch, 128, 32, 64), empty(batch, 128, 16, 64), empty(batch, dtype=torch.int64)
            ops.ring_attention(q, k, k, ring, stream_ids=ids)
            ring.append(k, k, stream_ids=ids)
