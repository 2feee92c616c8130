import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import JITFunction, driver, interpreter

from kinetrope.runtime.launch import Launch, poisoning, prepare
from kinetrope.runtime.offline import harness
from kinetrope.runtime.offline.tracer import AccessError, tracing
from kinetrope.runtime.targets import TARGETS

CPU = torch.device("cpu")


@triton.jit
def product(a, b, out, repeats, N: tl.constexpr):
    tl.static_assert(N >= 16)
    place = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    total = tl.zeros((N, N), tl.float32)
    for _ in range(repeats):
        total += tl.dot(tl.load(a + place), tl.load(b + place))
    tl.store(out + place, total)


@triton.jit
def move(source, out, length, read_step, write_step, spread, N: tl.constexpr):
    lane = tl.arange(0, N)
    values = tl.load(source + tl.program_id(0) * read_step + lane, mask=lane < length)
    tl.store(out + tl.program_id(0) * write_step + lane * spread, values)


def moving(source, out, programs=2, length=4, read_step=4, write_step=4, spread=1, N=4):
    arguments = {"length": length, "read_step": read_step, "write_step": write_step, "spread": spread, "N": N}
    prepare(move, CPU, programs, 1, **arguments)(source, out)
    return out


def patchable_names():
    owners = (tl, tl.core, tl.math, tl.tensor, JITFunction, interpreter.interpreter_builder, driver)
    # The grid's position is state that the interpreter always sets before use.
    return [{k: v for k, v in vars(owner).items() if not k.startswith("grid_")} for owner in owners]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_products_and_loops_with_run_time_bounds(dtype):
    a, b = torch.randint(-4, 5, (2, 16, 16)).to(dtype)
    out = torch.empty(16, 16)
    prepare(product, CPU, 1, 4, repeats=3, N=16)(a, b, out)
    assert torch.equal(out, 3 * (a.float() @ b.float()))


def test_bfloat16_rounds_to_nearest_even():
    x = torch.cat([torch.randn(1020), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, torch.inf, -0.0])])
    out = moving(x, torch.empty(1024, dtype=torch.bfloat16), programs=1, length=1024, N=1024)
    assert torch.equal(out.view(torch.int16), x.bfloat16().view(torch.int16))


def test_triton_is_left_as_it_was_found_even_after_an_error():
    moving(torch.ones(8), torch.empty(8))
    before = patchable_names()
    with pytest.raises(AccessError), tracing():
        moving(torch.ones(7), torch.empty(8))
    with harness.absent_gpu(TARGETS["sm_80"]):
        Launch(product, 1, {"repeats": 2, "N": 16}, 4, 1).compile(tuple(torch.ones(3, 16, 16)))
    assert patchable_names() == before


def test_static_asserts_still_fire_after_interpreting(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    moving(torch.ones(8), torch.empty(8))
    with pytest.raises(triton.compiler.errors.CompileTimeAssertionFailure), harness.absent_gpu(TARGETS["sm_90"]):
        Launch(product, 1, {"repeats": 2, "N": 8}, 4, 1).compile(tuple(torch.ones(3, 8, 8)))


def test_the_tracer_counts_bytes():
    with tracing() as traffic:
        moving(torch.ones(6), torch.empty(8), read_step=2)
    counts = [(each.argument, each.read, each.distinct_read, each.written) for each in traffic]
    assert counts == [("source", 32, 24, 0), ("out", 0, 0, 32)]


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((7, 8), {}, r"program 1 of move reads an element outside every argument, at source \+ 7"),
        ((8, 7), {}, r"program 1 of move writes an element outside every argument, at out \+ 7"),
        ((8, 8), {"write_step": 3}, r"writes an element that another program writes, at out \+ 3"),
        ((8, 8), {"spread": 0}, "from two lanes at once"),
    ],
)
def test_the_tracer_stops_a_bad_access_inside_the_parent_storage(sizes, options, message):
    parent = torch.zeros(2, 16)
    parent[0] = 1
    with pytest.raises(AccessError, match=message), tracing():
        moving(parent[0, : sizes[0]], parent[1, : sizes[1]], **options)
    assert not parent[1, 7:].any()


@pytest.mark.parametrize(
    ("read", "written", "message"),
    [(0, 4, "reads .* another program writes"), (4, 0, "writes .* another program reads")],
)
def test_the_tracer_sees_one_program_read_what_another_writes(read, written, message):
    memory = torch.ones(12)
    with pytest.raises(AccessError, match=message), tracing():
        moving(memory[read : read + 8], memory[written : written + 8])


def test_masked_lanes_with_no_default_and_unwritten_outputs_become_nan():
    with poisoning(), tracing():
        out = moving(torch.ones(8), torch.zeros(10), length=3)
    assert out.isnan().tolist() == [False, False, False, True] * 2 + [True] * 2


@triton.jit
def cast(source, out, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.load(source + tl.arange(0, N)).to(out.dtype.element_ty))


def test_float8_casts_are_torchs_on_every_value_and_midpoint():
    every = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    widened = torch.empty(256)
    prepare(cast, CPU, 1, 1, N=256)(every, widened)
    torch.testing.assert_close(widened, every.float(), rtol=0, atol=0, equal_nan=True)

    rising = widened.nan_to_num().sort().values
    middle = (rising + rising.roll(1)) / 2
    tried = torch.cat([rising, middle, middle.nextafter(rising), middle.nextafter(rising.roll(1))])
    rounded = torch.empty(1024, dtype=torch.float8_e4m3fn)
    prepare(cast, CPU, 1, 1, N=1024)(tried, rounded)
    assert rounded.view(torch.uint8).equal(tried.to(torch.float8_e4m3fn).view(torch.uint8))
