"""Against flash-attn itself: its Triton rotary kernel in the interpreter, and its attention on a GPU."""

import ast
import inspect
import os
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

import pytest
import torch

from kinetrope.ops import compat
from kinetrope.verify.accuracy import compare
from tests.ops.compat import plain
from tests.ops.compat.plain import ROTARY_CASES, int32
from tests.ops.support import judge


@pytest.fixture
def package():
    """`KINETROPE_FLASH_ATTN` names a folder that must hold flash-attn. Otherwise an installed one serves, if any."""
    if folder := os.environ.get("KINETROPE_FLASH_ATTN"):
        return Path(folder) / "flash_attn"
    if installed := find_spec("flash_attn"):
        return Path(installed.submodule_search_locations[0])
    pytest.skip("needs flash-attn: make test-flash-attn")


@pytest.mark.parametrize("name", sorted(set(compat.__all__) - {"dreamzero", *vars(compat.wan)}))
def test_arguments_have_flash_attns_names_order_and_defaults(name, package):
    files = ("flash_attn_interface.py", "layers/rotary.py", "bert_padding.py")
    nodes = (node for file in files for node in ast.parse((package / file).read_bytes()).body)
    (theirs,) = (node.args for node in nodes if getattr(node, "name", None) == name)
    ours = inspect.signature(getattr(compat, name)).parameters
    assert list(ours) == [argument.arg for argument in theirs.args]
    defaults = [each.default for each in ours.values() if each.default is not each.empty]
    assert defaults == [ast.literal_eval(default) for default in theirs.defaults]


@pytest.fixture
def their_rotary(package, monkeypatch):
    import triton.language  # noqa: F401  (so that Triton's own library is not defined as interpreted)

    # By path, since the package imports its CUDA extension.
    spec = spec_from_file_location("their_rotary", package / "ops/triton/rotary.py")
    module = module_from_spec(spec)
    with monkeypatch.context() as loading:
        loading.setenv("TRITON_INTERPRET", "1")
        spec.loader.exec_module(module)

    def run(*args, **kwargs):
        with monkeypatch.context() as running:
            running.setattr(torch.cuda, "device", nullcontext)
            running.setattr(torch.library, "wrap_triton", lambda kernel: kernel)
            return module.apply_rotary(*args, **kwargs)

    return run


# Not bfloat16, which Triton's own interpreter rounds wrongly.
@pytest.mark.parametrize(("dtype", "inplace"), [(torch.float32, False), (torch.float16, True)])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("case", ROTARY_CASES)
def test_rotary(case, interleaved, dtype, inplace, their_rotary, backend):
    shape, options = ROTARY_CASES[case]
    cos, sin = (table.to(dtype) for table in plain.tables(12, 6))
    options = {"cos": cos, "sin": sin, "interleaved": interleaved, **options}
    x, grad = torch.randn(2, *shape, 3, 16, dtype=dtype)
    leaf = x.clone().requires_grad_()
    out = compat.apply_rotary_emb(leaf.clone(), inplace=inplace, **options)
    out.backward(grad)
    # Their backward is the same kernel, turning the other way.
    for found, given, conjugate in ((out, x, False), (leaf.grad, grad, True)):
        theirs = their_rotary(given.clone(), inplace=inplace, conjugate=conjugate, **options)
        assert judge(found, theirs, theirs.double()).passed


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys", "head_dim"), [(200, 333, 128), (333, 200, 36)])
@pytest.mark.parametrize("varlen", [False, True])
def test_attention(varlen, queries, keys, head_dim, causal, launches):
    flash_attn = pytest.importorskip("flash_attn", exc_type=ImportError)
    name, formula, options = "flash_attn_func", plain.attention, {}
    qkv = [torch.randn(2, *sizes, head_dim).cuda().bfloat16() for sizes in ((queries, 8), (keys, 2), (keys, 2))]
    if varlen:
        spans = {"cu_seqlens_q": int32(0, 70, 2 * queries).cuda(), "cu_seqlens_k": int32(0, 130, 2 * keys).cuda()}
        name, formula = "flash_attn_varlen_func", partial(plain.varlen_attention, **spans)
        options = {**spans, "max_seqlen_q": 2 * queries - 70, "max_seqlen_k": 2 * keys - 130}
        qkv = [x.flatten(0, 1) for x in qkv]
    ours, theirs = (partial(getattr(library, name), causal=causal, **options) for library in (compat, flash_attn))
    formula = partial(formula, causal=causal)

    def reference(*qkv):
        return (formula if qkv[0].dtype is torch.float64 else theirs)(*qkv)

    for backward in (False, True):
        # The first shows that they mean what the formula does; the second that we err at most twice as much.
        accuracies = compare(theirs, formula, qkv, backward=backward) + compare(ours, reference, qkv, backward=backward)
        assert all(accuracy.passed for accuracy in accuracies), accuracies
