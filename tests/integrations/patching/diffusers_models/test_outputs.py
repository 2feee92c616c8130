"""The patched diffusers transformers compute what the stock ones do, or say that they did not try."""

import copy
from collections import Counter
from importlib import import_module

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kinetrope
from kinetrope.integrations.patching import PatchError
from kinetrope.runtime.launch import recording
from tests.integrations.patching import tiny_diffusers as tiny
from tests.integrations.patching.library import rewrite
from tests.integrations.patching.tiny_diffusers import ATTENTION, BLOCK, FINAL, diffusers, infer, results

# In one forward pass.
KERNELS = "adaln_kernel", "rope_kernel", "attention_kernel"
LAUNCHES = {
    "wan": (2 * (4 + 2), 2, 2 * 2),
    "wan-i2v": (4 + 3, 1, 3),
    "wan-per-token": (4 + 2, 1, 2),
    "flux": (2 * 6 + 2 + 1, 2 * 2 + 1, 3),
    "qwen": (2 * 6 + 1, 2 * 2, 2),
    "qwen-edit": (2 * 6 + 1, 2 * 2, 0),  # it has a mask
    "h3": (2 + 2 * 3 + 1, 2, 1 + 2),
}
ON_KERNELS = [*tiny.ONE_OF_EACH, "wan-per-token", "qwen-edit"]  # the last two modulate token by token
SLOW_ON_KERNELS = ["torch", pytest.param("triton", marks=pytest.mark.slow)]


@pytest.mark.parametrize("name", [name for name in tiny.VARIANTS if name not in LAUNCHES])
@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.thorough)], indirect=True)
def test_outputs_on_the_kernels(name, backend):
    stock, patched = tiny.pair(name)
    with recording() as launched:
        assert_close(infer(patched, tiny.inputs(name)), infer(stock, tiny.inputs(name)))
    assert {launch.name.partition("_")[0] for launch in launched} >= {"adaln", *["rope"] * ("sd3" not in name)}


@pytest.mark.parametrize("name", LAUNCHES)
def test_outputs_and_launches(name, launches):
    stock, patched = tiny.pair(name)
    assert_close(infer(patched, tiny.inputs(name)), infer(stock, tiny.inputs(name)))
    counts = Counter(launch.name for launch in launches if "merge" not in launch.name)
    assert counts == Counter(dict(zip(KERNELS, LAUNCHES[name], strict=True)))


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "torch") for name in tiny.VARIANTS),
        *(
            pytest.param(name, "triton", marks=pytest.mark.slow if name in ON_KERNELS else pytest.mark.thorough)
            for name in tiny.VARIANTS
        ),
    ],
    indirect=["backend"],
)
def test_outputs_and_gradients(name, backend):
    stock, patched = tiny.pair(name)
    assert_close(results(patched.train(), tiny.inputs(name)), results(stock.train(), tiny.inputs(name)))
    assert not tiny.fallbacks(patched)


def assert_errs_at_most_twice_as_much(found, plain, exact):
    assert {key: value.dtype for key, value in found.items()} == {key: value.dtype for key, value in plain.items()}
    # One tiny parameter's error is too much a matter of chance, so the gradients are judged together.
    for keys in (["output"], exact.keys() - {"output"}):
        ours, theirs = (torch.cat([(side[key] - exact[key]).flatten() for key in keys]) for side in (found, plain))
        assert ours.norm() <= 2 * theirs.norm()


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS, indirect=True)
@pytest.mark.parametrize("name", ["wan", "flux", "qwen-edit", "h3", "ltx2.3", "z-image"])
@pytest.mark.in_turn("backend")
def test_bfloat16(name, backend):
    stock, patched = tiny.pair(name)
    exact = results(tiny.build(name).double(), tiny.inputs(name, torch.float64))
    found, plain = (results(model.bfloat16(), tiny.inputs(name, torch.bfloat16)) for model in (patched, stock))
    assert_errs_at_most_twice_as_much(found, plain, exact)


@pytest.mark.parametrize("name", tiny.thinned(tiny.MODELS, tiny.ONE_OF_EACH))
def test_autocast(name):
    stock, patched = tiny.pair(name)
    exact = results(tiny.build(name).double(), tiny.inputs(name, torch.float64))
    with torch.autocast("cpu"):
        found, plain = (results(model, tiny.inputs(name)) for model in (patched, stock))
    assert_errs_at_most_twice_as_much(found, plain, exact)


@pytest.mark.parametrize(
    ("name", "path", "streams"),
    [
        ("flux", "transformer_blocks.0", [0]),
        ("flux", "single_transformer_blocks.0", [0, 1]),
        ("qwen", "transformer_blocks.0", [0, 1]),
    ],
)
@pytest.mark.parametrize("backend", ["torch", pytest.param("cpu", marks=pytest.mark.thorough)], indirect=True)
def test_float16_overflow_is_clipped(name, path, streams, backend):
    outputs = []
    for model in tiny.pair(name):
        block = model.half().get_submodule(path)
        for layer in ("ff_context", "proj_out", "img_mlp", "txt_mlp"):
            if hasattr(block, layer):
                getattr(block, layer).register_forward_hook(lambda module, args, out: torch.full_like(out, torch.inf))
        block.register_forward_hook(lambda module, args, out: outputs.append([out[i] for i in streams]))
        infer(model, tiny.inputs(name, torch.float16))
    assert all(stream.isfinite().all() for stream in outputs[1])
    assert_close(outputs[1], outputs[0])


