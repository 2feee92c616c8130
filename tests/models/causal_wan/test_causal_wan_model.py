from dataclasses import FrozenInstanceError, asdict

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import kinetrope
from kinetrope.models import CausalWan, CausalWanConfig
from kinetrope.models.causal_wan.block import FeedForward, TanhGELU
from kinetrope.runtime.launch import recording
from tests.models.causal_wan import published, tiny
from tests.models.causal_wan.plain import PlainStream
from tests.ops.support import noting_routes
from tests.pipelines import fake_cuda


def close(got, expected):
    assert_close(got, expected, atol=1e-4, rtol=0, check_dtype=False)


def compare(folder, changes, sink, script, **moving):
    """Runs calls of (streams, frames, acting, commit), each stream with a prompt of its own, beside plain models."""
    config = CausalWanConfig(**{**tiny.SIZES, "model_type": "t2v", **changes})
    weights = published.random_weights(config)
    model = CausalWan.from_pretrained(published.save(folder, asdict(config), weights))
    state, prompts = model.new_state(3, sink=sink, **moving), tiny.prompt(config, 3)

    def rows(tensors, which):
        return {name: tensor[which] for name, tensor in tensors.items() if tensor is not None}

    plain = [PlainStream(config, weights, **rows(prompts, stream), sink=sink, **moving) for stream in range(3)]
    for streams, frames, acting, commit in script:
        given, ids = tiny.inputs(config, len(streams), frames, acting), torch.tensor(streams)
        conditioning = model.condition(**rows(prompts, ids))
        video, action = model(**given, conditioning=conditioning, state=state, stream_ids=ids, commit=commit)
        for row, stream in enumerate(streams):
            if stream >= 0:
                close((video[row], action[row] if acting else action), plain[stream](**rows(given, row), commit=commit))
    assert state.clock.tolist() == [len(stream.frames[0]) for stream in plain]


@pytest.mark.parametrize("sink", [0, 2])
@pytest.mark.in_turn("sink")
def test_a_batch_at_different_clocks_with_several_state_tokens(tmp_path, sink, backend):
    script = [
        ([2, 0], 1, False, True),
        ([2], 3, True, True),  # actions are never cached
        ([2, -1, 1], 2, False, True),
        ([1, 2, 0], 2, True, False),
    ]
    compare(tmp_path, {"num_layers": 1 if backend == "triton" else 2}, sink, script)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "i2v"},
        {"qk_norm": False, "cross_attn_norm": False, "model_type": "i2v"},
        {"in_dim": 3, "max_chunk_size": -1, "patch_size": (1, 1, 3), "frame_seqlen": 8, "num_state_per_block": 4},
    ],
    ids=["i2v", "no-norms", "unlimited"],
)
def test_other_configs_as_the_window_slides(tmp_path, changes):
    blocks = 12 if "max_chunk_size" in changes else 4
    compare(tmp_path, changes, 1, [([0, 1], 2, not commit, commit) for commit in (True, False) * blocks])


def test_moved_sinks_stay_just_before_the_window(tmp_path, backend):
    script = [([0], 3, False, True), ([0, 1], 2, False, True), ([0], 3, True, True), ([1, -1, 0], 2, True, False)]
    compare(tmp_path, {"num_layers": 1}, 2, script, move_sinks=True)


def test_positions_have_no_last_frame(tmp_path):
    config = CausalWanConfig(**tiny.SIZES, model_type="t2v")
    weights, prompt, given = published.random_weights(config), tiny.prompt(config), tiny.inputs(config, frames=5)
    model = CausalWan.from_pretrained(published.save(tmp_path, asdict(config), weights))
    state, plain, far = model.new_state(), PlainStream(config, weights, prompt["context"][0]), 1_000_001
    for ring, frames in zip(state.rings, plain.frames, strict=True):  # a call of a whole window sees none of them
        ring.clock.fill_(far)
        frames.extend([None] * far)
    video, action = model(**given, conditioning=model.condition(**prompt), state=state)
    close((video[0], action[0]), plain(**{name: tensor[0] for name, tensor in given.items()}))


