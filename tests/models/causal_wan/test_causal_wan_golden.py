import json
import math
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from kinetrope.models import CausalWan
from kinetrope.pipelines import CausalWanLoop

pytestmark = pytest.mark.golden

# A backend, and how many of a run's steps to take.
LENGTHS = pytest.mark.parametrize(
    ("backend", "most"),
    [("torch", None), ("triton", 2), pytest.param("triton", None, marks=pytest.mark.thorough)],
    indirect=["backend"],
)


def generated(seed, scale, *shape):
    """The tensors that are too large to store, as the folder's README defines them."""
    prime = 2147483647
    a = (48271 * torch.arange(math.prod(shape)) + seed) % prime
    for _ in range(2):
        a = (a * a + 12345) % prime
    return ((a % 255 - 127) * scale).view(shape)


def clip_feature(case, offset, batch=1):
    return generated(int(case["seed"]) + offset, 2**-6, batch, 257, 1280)


@pytest.fixture(scope="module")
def case(golden_root):
    return load_file(golden_root / "causal-wan" / "case.safetensors")


@pytest.fixture(scope="module")
def folders(golden_root, case, tmp_path_factory):
    """A whole checkpoint for each model type."""
    source, seed, made = golden_root / "causal-wan", int(case["seed"]), {}
    config, weights = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    model = config["action_head_cfg"]["config"]["diffusion_model_cfg"]
    weights["action_head.model.img_emb.proj.1.weight"] = generated(seed + 1, 2**-11, 1280, 1280).bfloat16()
    weights["action_head.model.img_emb.proj.3.weight"] = generated(seed + 2, 2**-11, model["dim"], 1280).bfloat16()
    for kind in ("i2v", "t2v"):
        made[kind], model["model_type"] = tmp_path_factory.mktemp(kind), kind
        (made[kind] / "config.json").write_text(json.dumps(config))
        kept = {name: weight for name, weight in weights.items() if kind == "i2v" or "img" not in name}
        save_file(kept, made[kind] / "model.safetensors")
    return made


def close(got, expected):
    assert_close(got, expected, atol=1e-4, rtol=0)


def replay(model, state, case, run, most=None):
    """Each output of a run's calls, with the one expected."""
    case = {name: tensor.to(model.device) for name, tensor in case.items()}
    clip = clip_feature(case, 3, len(case["context"])).to(model.device) if run == "call" else None
    conditioning = model.condition(case["context"], clip)
    calls = [i for i in range(len(case["commit"])) if f"{run}.{i}.video_out" in case]
    assert calls
    for i in calls[:most]:
        assert state.clock.eq(case["start_frame"][i]).all()
        video, action = model(
            case[f"call.{i}.x"],
            case[f"call.{i}.timestep"],
            conditioning,
            state=state,
            y=case[f"call.{i}.y"],
            action=case.get(f"call.{i}.action"),
            timestep_action=case.get(f"call.{i}.timestep_action"),
            robot_state=case.get(f"call.{i}.state"),
            commit=bool(case["commit"][i]),
        )
        yield video, case[f"{run}.{i}.video_out"]
        assert (action is None) == (f"{run}.{i}.action_out" not in case)
        if action is not None:
            yield action, case[f"{run}.{i}.action_out"]


@LENGTHS
def test_causal_wan_calls_slide_the_window(folders, case, backend, most, request):
    model = CausalWan.from_pretrained(folders["i2v"])
    state = model.new_state(len(case["context"]))
    for got, expected in replay(model, state, case, "call", most):
        close(got, expected)
    if most is None:
        keys, values, _ = state.rings[0].read(0)
        close(torch.stack([keys, values])[:, None, :, -1], case["final_kv.layer0"])
    if backend == "triton":
        layers, commits = model.config.num_layers, case["commit"][:most]
        counts = Counter(launch.name for launch in request.getfixturevalue("launches"))
        assert counts["adaln_kernel"] == 2 + 2 * layers + len(commits) * (4 * layers + 1)
        assert counts["rope_kernel"] == len(commits) * layers
        assert sum(count for name, count in counts.items() if "attention" in name) == 3 * len(commits) * layers
        assert sum(count for name, count in counts.items() if "append" in name) == commits.sum() * layers


def test_causal_wan_without_the_image(folders, case, backend):
    model = CausalWan.from_pretrained(folders["t2v"])
    for got, expected in replay(model, model.new_state(len(case["context"])), case, "t2v"):
        close(got, expected)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.thorough)], indirect=True)
def test_causal_wan_closed_loop(folders, case, backend):
    model, context = CausalWan.from_pretrained(folders["i2v"]), case["context"][:1]
    steps, guidance, shift = (case[f"loop.{name}"].item() for name in ("num_steps", "cfg_scale", "sigma_shift"))
    loop = CausalWanLoop(model, case["loop.negative_context"], steps=steps, guidance=guidance, shift=shift)
    told = []
    model.register_forward_pre_hook(
        lambda _, given, named: told.append((named["state"].clock[0].item(), given[1], named.get("timestep_action"))),
        with_kwargs=True,
    )
    for j, start_frame in enumerate(case["loop.start_frame"].tolist()):
        told.clear()
        starts = f"loop.{j}.y" in case
        assert loop.starts_episode(context) == starts
        image = {"clip_feature": clip_feature(case, 10 + j), "y": case[f"loop.{j}.y"]} if starts else {}
        noise = case["loop.video_noise"], case["loop.action_noise"]
        video, actions = loop.step(context, case[f"loop.{j}.obs"], case[f"loop.{j}.state"], noise=noise, **image)
        close(video, case[f"loop.{j}.video_out"])
        close(actions, case[f"loop.{j}.action_out"])
        clocks, video_times, action_times = zip(*told[1:], strict=True)
        assert set(clocks) == {start_frame}
        assert [int(time) for time in video_times] == case["loop.video_timesteps"].tolist()
        assert [int(time) for time in action_times] == case["loop.action_timesteps"].tolist()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_causal_wan_in_bfloat16_is_as_near_as_upstream(folders, case, device):
    model = CausalWan.from_pretrained(folders["i2v"], device=device, dtype=torch.bfloat16)
    for got, expected in replay(model, model.new_state(len(case["context"])), case, "call"):
        assert got.dtype == torch.bfloat16
        assert (got - expected).norm() <= 0.03 * expected.norm()
