"""`attn_implementation="kinetrope"` against eager attention, in every text model that transformers lists."""

import copy
import sys
import warnings
from types import ModuleType
from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.models.auto import modeling_auto

from kinetrope import ops
from kinetrope.integrations import register_attention
from tests.integrations.any_model import is_tiny, shrunk, tiny_model

CAUSAL = transformers.AutoModelForCausalLM
IDS = torch.randint(3, 40, (2, 9), generator=torch.Generator().manual_seed(0))
PADDED = torch.tensor([[1] * 9, [0] * 3 + [1] * 6])
GENERATING = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def forward(model, **inputs):
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = IDS
    return model(input_ids=IDS, use_cache=False, **inputs).logits


USES = {
    "plain": forward,
    "padded": lambda model: forward(model, attention_mask=PADDED)[PADDED.bool()],
    "last logits": lambda model: forward(model, logits_to_keep=4),
    "generating": lambda model: torch.stack(model.generate(IDS, **GENERATING).logits),
}


def attempt(function, *args):
    try:
        return function(*args)
    except Exception:  # it is transformers' own code that fails, on a config that does not shrink well
        return None


def agrees(found, expected):
    found, expected = (x.nan_to_num(neginf=0).where(x > -1e30, 0) for x in (found, expected))
    return (found - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("auto", "types", "least_compared", "least_served"),
    [
        (CAUSAL, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, 170, 125),
        pytest.param(
            transformers.AutoModelForMaskedLM,
            modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
            30,
            10,
            marks=pytest.mark.thorough,
        ),
        (transformers.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, 15, 8),
    ],
    ids=["causal", "masked", "seq2seq"],
)
@torch.no_grad()
def test_every_model_equals_its_own_attention(auto, types, least_compared, least_served):
    compared, served, wrong = set(), set(), []
    for kind in types:
        config = attempt(lambda kind: shrunk(transformers.AutoConfig.for_model(kind)), kind)
        if not attempt(is_tiny, auto, copy.deepcopy(config)):
            continue
        if (eager := attempt(tiny_model, auto, copy.deepcopy(config), "eager")) is None:
            continue
        ours = tiny_model(auto, copy.deepcopy(config), register_attention())
        for name, use in USES.items():
            torch.manual_seed(0)
            if (expected := attempt(use, eager)) is None:
                continue
            torch.manual_seed(0)
            with mock.patch.object(ops, "attention", wraps=ops.attention) as op:
                found = use(ours)
            compared.add(kind)
            served |= {kind} if op.called else set()
            # In a few models transformers' own SDPA differs from eager, as where padding reaches a convolution.
            if not agrees(found, expected) and not agrees(found, use(tiny_model(auto, config, "sdpa"))):
                wrong.append((kind, name))
    assert wrong == []
    assert len(compared) >= least_compared and len(served) >= least_served, (len(compared), len(served))


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("bloom", {}, "does not go through"),
        ("mpt", {}, "does not go through"),
        ("deepseek_v4", {}, "no other attention"),
        ("inkling2_text", {}, "no other attention"),
        ("minimax_m3_vl_text", {"layer_types": ["minimax_m3_sparse"] * 4}, "depends on the implementation's name"),
        ("gemma4_text", {"num_kv_shared_layers": 2}, "depends on the implementation's name"),
    ],
)
@torch.no_grad()
def test_a_model_that_cannot_take_it_says_so_and_keeps_its_own(kind, changes, reason):
    config = shrunk(transformers.AutoConfig.for_model(kind), **changes)
    eager = tiny_model(CAUSAL, copy.deepcopy(config), "eager")
    with pytest.warns(UserWarning, match=f"{type(eager).__name__} uses .* not kinetrope: .*{reason}"):
        ours = tiny_model(CAUSAL, config, register_attention())
    switched = copy.deepcopy(eager)
    with warnings.catch_warnings(action="ignore"):
        switched.set_attn_implementation("kinetrope")
    for model in (ours, switched):
        assert agrees(forward(model, logits_to_keep=4), forward(eager, logits_to_keep=4))


@pytest.mark.parametrize("kind", ["mistral", "gpt_oss"])
@torch.no_grad()
def test_an_unknown_argument_reaches_the_models_own_attention(kind, monkeypatch):
    ours = tiny_model(CAUSAL, shrunk(transformers.AutoConfig.for_model(kind)), register_attention())
    before = forward(ours)

    def gained(own):
        return lambda *args, gain=1, **kwargs: (gain * own(*args, **kwargs)[0], None)

    functions, home = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS, transformers.models.gpt_oss.modeling_gpt_oss
    monkeypatch.setitem(functions._local_mapping, "sdpa", gained(functions["sdpa"]))
    monkeypatch.setattr(home, "eager_attention_forward", gained(home.eager_attention_forward))
    assert_close(forward(ours, gain=1), before)
    assert not agrees(forward(ours, gain=2), before)


@pytest.mark.parametrize("fill", [-1.0, torch.finfo(torch.float32).min], ids=["a bias", "a sample that sees nothing"])
@torch.no_grad()
def test_an_additive_mask_that_is_no_rule_is_added(fill):
    config = shrunk(transformers.AutoConfig.for_model("gemma2"))
    eager, ours = (tiny_model(CAUSAL, copy.deepcopy(config), name) for name in ("eager", register_attention()))
    mask = torch.zeros(2, 1, 9, 9)
    mask[1, ..., : 4 if fill == -1 else 9] = fill
    assert_close(forward(ours, attention_mask=mask), forward(eager, attention_mask=mask))


@pytest.mark.filterwarnings("ignore:.* not kinetrope")
@pytest.mark.parametrize(("kind", "expected"), [("llama", "kinetrope"), ("bloom", "eager")])
@pytest.mark.parametrize("module", ["__main__", "made_by_exec"])
def test_a_subclass_in_a_notebook_is_judged_by_its_base(module, kind, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, "made_by_exec", ModuleType("made_by_exec"))
    config = shrunk(transformers.AutoConfig.for_model(kind), attn_implementation=register_attention())
    mine = type("Mine", (transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)],), {"__module__": module})
    assert mine(config).config._attn_implementation == expected