def test_conditioning_has_a_row_for_each_timestep_given():
    model, rows = tiny.model(), []
    model.time_projection.register_forward_hook(lambda _, given, table: rows.append(len(table)))
    given = tiny.inputs(model.config, 3) | {"conditioning": model.condition(**tiny.prompt(model.config, 3))}
    shared = {"timestep": torch.tensor([[700]]), "timestep_action": torch.tensor([[1.0], [20.5], [300.0]])}
    spelled = {name: steps.expand_as(given[name]) for name, steps in shared.items()}
    close(*(model(**given | steps, state=model.new_state(3)) for steps in (shared, spelled)))
    assert rows == [1 + 3, 3 * (2 + 4)]


def test_denoising_writes_nothing_and_a_reset_forgets(backend):
    model = tiny.model(num_layers=1)
    state, conditioning = model.new_state(), model.condition(**tiny.prompt(model.config))
    given = tiny.inputs(model.config) | {"conditioning": conditioning, "state": state}
    first = model(**given, commit=True)
    before = state.rings[0].state()
    with recording() as launched:
        later = model(**given)
    assert not [launch.name for launch in launched if "append" in launch.name]
    assert_close(state.rings[0].state(), before, atol=0, rtol=0)
    assert not torch.equal(later[0], first[0])
    state.reset()
    assert_close(model(**given), first, atol=0, rtol=0)


def test_a_prompt_cannot_be_mixed_with_the_keys_of_another():
    model, other = tiny.model(), tiny.model()
    given, prompt = tiny.inputs(model.config) | {"state": model.new_state()}, tiny.prompt(model.config)
    first = model.condition(**prompt)
    expected = model(**given, conditioning=first)[0]
    prompt["context"].normal_()
    assert not torch.allclose(model(**given, conditioning=model.condition(**prompt))[0], expected)
    assert torch.equal(model(**given, conditioning=first)[0], expected)
    with pytest.raises(FrozenInstanceError):
        first.layers = ()
    with pytest.raises(ValueError, match="conditioning must come from this model"):
        model(**given, conditioning=other.condition(**prompt))


@pytest.mark.thorough  # the loop's test of a compiled model makes the same kinds of call
@pytest.mark.parametrize(
    ("name", "compiler", "kinds"),  # whether each kind of call acts, and whether it commits
    [("torch", "eager", [(False, True), (True, False)]), ("triton", "inductor", [(True, True)])],
)
def test_one_graph_for_each_kind_of_call_as_the_window_fills_and_slides(name, compiler, kinds):
    torch.compiler.reset()
    model, counter = tiny.model(num_layers=1), CompileCounterWithBackend(compiler)
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    states = model.new_state(2, sink=1), model.new_state(2, sink=1)
    for _ in range(5):
        conditioning = model.condition(**tiny.prompt(model.config, 2))
        for acting, commit in kinds:
            given = tiny.inputs(model.config, 2, acting=acting) | {"conditioning": conditioning, "commit": commit}
            with kinetrope.backend(name), recording() as launched:
                found = compiled(**given, state=states[0])
            assert bool(launched) == (name == "triton")
            close(found, model(**given, state=states[1]))
    assert counter.frame_count == len(kinds)
    assert states[0].clock.tolist() == [10, 10]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_captured_commit_follows_the_clock(device, monkeypatch):
    def placed(tensors):
        return {name: tensor.to(device) for name, tensor in tensors.items() if tensor is not None}

    model = tiny.model(num_layers=1).to(device)
    given = placed(tiny.inputs(model.config)) | {"conditioning": model.condition(**placed(tiny.prompt(model.config)))}
    eager = model.new_state(sink=1)
    expected = [model(**given, state=eager, commit=True) for _ in range(4)]
    if device == "cpu":
        fake_cuda.install(monkeypatch)
    state, graph = model.new_state(sink=1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = model(**given, state=state, commit=True)
    for outputs in expected:
        graph.replay()
        close(found, outputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"latents": torch.zeros(1, 3, 2, 4, 8)}, "frames of 6 whole patches of 2×2, the config's frame_seqlen.*4×8"),
        ({"latents": torch.zeros(1, 3, 2, 5, 6)}, "frame_seqlen, got frames of 5×6"),
        (
            {"latents": torch.zeros(1, 3, 6, 4, 6), "y": torch.zeros(1, 2, 6, 4, 6), "timestep": torch.zeros(1, 1)},
            "at most the window's 5 frames, got 6",
        ),
        ({"latents": torch.zeros(1, 5, 2, 4, 6)}, "latents must have 3 channels"),
        ({"y": None}, "y must be a tensor"),
        ({"y": torch.zeros(1, 2, 3, 4, 6)}, r"y must have shape \[1, 2, 2, 4, 6\]"),
        ({"timestep": torch.zeros(2)}, r"timestep must have shape \[1, 2\] or \[1, 1\]"),
        ({"robot_state": None}, "must be given together"),
        ({"action": torch.zeros(1, 5, 3)}, r"action must have shape \[1, 4, 3\]"),
        ({"robot_state": torch.zeros(1, 1, 5)}, r"robot_state must have shape \[1, 2, 5\]"),
        ({"conditioning": torch.zeros(1, 5, 7)}, "conditioning must come from CausalWan.condition"),
        ({"state": torch.zeros(1, 2, 5)}, "state must come from CausalWan.new_state"),
        ({"stream_ids": torch.tensor([1])}, "stream_ids must hold values from -1 to 0"),
    ],
)
def test_a_bad_call_is_named_and_commits_nothing(change, message):
    model = tiny.model()
    state, conditioning = model.new_state(), model.condition(**tiny.prompt(model.config))
    with pytest.raises((TypeError, ValueError), match=message):
        model(**tiny.inputs(model.config) | {"conditioning": conditioning, "state": state} | change, commit=True)
    assert [ring.clock.item() for ring in state.rings] == [0, 0]


