"""No twin's backward grows with the square of its groups, images, spans or streams. Work is counted in bytes."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kinetrope import ops


class Written(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.bytes += sum(x.nbytes for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def experts(n):
    return ops.grouped_linear(leaf(2 * n, 16), leaf(n, 16, 16), 2 * torch.arange(1, n + 1))


def images(n):
    return ops.pixel_shuffle_downsample(leaf(12 * n, 16), [(2, 2), (2, 4)] * n)


def spans(n):
    bounds = torch.tensor([0, *[2, 3] * n]).cumsum(0)
    return ops.varlen_attention(*leaf(3, 5 * n, 2, 8), bounds, 3)


def streams(n):
    ring = ops.RingKV(3, 2, 2, 8, streams=n)
    ring.append(*torch.randn(2, n, 4, 2, 8))
    return ops.ring_attention(*leaf(3, n, 2, 2, 8), ring, stream_ids=torch.arange(n).flip(0))


@pytest.mark.parametrize("job", [experts, images, spans, streams])
def test_ten_times_the_job_writes_ten_times_the_bytes(job):
    written = []
    for n in (10, 100):
        loss = job(n).sum()
        with Written() as count:
            loss.backward()
        written.append(count.bytes)
    assert written[1] <= 10.5 * written[0]
