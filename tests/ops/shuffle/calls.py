"""This family's calls, for the tests of what all ops promise."""

from functools import partial

import torch.nn.functional as F

from kinetrope import ops
from tests import formulas
from tests.ops.support import Call


def _downsample(make, n):
    others = {"grids": [(2 * n, 4), (2 * n, 2), (4 * n, 6)], "rows": make.permutation(36 * n)}
    return Call(ops.pixel_shuffle_downsample, formulas.pixel_shuffle_downsample, {"x": make(36 * n, 24)}, others, True)


def _downsample_cells(make, n):
    others = {"grids": [(3 * n, 6)] * 2, "factor": 3, "order": "cell"}
    return Call(ops.pixel_shuffle_downsample, formulas.pixel_shuffle_downsample, {"x": make(36 * n, 10)}, others, True)


def _image(make, n, *, down, channels, channels_last=False):
    x = make(3 * min(n, 1), 2 * n + 2, 6, channels) if channels_last else make(3 * min(n, 1), channels, 2 * n + 2, 6)

    def formula(x, factor):
        shuffle = F.pixel_unshuffle if down else F.pixel_shuffle
        return shuffle(x, factor) if len(x) else shuffle(x.new_zeros(1, *x.shape[1:]), factor)[:0] + x.sum()

    inputs = {"x": x.permute(0, 3, 1, 2) if channels_last else x}
    return Call(ops.pixel_unshuffle if down else ops.pixel_shuffle, formula, inputs, {"factor": 2}, True)


BUILDERS = {
    "downsample": _downsample,
    "downsample-cells": _downsample_cells,
    "pixel_shuffle": partial(_image, down=False, channels=12),
    "pixel_unshuffle": partial(_image, down=True, channels=3),
    "pixel_shuffle-channels_last": partial(_image, down=False, channels=32, channels_last=True),
    "pixel_unshuffle-channels_last": partial(_image, down=True, channels=3, channels_last=True),
}
