"""Sizes that no machine could serve are refused before they are tried."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn

from kinetrope.models import NaViT, NaViTConfig, WaypointConfig
from kinetrope.models.causal_wan.config import VideoSettings
from kinetrope.models.checkpoint import load_into
from tests.models.waypoint import tiny


@pytest.mark.parametrize(
    ("config", "name", "limit"),
    [
        (WaypointConfig, "n_layers", 1024),
        (WaypointConfig, "n_buttons", 2**20),
        (NaViTConfig, "num_hidden_layers", 1024),
        (NaViTConfig, "intermediate_size", 2**20),
    ],
)
def test_a_config_has_limits(config, name, limit):
    assert getattr(config(**{name: limit}), name) == limit
    with pytest.raises(ValueError, match=f"{name}: expected int <= {limit}, got {limit + 1}"):
        config(**{name: limit + 1})


def test_weights_larger_than_memory():
    with pytest.raises(ValueError, match=r"the weights would take [\d,.]+ GiB, and cpu has"):
        NaViT(NaViTConfig(projector_hidden_size=2**20, num_hidden_layers=1), device="cpu")


def test_rings_larger_than_memory(monkeypatch):
    model = tiny.waypoint()
    monkeypatch.setattr("os.sysconf", lambda name: 1024)
    assert model.new_state(streams=100).nbytes < 2**20
    with pytest.raises(ValueError, match="the rings of 1000 streams would take"):
        model.new_state(streams=1000)


def test_a_size_that_the_checkpoint_contradicts_is_never_allocated():
    absurd = nn.Linear(2**25, 2**25, bias=False, device="meta")
    with pytest.raises(ValueError, match=r"weight is \[2, 2\] in the checkpoint"):
        load_into(absurd, lambda name: torch.ones(2, 2), device="cpu")


def test_a_device_that_torch_does_not_know():
    with pytest.raises(ValueError, match=r"device must be a name such as .* got 'gpu'"):
        NaViT(device="gpu")


def test_a_field_is_held_to_its_annotation():
    config = WaypointConfig(patch=[1, 2], rope_theta=np.float64(100), scheduler_sigmas=[np.float64(1), 0])
    assert config == WaypointConfig(patch=(1, 2), rope_theta=100, scheduler_sigmas=(1.0, 0.0)) and hash(config)
    for fault, change, message in [
        (TypeError, {"height": True}, "height: expected int, got True"),
        (TypeError, {"height": None}, "height: expected int, got None"),
        (TypeError, {"patch": 2}, "patch: expected array, got 2"),
        (ValueError, {"patch": (2, 0)}, "patch[1]: expected int >= 1, got (2, 0)"),
        (ValueError, {"patch": (2,)}, "patch: expected array of length 2, got (2,)"),
        (ValueError, {"rope_theta": float("inf")}, "rope_theta: expected float < 1e+38, got inf"),
    ]:
        with pytest.raises(fault, match=re.escape(message)):
            replace(config, **change)


def test_a_subclass_keeps_its_own_fields_as_they_are():
    @dataclass(frozen=True)
    class Mine(NaViTConfig):
        notes: "list[str] | None" = None

    assert Mine(notes=["a"]).notes == ["a"]
    with pytest.raises(ValueError, match="hidden_size"):
        Mine(hidden_size=0)


def test_a_set_is_no_sequence():
    with pytest.raises(TypeError, match="steps: a set has no order"):
        VideoSettings(steps={1000, 500})
