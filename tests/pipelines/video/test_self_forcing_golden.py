"""Against the outputs of Self-Forcing's and LongLive's own pipelines."""

import pytest
import torch
from torch.testing import assert_close

from tests.pipelines.video import golden

pytestmark = pytest.mark.golden
each_run = pytest.mark.parametrize("run", ["plain", "sinks", "infinity", "switch_keep", "switch_replace", "lora"])


@each_run
@pytest.mark.parametrize("backend", ["torch", "cpu", pytest.param("triton", marks=pytest.mark.thorough)], indirect=True)
@pytest.mark.in_turn("backend")
def test_self_forcing_runs(golden_root, tmp_path, run, backend):
    assert_close(*golden.roll(golden_root, tmp_path, run), rtol=0, atol=1e-4)


def test_self_forcing_begins_on_the_kernels(golden_root, tmp_path, launches):
    assert_close(*golden.roll(golden_root, tmp_path, "lora", most=1), rtol=0, atol=1e-4)


@each_run
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_self_forcing_in_bfloat16(golden_root, tmp_path, run, device):
    found, expected = golden.roll(golden_root, tmp_path, run, dtype=torch.bfloat16, device=device)
    assert (found - expected).norm() <= 0.02 * expected.norm()