def test_bad_prompts_and_states_are_named():
    model, image_model = tiny.model(), tiny.model(model_type="i2v")
    given, context = tiny.inputs(model.config), torch.zeros(1, 5, 7)
    conditioning = model.condition(context)
    for call, message in [
        (lambda: model.condition(torch.zeros(1, 4, 7)), r"context must have shape \[1, 5, 7\].*got \[1, 4, 7\]"),
        (lambda: model.condition(context, torch.zeros(1, 257, 1280)), "clip_feature must be None"),
        (lambda: image_model.condition(context), "clip_feature must be a tensor"),
        (lambda: model.new_state(move_sinks=True), "move_sinks needs a sink"),
        (lambda: model.new_state(sink=4), "sink must be at most 3"),
        (lambda: model.new_state(2**30), "the cache of 1073741824 streams would take"),
        (lambda: model(**given, conditioning=conditioning, state=image_model.new_state()), "another config"),
        (lambda: model(**given, conditioning=conditioning, state=tiny.model(torch.float64).new_state()), "dtype"),
        (
            lambda: model(**tiny.inputs(model.config, 2), conditioning=conditioning, state=model.new_state(2)),
            "a prompt for each of the 2 batch rows, got 1",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize("change", ["nothing", "hook", "adapter", "forward"])
@torch.no_grad()
def test_the_gelu_is_folded_into_its_product_unless_that_would_skip_something(change):
    ffn = FeedForward(torch.nn.Linear(8, 16), TanhGELU(), torch.nn.Linear(16, 8))
    if change == "hook":
        ffn[0].register_forward_hook(lambda layer, inputs, output: -output)
    elif change == "adapter":
        ffn[0] = torch.nn.Sequential(ffn[0], torch.nn.Tanh())
    elif change == "forward":
        ffn[1].forward = torch.relu
    x = torch.randn(2, 3, 8)
    with noting_routes() as routes:
        torch.testing.assert_close(ffn(x), torch.nn.Sequential(*ffn)(x))
        ffn.to("meta", torch.bfloat16)(x.to("meta", torch.bfloat16))
    assert routes == (["torch", "cublas"] if change == "nothing" else [])
