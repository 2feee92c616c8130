"""What the Hopper kernel compiles to, at the models' real shapes."""

from functools import cache

import pytest
import torch

from kinetrope.bench.tune import plan_sweeps
from kinetrope.runtime.context import watching
from kinetrope.runtime.targets import TARGETS
from kinetrope.runtime.tiles import TileChoice
from kinetrope.verify.cases import CASES
from kinetrope.verify.inspection import compile_reports

H100 = TARGETS["sm_90"]
BY_ID = {case.id: case.real for case in CASES}
QUICK = ["ring_attention:self-forcing/moved-sinks", "varlen_attention:navit/full"]
SLOW = ["ring_attention:self-forcing", "ring_attention:waypoint/720p", "attention:flux", "attention:sd3"]
THOROUGH = ["varlen_attention:qwen2.5-vl/window", "varlen_attention:qwen3-vl", "ring_attention:smolvlm/decode"]
FORMS = [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
FORMS += [pytest.param(name, marks=pytest.mark.thorough) for name in THOROUGH]


@cache
def reports(name, dtype=torch.bfloat16):
    found = compile_reports(BY_ID[name], dtype, H100, route="hopper")
    assert [each.kernel for each in found] in (
        ["attention_hopper_kernel"],
        ["attention_hopper_kernel", "attention_merge_kernel"],
    )
    return found


def assert_sound(report):
    loop = report.main_loop
    assert (report.spilled_bytes, loop.masked, loop.serialised) == (0, False, False)
    assert report.shared_bytes <= H100.shared_bytes
    # A warpgroup that asks for more registers than the others have given up waits for ever.
    producer, consumer = min(report.traded_registers), 240
    assert consumer in report.traded_registers
    assert (report.warps, 2 * consumer + producer) == (12, 3 * report.registers)
    assert report.resident == 1


@pytest.mark.parametrize("name", FORMS)
def test_it_spills_nothing_its_registers_add_up_and_its_softmax_runs_beside_a_product(name):
    report = reports(name)[0]
    assert_sound(report)
    assert report.main_loop.overlapped >= 0.95
    assert (report.tensor_core, report.pipelined, max(report.load_bits)) == ("HGMMA", True, 128)
    # In decoding every program is split and writes only parts, from the accumulators: four threads fill a sector.
    assert max(report.store_bits) == (64 if name.endswith("decode") else 128)
    # Products come in steps of 16 channels, so only 72 is padded.
    assert report.main_loop.padding == pytest.approx(80 / 72 - 1 if BY_ID[name].head_dim == 72 else 0)
    assert report.wave_fill >= 0.9 or name.endswith("decode")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention:wan/int8", "ring_attention:self-forcing/int8-scores"])
def test_in_8_bits_too(name):
    report = compile_reports(BY_ID[name], torch.bfloat16, H100, route="hopper")[2]
    assert_sound(report)
    assert report.main_loop.overlapped >= 0.95 and report.main_loop.instructions < 560
    assert (report.tensor_core, report.pipelined, report.main_loop.padding) == ("IGMMA+QGMMA", True, 0)


@pytest.mark.slow
def test_in_float16_too():
    assert_sound(reports("ring_attention:waypoint/720p", torch.float16)[0])


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["ring_attention:waypoint/720p", "ring_attention:self-forcing/moved-sinks"])
def test_every_tile_that_tune_tries_fits(name):
    (sweep,) = plan_sweeps([BY_ID[name]], H100, ["hopper"])
    for tile in sweep.tiles:
        with watching(TileChoice, lambda choice, usual, tile=tile: tile):
            report = compile_reports(BY_ID[name], torch.bfloat16, H100, route="hopper")[0]
        assert report.shared_bytes <= H100.shared_bytes
        assert 2 * 240 + min(report.traded_registers) == 3 * report.registers
