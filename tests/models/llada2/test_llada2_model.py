"""The transformer, its experts and its prefix cache."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st
from torch.testing import assert_close

from kinetrope.models.llada2 import transformer
from kinetrope.pipelines import BlockDenoiseLoop, LLaDA2
from kinetrope.pipelines.llada2 import model as pipeline, offload
from tests.models.llada2 import tiny
from tests.ops.support import route


@pytest.fixture(scope="module")
def exact():
    return tiny.model(torch.float64)


@settings(max_examples=15)
@given(
    prompt=st.lists(st.integers(0, 49), max_size=20),
    block_length=st.integers(1, 7),
    gen_length=st.integers(1, 9),
    steps=st.integers(1, 3),
    editing_threshold=st.sampled_from([None, 0.05]),
    do_sample=st.booleans(),
)
def test_the_cache_changes_no_token(exact, prompt, **changes):
    changes |= {"seed": 0, "max_post_steps": 1, "threshold": 0.2}
    assert tiny.generate(exact, prompt, **changes)[0] == tiny.generate(exact, prompt, prefix_cache=False, **changes)[0]


def test_the_cache_runs_a_finished_block_once_more_and_a_prompt_in_parts(exact, monkeypatch):
    monkeypatch.setattr(pipeline, "PREFILL_TOKENS", 9)
    rows, prompt = [], list(range(14))
    with exact.word_embeddings.register_forward_hook(lambda module, given, out: rows.append(out.shape[1])):
        tokens, _ = tiny.generate(exact, prompt, gen_length=6, threshold=1)
    assert rows == [8, 4] + [4, 4] + [8, 4, 4, 4]
    assert tokens == tiny.generate(exact, prompt, gen_length=6, threshold=1, prefix_cache=False)[0]


def test_generations_of_one_loop_can_interleave(exact):
    loop = BlockDenoiseLoop(tiny.SETTINGS, exact)
    prompts = [1, 2, 3, 4], [9, 8, 7, 6]
    turns = list(zip(*map(loop.stream, prompts), strict=True))
    for i, prompt in enumerate(prompts):
        assert [token for turn in turns for token in turn[i][0]] == loop.generate(prompt)[0]


def test_streams_at_different_clocks(backend):
    model, ids = tiny.model(num_hidden_layers=1 if backend == "triton" else 3), tiny.ids(2, 12)
    whole, held = model(ids, block_length=4), model.new_state(3, block_length=4, length=12)
    assert model(ids[:1, :8], state=held, stream_ids=torch.tensor([2]), commit=True) is None
    shared = model(ids[1:, :8], state=held, commit=True, draft=1)
    assert_close(shared, whole[1:, 4:8])
    both = model(torch.stack([ids[0, 8:], ids[1, 4:8], ids[0, :4]]), state=held, stream_ids=torch.tensor([2, 0, -1]))
    assert_close(both, torch.stack([whole[0, 8:], whole[1, 4:8], whole[0, :4]]))
    assert held.clock.tolist() == [1, 0, 2]
    held.reset([2])
    assert held.clock.tolist() == [1, 0, 0]


def test_a_full_state_never_evicts(exact, monkeypatch):
    held = exact.new_state(block_length=4, length=7)
    exact(tiny.ids(1, 8), state=held, commit=True)
    with pytest.raises(ValueError, match="holds 8 tokens a stream, and 4 more"):
        exact(tiny.ids(1, 4), state=held, commit=True)
    assert held.clock.tolist() == [2]
    monkeypatch.setattr(transformer, "is_readable", lambda tensor: False)  # as on a GPU
    assert exact(tiny.ids(1, 4), state=held).isnan().all()


def test_the_models_limit_is_reached_and_not_passed(exact):
    assert len(tiny.generate(exact, [1] * 60, gen_length=4, block_length=5)[0]) == 4
    for cache in (True, False):
        loop = BlockDenoiseLoop(replace(tiny.SETTINGS, gen_length=5, prefix_cache=cache), exact)
        with pytest.raises(ValueError, match="60 tokens and 5 new ones make 65, and the model's limit is 64"):
            loop.stream([1] * 60)


@pytest.mark.parametrize("changes", [{"mask_id": 50}, {"eos_id": 50}, {"prompt": [50]}])
def test_ids_outside_the_vocabulary(exact, changes):
    with pytest.raises(ValueError, match=f"{next(iter(changes))}.* vocabulary of 50, got 50"):
        tiny.generate(exact, **changes)


@pytest.mark.parametrize(
    ("name", "rows", "launches"), [("auto", 1, 2), ("auto", 70, 0), ("triton", 1, 3), ("triton", 70, 3)]
)
def test_experts_against_one_at_a_time(name, rows, launches):
    x, gate_up, down = torch.randn(rows, 8), torch.randn(5, 24, 8) / 3, torch.randn(5, 8, 12) / 3
    chosen = torch.tensor([0, 2, 3, 4, 7])[torch.rand(rows, 5).argsort()[:, :3]]  # 1 is idle, and 7 is elsewhere
    with route(name) as launched:
        outputs = offload.Experts(gate_up, down)(x, chosen)
    assert len(launched) == launches
    for e in range(5):
        expected = (F.silu(x @ gate_up[e, :12].T) * (x @ gate_up[e, 12:].T)) @ down[e].T
        assert_close(outputs[chosen == e], expected[(chosen == e).any(1)])


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_size": 30, "moe_intermediate_size": 7},  # rows that grouped_mm refuses
        {"num_shared_experts": 0, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1},
        {"first_k_dense_replace": 5, "partial_rotary_factor": 1},
    ],
)
def test_other_configs_agree_with_float64(changes):
    model, ids = tiny.model(**changes), tiny.ids(2, 72)
    assert_close(model(ids, block_length=8), model.double()(ids, block_length=8).float(), atol=1e-4, rtol=0)


def test_a_lone_expert_is_not_normalised_and_negative_scores_can_win():
    gate, x = tiny.model(num_experts_per_tok=1).layers[1].mlp.gate, torch.randn(20, 32)
    chosen, shares = gate(x)
    assert_close(shares, 2.5 * (x @ gate.weight.T).sigmoid().gather(1, chosen))
    gate.expert_bias.sub_(4)
    assert gate(x)[0].equal(chosen)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.thorough)])
def test_sixteen_bits(dtype):
    # Every expert is chosen, so that rounding cannot swap one.
    model, ids = tiny.model(dtype, topk_group=4, num_experts_per_tok=8), tiny.ids(1, 8)
    assert model.layers[1].mlp.gate.weight.dtype is torch.float32
    logits = model(ids, block_length=4)
    expected = model.double()(ids, block_length=4)
    assert logits.dtype is dtype and (logits - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()


def test_autocast_changes_nothing():
    model, ids = tiny.model(), tiny.ids(1, 32)
    with torch.autocast("cpu"):
        logits = model(ids, state=model.new_state())
    assert_close(logits, model(ids))


def test_the_defaults_are_mini():
    model = LLaDA2(device="meta", dtype=torch.bfloat16)
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e9) == 16
    assert (model.offload.expert_param_bytes, model.new_state().nbytes) == (6 << 20, 32768 * 40 << 10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, ids: m(ids[0]), r"ids must have shape \[B,S\]"),
        (lambda m, ids: m(ids), "whole blocks of 32 tokens"),
        (lambda m, ids: m(ids + 50, block_length=4), "ids must hold values from 0 to 49"),
        (lambda m, ids: m(ids, block_length=4, draft=3), "draft must be at most 2"),
        (lambda m, ids: m(ids, block_length=4, commit=True), "need a state"),
        (lambda m, ids: m(ids, state={}), "state must come from LLaDA2.new_state"),
        (lambda m, ids: m(ids, state=tiny.model(vocab_size=9).new_state()), "another config"),
        (lambda m, ids: m(ids, block_length=8, state=m.new_state(block_length=4)), "the state's, 4, got 8"),
        (lambda m, ids: m.new_state(length=65), "length must be at most 64"),
        (lambda m, ids: m.new_state(2**30), "the prefix cache would take"),
        (lambda m, ids: LLaDA2({}), "config must be a LLaDA2Config"),
    ],
)
def test_bad_calls(exact, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(exact, tiny.ids(1, 8))


def test_the_manuals_code():
    page = (Path(__file__).parents[3] / "docs/models/llada2.md").read_text("utf-8")
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.S | re.M))
    code = code.replace("inclusionAI/LLaDA2.0-mini", tiny.CHECKPOINT.as_posix()).replace("experts=128", "experts=6")
    code = code.replace("gen_length=256", "gen_length=4, steps=2, mask_id=93, eos_id=None")
    names = {"prompt_ids": [1, 2, 3]}
    exec(code, names)
    assert len(names["tokens"]) == 4 and names["records"][0].offload_stats.cpu_tokens > 0
