"""The reader of binaries must be able to say no, or the gates that rest on it could not fail."""

from types import SimpleNamespace

import pytest
import torch

import kinetrope
from kinetrope import ops
from kinetrope.kernels.attention.forward import attention_kernel
from kinetrope.kernels.attention.tiles import AttentionTile
from kinetrope.runtime.context import watching
from kinetrope.runtime.launch import Launch
from kinetrope.runtime.offline.binary import MainLoop, _main_loop, compiling, read
from kinetrope.runtime.targets import TARGETS
from kinetrope.runtime.tiles import TileChoice
from kinetrope.verify.cases.attention import Dense
from kinetrope.verify.inspection import compile_reports

H100 = TARGETS["sm_90"]


def attention_with(tile, head_dim=128):
    with watching(TileChoice, lambda choice, usual: tile):
        return compile_reports(Dense(4096, 4096, 16, 16, head_dim), torch.bfloat16, H100)[0]


@pytest.mark.parametrize(("offset", "bits"), [(0, 128), (1, 16)])
def test_a_misaligned_view_shows_as_narrow_loads(offset, bits):
    x = torch.empty(64 * 2048 + 1, dtype=torch.bfloat16)[offset:][: 64 * 2048].view(64, 2048)
    with kinetrope.backend("triton"), compiling(H100) as compiled:
        ops.adaln(x)
    assert read(compiled[0]).load_bits == (bits,)


def test_amd_assembly_is_read():
    report = compile_reports(Dense(4096, 4096, 16, 16, 64), torch.bfloat16, TARGETS["gfx942"])[0]
    assert (report.tensor_core, report.load_bits, report.spilled_bytes) == ("MFMA", (128,), 0)
    assert 64 < report.registers <= 512


@pytest.mark.slow
def test_a_tile_too_large_shows_as_spills():
    report = attention_with(AttentionTile(128, 128, 4, 2))
    assert report.spilled_bytes > 0 and report.main_loop.spills > 0


def test_a_small_tile_in_one_stage_shows_no_wgmma_and_no_pipeline():
    report = attention_with(AttentionTile(32, 32, 4, 1))
    assert (report.tensor_core, report.pipelined) == ("HMMA", False)


def test_a_head_padded_to_a_power_of_two_shows():
    assert attention_with(AttentionTile(64, 32, 4, 2), head_dim=104).main_loop.padding == pytest.approx(128 / 104 - 1)


@pytest.mark.parametrize(("precision", "tf32"), [("highest", False), ("high", True)])
def test_float32_follows_the_tf32_setting(request, precision, tf32):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(precision)
    q = torch.empty(1, 32, 1, 16, device="meta")
    with kinetrope.backend("triton"), compiling(H100) as compiled:
        ops.attention(q, q, q)
    assert (".tf32" in compiled[0].binary.asm["ptx"]) == tf32


@pytest.mark.parametrize(
    ("body", "masked", "serialised"),
    [
        (["HGMMA.64x16x16.F32"] * 4 + ["WARPGROUP.DEPBAR.LE gsb0, 0x0"], False, False),
        (["HGMMA.64x16x16.F32", "WARPGROUP.DEPBAR.LE gsb0, 0x0"] * 4, False, True),
        (["HGMMA.64x16x16.F32"] * 4 + ["FSEL R1, R1, -INF, P0"] * 8, True, False),
    ],
)
def test_the_main_loop_is_found_and_read(body, masked, serialised):
    # A search loop with no products comes first, as in packed attention.
    code = ["LDG.E R0, [R2]", "@P0 BRA 0x0", *body, "@P1 BRA 0x20", "EXIT"]
    sass = [(16 * place, line) for place, line in enumerate(code)]
    sizes = {"FORM": SimpleNamespace(queries=64, keys=16, head_dim=32), "PIECES": ((0, 32, 32),)}
    assert _main_loop(sass, Launch(attention_kernel, 1, sizes, 4, 2)) == MainLoop(
        len(body) + 1, masked, serialised, 0.0, 0.0, 0, 0
    )
