import math
from functools import partial

import pytest
import torch

from kinetrope.integrations.adaln_cache import AdaLNSchedule
from kinetrope.integrations.adaln_cache.layout import Architecture
from kinetrope.integrations.adaln_cache.tables import environment, full_environment, tensor_digest

CLEAN = float(torch.tensor(0.999))


@pytest.mark.parametrize(
    ("mode", "variant", "extra"),
    [
        ("t2va", "fl2va", ()),
        ("fl2va", "fl2va", (CLEAN,)),
        ("ref2va-image", "ref2va", (CLEAN,)),
        ("ref2va-audio", "ref2va", (1.0,)),
        ("ref2va-mixed", "ref2va", (CLEAN, 1.0)),
    ],
)
def test_each_mode_has_its_timesteps(mode, variant, extra):
    schedule = AdaLNSchedule(mode, 2, flow_shift=7, audio_flow_shift=3)
    assert schedule.plans() == [(0.0, *extra), (0.125, 0.25, *extra)]
    assert schedule.variant == variant


def test_numbers_are_stored_as_floats():
    schedule = AdaLNSchedule("t2va", 1, [1, 0], 12, 3)
    assert repr((schedule.base_schedule, schedule.flow_shift, schedule.audio_flow_shift)) == "((1.0, 0.0), 12.0, 3.0)"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"mode": "t2v"}, "mode must be one of 't2va'"),
        ({"num_steps": 1}, "num_steps must be at least 2"),
        ({"num_steps": 4.0}, "num_steps must be an int"),
        ({"num_steps": True, "base_schedule": [1, 0]}, "num_steps must be an int"),
        ({"num_steps": 10**12}, "num_steps must be at most 10000"),
        ({"num_steps": 0, "base_schedule": [0]}, "num_steps must be at least 1"),
        ({"base_schedule": [1, 0]}, r"num_steps \+ 1 = 3 entries, got 2"),
        ({"base_schedule": "1,0"}, "must be a list"),
        ({"base_schedule": [1.5, 0.5, 0]}, "from at most 1"),
        ({"base_schedule": [1, 1, 0]}, "fall strictly"),
        ({"base_schedule": [1, 0.5, 1e-9]}, "exactly 0"),
        ({"base_schedule": [1, math.nan, 0]}, "must be finite"),
        ({"flow_shift": 0}, "flow_shift must be positive"),
        ({"flow_shift": 1e-20}, "flow_shift is too small"),
        ({"audio_flow_shift": math.inf}, "audio_flow_shift must be finite"),
        ({"audio_flow_shift": "3"}, "audio_flow_shift must be a number"),
    ],
)
def test_invalid_contracts_are_refused(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        AdaLNSchedule(**{"mode": "t2va", "num_steps": 2} | given)


def test_the_digest_of_a_known_tensor():
    expected = "26e713729c788f7069aa502e4566d2785bfd9806f3478357a7df6a1013b2cb17"
    assert tensor_digest(torch.tensor([[1, -2]]).bfloat16()) == expected
    assert tensor_digest(torch.tensor([[1, 5, -2]]).bfloat16()[:, ::2]) == expected


def test_the_real_model_saves_24_gib_less_its_sidecar():
    real = Architecture()
    assert real.projection_bytes() == 2 * 13_039_369_728
    for mode, gigabytes in (("t2va", 0.97), ("ref2va-mixed", 1.94)):
        size = sum(entry.nbytes for entry in real.payload(AdaLNSchedule(mode).plans()).values())
        assert round(size / 1e9, 2) == gigabytes


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_the_environment_of_a_gpu(precision, monkeypatch, request):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(precision)
    assert environment(torch.device("cuda")) == {
        "torch": torch.__version__,
        "device_type": "cuda",
        "float32_matmul_precision": precision,
        "cuda": torch.version.cuda,
        "capability": [9, 0],
        "allow_tf32": torch.backends.cuda.matmul.allow_tf32,
        "allow_bf16_reduced_precision_reduction": True,
    }


@pytest.mark.parametrize(
    ("dtype", "flag", "value"),
    [
        (torch.bfloat16, "allow_bf16_reduced_precision_reduction", (False, False)),
        (torch.float16, "allow_fp16_reduced_precision_reduction", (False, False)),
        (torch.float16, "allow_fp16_accumulation", True),
    ],
)
def test_tables_on_a_gpu_depend_on_every_switch_of_their_dtype(dtype, flag, value, monkeypatch, request):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, flag, getattr(matmul, flag)))
    setattr(matmul, flag, False)
    gpu, cpu = torch.device("cuda"), torch.device("cpu")
    before = full_environment(gpu, dtype), full_environment(cpu, dtype)
    setattr(matmul, flag, value)
    assert full_environment(gpu, dtype) != before[0] and full_environment(cpu, dtype) == before[1]