@pytest.mark.parametrize("name", ["wan", "flux", "h3"])
def test_a_mask_reaches_the_attention(name):
    def mask(module, args, kwargs):
        tokens = {"wan": tiny.TOKENS, "flux": tiny.TOKENS + tiny.WORDS, "h3": tiny.TOKENS + tiny.WORDS + 2}[name]
        causal = torch.ones(1, 1, tokens, tokens, dtype=torch.bool).tril()
        return ((*args[:2], causal, *args[3:]), kwargs) if args else (args, kwargs | {"attention_mask": causal})

    stock, patched = tiny.pair(name)
    unmasked = infer(stock, tiny.inputs(name))
    for model in (stock, patched):
        tiny.attention(tiny.blocks(model)[0]).register_forward_pre_hook(mask, with_kwargs=True)
    assert_close(infer(patched, tiny.inputs(name)), infer(stock, tiny.inputs(name)))
    assert not torch.allclose(infer(patched, tiny.inputs(name)), unmasked, atol=1e-3)
    assert not tiny.fallbacks(patched)


def halve(module):
    module.register_forward_hook(lambda module, args, out: out / 2)


def own_processor(block):
    class Custom(type(tiny.attention(block).processor)):
        pass

    tiny.attention(block).set_processor(Custom())


CHANGES = {
    "processor is Custom": own_processor,
    "hook on a norm": lambda block: halve(tiny.attention(block).norm_k),
    "norm of another kind (Tanh)": lambda block: setattr(tiny.attention(block), "norm_q", nn.Tanh()),
}


@pytest.mark.parametrize("name", ["wan", "flux", "ltx2", "h3"])
def test_norms_of_q_and_k_that_rope_cannot_fuse_run_before_it(name):
    stock, patched = tiny.pair(name)
    for model in (stock, patched):
        tiny.attention(tiny.blocks(model)[0]).norm_k.eps = 1.0
    assert_close(infer(patched, tiny.inputs(name)), infer(stock, tiny.inputs(name)))
    assert not tiny.fallbacks(patched)


@pytest.mark.parametrize("reason", CHANGES)
@pytest.mark.parametrize("name", [name.replace("sd3", "sd3.5") for name in tiny.MODELS])
@pytest.mark.in_turn("reason")
def test_one_attention_falls_back(name, reason):
    stock, patched = tiny.pair(name)
    for model in (stock, patched):
        CHANGES[reason](tiny.blocks(model)[0])
    assert_close(infer(patched, tiny.inputs(name)), infer(stock, tiny.inputs(name)))
    assert tiny.fallbacks(patched) == {(ATTENTION, reason): 1}


@pytest.mark.parametrize(
    ("name", "path", "step"),
    [
        ("wan", "blocks.0.norm2", BLOCK),
        ("wan-i2v", "blocks.0.attn2.norm_added_k", ATTENTION),
        ("flux", "transformer_blocks.0.norm2_context", BLOCK),
        ("flux", "transformer_blocks.0.norm1.norm", "AdaLN"),
        ("flux", "transformer_blocks.0.attn.norm_added_q", ATTENTION),
        ("flux", "single_transformer_blocks.0.norm.norm", "AdaLN"),
        ("qwen-edit", "transformer_blocks.0.txt_norm2", BLOCK),
        ("qwen", "norm_out.norm", FINAL),
        ("h3", "transformer_blocks.1.norm1", BLOCK),
        ("h3", "norm_out.norm", FINAL),
    ],
)
def test_a_hooked_norm_is_still_called(name, path, step):
    stock, patched = tiny.pair(name)
    for model in (stock, patched):
        halve(model.get_submodule(path))
    assert_close(infer(patched, tiny.inputs(name)), infer(stock, tiny.inputs(name)))
    assert tiny.fallbacks(patched) == {(step, "hook on a norm"): 1}


@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook"])
@pytest.mark.parametrize("scope", ["own", "every module's"])
def test_a_norms_backward_hook_still_fires(scope, kind):
    _, patched = tiny.pair("h3")
    norm, seen = patched.norm_out.norm, []
    owner, prefix = (norm, "register_") if scope == "own" else (nn.modules.module, "register_module_")
    x, temb = torch.randn(1, 2, patched.config.hidden_size), torch.randn(1, patched.config.time_embed_dim)
    with getattr(owner, prefix + kind)(lambda module, *_: seen.append(module)):
        out = patched.norm_out(x.requires_grad_(), temb.requires_grad_(), torch.zeros(2, dtype=torch.long))
        out.sum().backward()
    assert norm in seen


