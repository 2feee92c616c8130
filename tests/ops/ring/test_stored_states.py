"""`RingKV.state`'s dict as each release wrote it. Each sample also has what that release then read from its ring."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from kinetrope import ops

RINGS = {
    "0.1-plain": {},
    "0.2-spare": {"spare": 2},
    "0.2-int8": {"storage": torch.int8},
    "0.2-fp8": {"storage": torch.float8_e4m3fn},
    "0.3-key-offsets": {"storage": torch.int8},
}


@pytest.mark.parametrize("name", RINGS)
def test_a_stored_state_opens_whole(name):
    state = load_file(Path(__file__).parent / "samples" / f"{name}.safetensors")
    read = [state.pop(f"read.{part}") for part in ("keys", "values", "frames")]
    ring = ops.RingKV(4, 2, 1, 16, sink=1, dtype=torch.float32, **RINGS[name])
    ring.load_state(state)
    assert all(map(torch.equal, ring.read(0), read))
    assert {key: x.float().tolist() for key, x in ring.state().items()} == {
        key: x.float().tolist() for key, x in state.items()
    }
