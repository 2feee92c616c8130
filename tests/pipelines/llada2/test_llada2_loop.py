"""The loop's rules, with functions for models."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from kinetrope.pipelines import BlockDenoiseConfig, BlockDenoiseLoop, TideOffloadStats
from kinetrope.pipelines.llada2.loop import Sampler, keep_top_k, keep_top_p

EOS, MASK = 8, 9
CONFIG = BlockDenoiseConfig(block_length=4, steps=4, gen_length=8, mask_id=MASK, eos_id=EOS, collect_stats=True)


def predicting(tokens, confidences=None):
    """Logits for the whole window, which give each position its token with its probability."""
    sure = torch.tensor(confidences or [0.5] * len(tokens))[:, None]
    logits = torch.where(torch.arange(10) == torch.tensor(tokens)[:, None], sure, (1 - sure) / 9).log()
    return lambda window, refresh: logits[: len(window)]


def generate(forward, prompt=(), seed=None, **changes):
    return BlockDenoiseLoop(replace(CONFIG, **changes), forward).generate(prompt, seed=seed)


def test_a_tie_goes_to_the_earlier_position():
    windows = []
    generate(lambda window, _: windows.append(window.tolist()) or torch.zeros(4, 10), gen_length=4)
    assert windows == [[0] * n + [MASK] * (4 - n) for n in range(4)]


def test_the_threshold_is_strict():
    certain = predicting([1] * 4, [1.0] * 4)
    assert [len(generate(certain, gen_length=4, threshold=threshold)[1]) for threshold in (1, 0.999)] == [4, 1]


@pytest.mark.parametrize(("early", "passes"), [(False, 6), (True, 4)])
def test_an_eos_in_the_prompt_ends_nothing(early, passes):
    left_to_right = predicting([0, 0, 1, 2, 3, EOS, 4, 5, 6, 7, 1, 1], [0.8 - i / 100 for i in range(12)])
    tokens, records = generate(left_to_right, [EOS, EOS], eos_early_stop=early)
    assert (tokens, len(records)) == ([1, 2, 3, EOS], passes)


def test_an_eos_ahead_of_a_mask_does_not_stop_the_block():
    tokens, records = generate(predicting([1, EOS, 2, 3], [0.7, 0.8, 0.6, 0.5]), eos_early_stop=True)
    assert (tokens, len(records)) == ([1, EOS], 4)


@pytest.mark.parametrize("early", [False, True])
def test_no_more_than_gen_length_comes_back(early):
    assert generate(predicting([1, 2, 3, EOS], [0.99] * 4), gen_length=2, eos_early_stop=early)[0] == [1, 2]


def test_without_an_eos_id_nothing_stops():
    assert generate(predicting([EOS] * 8), eos_id=None, eos_early_stop=True)[0] == [EOS] * 8


@pytest.mark.parametrize("settings", [{}, {"top_k": 1}, {"do_sample": True}, {"editing_threshold": 0.01}])
def test_the_mask_is_never_written(settings):
    logits = torch.full((4, 10), -50.0)
    logits[:, MASK], logits[:, 3] = 5, 0
    tokens, records = generate(lambda *_: logits, **settings)
    assert tokens == [3] * 8
    assert max(record.transferred_tokens for record in records) == 1  # the second choice is not taken for a sure one


def test_a_mask_in_the_prompt_stays():
    windows, forward = [], predicting([1] * 4)
    tokens, _ = generate(
        lambda window, _: windows.append(window.tolist()) or forward(window, _), [2, MASK], gen_length=2, quota=1
    )
    assert (tokens, windows) == ([1, 1], [[2, MASK, MASK, MASK], [2, MASK, 1, MASK]])


@pytest.mark.parametrize(("quota", "commits"), [(1, [1] * 4), (3, [3, 1])])
def test_a_quota_holds_whatever_the_steps(quota, commits):
    _, records = generate(predicting([1] * 4), gen_length=4, steps=1, quota=quota)
    assert [record.transferred_tokens for record in records] == commits


@pytest.mark.parametrize(("quota", "edits"), [(None, [0]), (1, [0, 4, 4])])
def test_with_a_quota_editing_is_on_at_0_for_max_post_steps(quota, edits):
    passes = []

    def restless(window, refresh):
        passes.append(None)
        return predicting([1 + len(passes) % 2] * 4, [0.95] * 4)(window, refresh)

    _, records = generate(restless, gen_length=4, editing_threshold=0, max_post_steps=2, quota=quota)
    assert [record.edited_tokens for record in records] == edits


def test_editing_spares_the_prompt_and_ends():
    windows = []

    def restless(window, refresh):
        windows.append(window.tolist())
        return predicting([1 + len(windows) % 2] * 4, [0.95] * 4)(window, refresh)

    tokens, records = generate(restless, [5], gen_length=3, editing_threshold=0.5, max_post_steps=2)
    assert [(record.transferred_tokens, record.edited_tokens) for record in records] == [(3, 0)] + [(0, 3)] * 3
    assert tokens == [1, 1, 1] and {window[0] for window in windows} == {5}


@pytest.mark.parametrize(("threshold", "passes"), [(0.5, 2), (0, 1), (None, 1)])
def test_a_pass_that_edits_nothing_ends_the_block(threshold, passes):
    assert len(generate(predicting([1] * 4, [0.95] * 4), gen_length=4, editing_threshold=threshold)[1]) == passes


@pytest.mark.parametrize(
    ("enabled", "jump_steps", "later"), [(False, 1, [0] * 4), (True, 0, [1] * 4), (True, 3, [1, 0, 0, 1])]
)
def test_when_a_pass_refreshes(enabled, jump_steps, later):
    flags = []
    settings = {"predictive_offload_enabled": enabled, "jump_steps": jump_steps}
    generate(lambda _, refresh: flags.append(refresh) or torch.zeros(4, 10), [1] * 4, **settings)
    assert flags == [1] * 4 + later


def test_blocks_stream_as_they_finish():
    lengths, model = [], predicting(list(range(8)) + [1] * 4)
    loop = BlockDenoiseLoop(CONFIG, lambda window, refresh: lengths.append(len(window)) or model(window, refresh))
    blocks = loop.stream([0])
    first = next(blocks)
    assert (first[0], len(first[1]), lengths) == ([1, 2, 3], 3, [4] * 3)
    assert torch.is_grad_enabled()
    assert [tokens for tokens, _ in blocks] == [[4, 5, 6, 7], [1]]


def test_records_hold_each_steps_counters_when_asked_for():
    counters = (TideOffloadStats(cpu_tokens=n) for n in range(100))
    _, records = BlockDenoiseLoop(CONFIG, predicting([1] * 8), counters.__next__).generate([])
    assert [record.offload_stats.cpu_tokens for record in records] == list(range(1, 9))
    assert all(record.elapsed_ms > 0 for record in records)
    assert generate(predicting([1] * 8), collect_stats=False) == ([1] * 8, [])


def test_a_seed_repeats_its_draws_and_leaves_torchs_alone():
    before = torch.get_rng_state()
    runs = [generate(predicting([1] * 8), seed=seed, do_sample=True, eos_id=None)[0] for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"top_k": 2, "top_p": 0.55}, [0, 1, 0, 0]),  # 4/7 of what top_k leaves
        ({"temperature": 1e-60}, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_filtered_probabilities(settings, shares):
    logits, expected = 100 + torch.tensor([0.1, 0.4, 0.2, 0.3]).log(), torch.tensor(shares) / sum(shares)
    tokens, confidences = Sampler(replace(CONFIG, do_sample=True, **settings), 0)(logits.expand(20000, 4))
    assert_close(tokens.bincount(minlength=4) / 20000, expected, atol=0.015, rtol=0)  # over 4 standard errors
    assert_close(confidences, expected[tokens])
    assert confidences.min() > 0
    greedy = Sampler(replace(CONFIG, **settings), 0)(logits[None])
    assert_close(greedy, (torch.tensor([1]), expected[1:2]))


def test_greedy_editing_ignores_the_filters():
    config = replace(CONFIG, editing_threshold=0.5, temperature=0.1, top_k=1)
    assert_close(Sampler(config, None)(torch.tensor([[0.3, 0.7]]).log())[1], torch.tensor([0.7]))


def test_the_filters_at_ties():
    even = torch.zeros(1, 4)
    assert keep_top_k(even, 2).equal(even) and keep_top_k(even, 99).equal(even)
    assert [keep_top_p(even, p).isfinite().tolist() for p in (0, 0.5)] == [[[1, 0, 0, 0]], [[1, 1, 1, 0]]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"minimal_topk": 9}, "at most gen_length, 8, got 9.*only masks"),
        ({"steps": 0}, "steps: expected int >= 1"),
        ({"gen_length": 10**12}, "gen_length: expected int <="),
        ({"block_length": 4.0}, "block_length: expected int"),
        ({"eos_id": MASK}, "must differ"),
        ({"temperature": -1}, "temperature: expected float >= 0"),
        ({"threshold": float("nan")}, "threshold: expected float .*, got nan"),
        ({"top_p": 90}, "top_p: expected float <= 1"),
        ({"top_k": -1}, "top_k: expected int >= 0"),
        ({"editing_threshold": "0.5"}, "editing_threshold: expected float"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        replace(CONFIG, **settings)


@pytest.mark.parametrize("prompt", ["hello", [[1, 2]], [1.0], [-1], [2**70], torch.ones(1, 2).long(), torch.ones(2)])
def test_a_bad_prompt_is_refused_before_streaming_begins(prompt):
    with pytest.raises((TypeError, ValueError), match="prompt_ids"):
        BlockDenoiseLoop(CONFIG, predicting([1] * 12)).stream(prompt)


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "must be a tensor"),
        (torch.zeros(1, 4, 10), r"\[rows,vocabulary\]"),
        (torch.zeros(3, 10), "block's 4 tokens, got 3"),
        (torch.full((4, 10), torch.nan), "not finite"),
    ],
)
def test_bad_logits(result, message, do_sample):
    with pytest.raises((TypeError, ValueError), match=message):
        generate(lambda *_: result, do_sample=do_sample)


@pytest.mark.parametrize("arguments", [({}, print), (CONFIG, "model"), (CONFIG, print, 3)])
def test_bad_arguments(arguments):
    with pytest.raises(TypeError, match="must be a"):
        BlockDenoiseLoop(*arguments)