@pytest.mark.parametrize("name", tiny.thinned([name for name in tiny.MODELS if name != "sd3"], tiny.FIRST))
def test_context_parallelism_reaches_the_back_end_in_the_same_calls(name, monkeypatch):
    registry = diffusers.models.attention_dispatch._AttentionBackendRegistry
    (chosen, native), config, seen = registry.get_active_backend(), object(), []

    def on_one_rank(_parallel_config, **arguments):
        if _parallel_config is config:
            seen[-1].append([arguments[part] for part in ("query", "key", "value", "attn_mask")])
        return native(**arguments)

    monkeypatch.setitem(registry._backends, chosen, on_one_rank)
    models, outputs = tiny.pair(name), []
    for model in models:
        for processor in filter(None, (getattr(module, "processor", None) for module in model.modules())):
            processor._parallel_config = config
        seen.append([])
        outputs.append(infer(model, tiny.inputs(name)))
    assert_close(*outputs)
    if name == "skyreels":  # which trades the text's keys too, though every rank has them all
        del seen[0][1::2]
    assert_close(*(sorted(calls, key=lambda call: call[0].numel()) for calls in seen))  # LTX-2's streams are apart
    assert seen[0] and tiny.fallbacks(models[1]) == {}


def test_learned_tables_get_their_gradient():
    stock, patched = tiny.pair("h3")
    for model in (stock, patched):
        model.rope.inv_freq = nn.Parameter(model.rope.inv_freq)
    found = results(patched, tiny.inputs("h3"))
    assert_close(found, results(stock, tiny.inputs("h3")))
    assert "rope.inv_freq" in found
    assert tiny.fallbacks(patched) == {(ATTENTION, "learned RoPE tables"): 2}


def test_an_unknown_argument_and_a_replaced_helper_fall_back():
    stock, patched = tiny.pair("qwen")
    for model in (stock, patched):
        model.transformer_blocks[0]._modulate = lambda x, vectors, index=None: (x, 0.5)
    given = tiny.inputs("qwen") | {"attention_kwargs": {"novel": 1}}
    assert_close(infer(patched, given), infer(stock, given))
    assert tiny.fallbacks(patched) == {(ATTENTION, "argument novel"): 2, (BLOCK, "_modulate was replaced"): 1}


def test_flux_with_an_ip_adapter():
    stock = tiny.build("flux")
    adapter = diffusers.models.transformers.transformer_flux.FluxIPAdapterAttnProcessor(32, 6)
    stock.transformer_blocks[0].attn.set_processor(adapter)
    stock.transformer_blocks[0].attn.extra = nn.Identity()  # such processors often add layers to the module
    patched = copy.deepcopy(stock)
    kinetrope.patch(patched)
    given = tiny.inputs("flux") | {"joint_attention_kwargs": {"ip_hidden_states": [torch.randn(tiny.BATCH, 4, 6)]}}
    assert_close(infer(patched, given), infer(stock, given))
    assert tiny.fallbacks(patched)[ATTENTION, "processor is FluxIPAdapterAttnProcessor"] == 1


def test_a_module_without_weights_can_stand_in_for_h3s_projections():
    class Stored(nn.Module):
        def __init__(self, tables):
            super().__init__()
            self.tables = tables

        def forward(self, temb):
            return self.tables

    stock, patched = tiny.pair("h3")
    for blocks in zip(stock.transformer_blocks, patched.transformer_blocks, strict=True):
        blocks[0].adaln_proj = blocks[1].adaln_proj = Stored(torch.randn(6, 6, 24).unbind(1))
    assert_close(infer(patched, tiny.inputs("h3")), infer(stock, tiny.inputs("h3")))
    assert not tiny.fallbacks(patched)


@pytest.mark.parametrize(
    ("name", "owner", "function", "code"),
    [
        ("wan", "transformer_wan", "_get_added_kv_projections", lambda attn, x: (attn.add_v_proj(x),) * 2),
        ("flux", "transformer_flux", "apply_rotary_emb", lambda x, *tables, **options: x),
        ("qwen", "transformer_qwenimage", "apply_rotary_emb_qwen", lambda x, *tables, **options: x),
        ("h3", "transformer_minimax_h3", "_apply_rotary_emb", lambda x, *tables: x),
    ],
)
def test_a_changed_library_is_refused(monkeypatch, name, owner, function, code):
    model = tiny.build(name)
    rewrite(monkeypatch, import_module(f"diffusers.models.transformers.{owner}"), function, code)
    with pytest.raises(PatchError, match="other results"):
        kinetrope.patch(model)


@pytest.mark.parametrize("name", [*tiny.FIRST, "sd3", "ltx2"])
def test_an_unexpected_layer_is_refused(name):
    model = tiny.build(name)
    tiny.attention(tiny.blocks(model)[1]).to_gate = nn.Linear(2, 2)
    with pytest.raises(PatchError, match="unexpected to_gate"):
        kinetrope.patch(model)
    assert not any("forward" in vars(module) for module in model.modules())
