"""The models in 8 bits, on the goldens' random weights. Run with -s for the manual's table."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from kinetrope.models import TAEHV, CausalWan, CausalWanConfig, NaViT, NaViTConfig, Waypoint, WaypointConfig, shard
from kinetrope.models.quantized import EIGHT_BITS_BY_NAME, QuantizedLinear, QuantizedWeight
from kinetrope.pipelines import LLaDA2, Snapshot, WorldEngine, WorldPool
from tests.models.causal_wan import tiny as tiny_wan
from tests.models.causal_wan.test_causal_wan_golden import case, folders, replay  # noqa: F401
from tests.models.llada2 import tiny as tiny_llada2
from tests.models.waypoint import tiny
from tests.models.waypoint.test_golden import commit_seed, controls_of
from tests.pipelines.video import golden as self_forcing

each_quant = pytest.mark.parametrize("quant", EIGHT_BITS_BY_NAME)
MODELS = {
    "waypoint": partial(Waypoint, WaypointConfig.from_dict(tiny.CONFIG)),
    "causal_wan": partial(CausalWan, CausalWanConfig(**tiny_wan.SIZES, model_type="t2v")),
    "llada2": partial(LLaDA2, tiny_llada2.CONFIG),
}


def waypoint(request, most, storage, **options):
    folder = request.getfixturevalue("golden_root") / "waypoint"
    model, given = Waypoint.from_pretrained(folder, **options), load_file(folder / "case.safetensors")
    commit_seed(model, given, state := model.new_state(storage=storage))
    return [
        model.generate(*pair, state=state)
        for pair in zip(given["noise"][:most].split(1), controls_of(given).split(1), strict=False)
    ]


def causal_wan(request, most, storage, **options):
    model, given = (
        CausalWan.from_pretrained(request.getfixturevalue("folders")["t2v"], **options),
        request.getfixturevalue("case"),
    )
    state = model.new_state(len(given["context"]), storage=storage)
    return [found for found, _ in replay(model, state, given, "t2v", most)]


def llada2(request, most, storage, **options):
    folder = request.getfixturevalue("golden_root") / "llada2"
    model, ids = LLaDA2.from_pretrained(folder, **options), load_file(folder / "case.safetensors")["window.ids"]
    state = model.new_state(block_length=8, storage=storage)
    model(ids[None, :-8], state=state, commit=True)
    return [model(ids[None, -8:], state=state)]


def longlive(request, most, storage, **options):
    root, folder = request.getfixturevalue("golden_root"), request.getfixturevalue("tmp_path")
    return [self_forcing.roll(root, folder, "infinity", most, storage=storage, **options)[0]]


@pytest.mark.golden
@pytest.mark.parametrize("rollout", [waypoint, causal_wan, llada2, longlive])
@pytest.mark.parametrize(
    ("backend", "most"), [("torch", 2), pytest.param("auto", None, marks=pytest.mark.thorough)], indirect=["backend"]
)
def test_the_error_of_a_golden_rollout(rollout, backend, most, request):
    def run(dtype=torch.bfloat16, storage=None, quant=None):
        return torch.cat([x.flatten().float() for x in rollout(request, most, storage, dtype=dtype, quant=quant)])

    exact, settings = run(torch.float32), {"bfloat16": {}}
    for name, bits in EIGHT_BITS_BY_NAME.items():
        settings |= {f"{name} ring": {"storage": bits}, f"{name} products": {"quant": name}}
    errors = {name: float((run(**options) - exact).norm() / exact.norm()) for name, options in settings.items()}
    if most is None:
        print(rollout.__name__, {name: f"{error:.1%}" for name, error in errors.items()})
    assert len(set(errors.values())) == len(errors)
    # FP8 has 3 bits of mantissa where bfloat16 has 7.
    # Random routers choose other experts at the least change, so that LLaDA2's products are held only to stay related.
    assert max(errors.values()) < (0.5 if rollout is llada2 else 16 * errors["bfloat16"])


@each_quant
@pytest.mark.parametrize("name", MODELS)
def test_only_the_blocks_matrices_are_quantised(name, quant):
    model = MODELS[name](quant=quant)
    quantised = [path for path, module in model.named_modules() if isinstance(module, QuantizedWeight)]
    assert quantised and all(path.startswith(("blocks.", "layers.")) for path in quantised)
    blocks = model.layers if name == "llada2" else model.blocks
    left = [path for path, x in blocks.named_parameters() if x.dim() > 1 and x.itemsize > 1]
    assert all(path.endswith(("scales", "modulation", "gate.weight")) for path in left)


@pytest.mark.parametrize(
    "make",
    [
        *MODELS.values(),
        *(partial(make, quant="fp8") for make in MODELS.values()),
        partial(TAEHV, width=2),
        partial(NaViT, NaViTConfig(hidden_size=16, num_attention_heads=1, intermediate_size=8, num_hidden_layers=1)),
    ],
)
def test_what_must_stay_wide_survives_any_cast(make):
    built, model = make(dtype=torch.bfloat16).state_dict(), make(dtype=torch.float32)
    before = copy.deepcopy(model.state_dict())
    for cast in (model.half, lambda: torch.nn.Sequential(model).to("cpu", torch.bfloat16)):
        cast()
    for name, x in model.state_dict().items():
        assert x.dtype is built[name].dtype
        assert x.dtype is torch.bfloat16 or x.float().equal(before[name].float())
    assert {module.dtype for module in model.modules() if hasattr(module, "dtype")} == {torch.bfloat16}


def test_a_router_widens_and_comes_back_to_float32():
    model = tiny_llada2.model(torch.bfloat16)
    router = model.layers[1].mlp.gate
    assert [(model.to(dtype), router.expert_bias.dtype)[1] for dtype in (torch.float64, torch.float16)] == [
        *(torch.float64, torch.float32)
    ]


@each_quant
def test_only_attentions_output_takes_a_launch_to_quantise(quant, launches):
    counts = []
    for model in (MODELS["waypoint"](), MODELS["waypoint"](quant=quant)):
        launches.clear()
        model(torch.randn(1, *model.config.latent_shape), 1.0, torch.zeros(1, 259), state=model.new_state())
        counts.append(Counter(launch.name for launch in launches))
    assert counts[1] - counts[0] == {"quantized_linear_kernel": 10, "quantize_kernel": 2}


def test_llada2_mini_fits_a_24_gb_card():
    assert sum(x.nbytes for x in LLaDA2(device="meta", dtype=torch.bfloat16, quant="int8").parameters()) < 16 * 2**30


def test_what_does_not_go_with_8_bits_is_named():
    with pytest.raises(ValueError, match=r"offload.*quant='int8'"):
        MODELS["llada2"](quant="int8", gpu_experts=2)
    with pytest.raises(ValueError, match=r"quant='fp8' cannot be sharded"):
        shard(MODELS["causal_wan"](quant="fp8"), None)
    with pytest.raises(ValueError, match=r"quant must be one of.*int8"):
        Waypoint.from_pretrained("nobody/nothing", quant="int4")


@each_quant
def test_snapshots_hold_the_storage(quant, tmp_path):
    plain = tiny.pool()
    pools = [WorldPool(plain.model, plain.taehv, 2, storage=EIGHT_BITS_BY_NAME[quant]) for _ in range(2)]
    world = pools[0].open(3)
    tiny.play(pools[0], world, 5)
    pools[0].snapshot(world).save(tmp_path / "world")
    tiny.assert_equal(tiny.play(pools[1], pools[1].restore(tmp_path / "world"), 2), tiny.play(pools[0], world, 2))
    with pytest.raises(ValueError, match=r"its storage is torch\."):
        plain.restore(Snapshot.load(tmp_path / "world"))
    tiny.play(plain, world := plain.open(), 3)
    assert pools[1].restore(plain.snapshot(world)).clock == 3


@pytest.mark.parametrize(("theirs", "ours"), [("intw8a8", "int8"), ("fp8w8a8", "fp8")])
def test_the_engine_takes_upstreams_names(theirs, ours, tmp_path):
    engine = WorldEngine(tiny.write(tmp_path), quant=theirs, device="cpu", dtype=torch.float32)
    assert engine.model.quant == ours and engine.gen_frame().float().std() > 0


def test_weights_in_the_other_8_bits_are_refused():
    int8, fp8 = (QuantizedLinear(torch.nn.Linear(8, 8), dtype) for dtype in (torch.int8, torch.float8_e4m3fn))
    with pytest.raises(ValueError, match="same quant"):
        int8.load_state_dict(fp8.state_dict())
