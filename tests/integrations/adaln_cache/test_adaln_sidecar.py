"""Opening, loading and looking up."""

import json
import math
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from kinetrope import ops
from kinetrope.integrations.adaln_cache import AdaLNSchedule, AdaLNSidecar, tables
from kinetrope.integrations.adaln_cache.tables import CHUNK_BYTES, environment
from kinetrope.runtime.context import watching
from kinetrope.runtime.launch import Launch
from tests.integrations.adaln_cache import tiny

WEIGHT = f"{tiny.BLOCK}.weight"


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("sidecar") / "good").path


def put(*path_and_value):
    *path, key, value = path_and_value

    def change(values):
        for step in path:
            values = values[step]
        values.pop(key) if value is ... else values.update({key: value})

    return change


def poke(name, value):
    return lambda tensors: tensors[name].view(-1)[-1:].fill_(value)


OPENING = [
    ({"metadata": put("format_version", "3")}, "format_version is '3'"),
    ({"metadata": put("format_version", ...)}, "no format_version"),
    ({"metadata": put("manifest", ...)}, "no manifest"),
    ({"metadata": put("manifest", "{")}, "manifest is not JSON"),
    ({"metadata": put("manifest", "[" * 100_000)}, "manifest is not JSON"),
    ({"metadata": put("manifest", "[]")}, "manifest is invalid: Expected `object`, got `array`"),
    ({"manifest": put("math", ...)}, "missing required field `math`"),
    ({"manifest": put("note", 1)}, "unknown field `note`"),
    *(
        ({"manifest": put(key, [])}, rf"Expected `object`, got `array` - at `\$\.{key}`")
        for key in ("architecture", "schedule", "weights", "payload", "math")
    ),
    ({"manifest": put("architecture", "hidden_size", 5)}, "hidden_size is 5 in the cache and 4 in the model"),
    ({"manifest": put("architecture", "hidden_size", ...)}, "architecture lacks hidden_size"),
    ({"manifest": put("architecture", "num_layers", 10**9)}, "<= 1024.*num_layers"),
    ({"manifest": put("model_variant", "ref2va")}, "for the ref2va variant, and the model is fl2va"),
    ({"manifest": put("model_variant", {})}, r"Expected `str`, got `object` - at `\$\.model_variant`"),
    ({"manifest": put("model_variant", "t2va")}, r"Invalid enum value 't2va' - at `\$\.model_variant`"),
    ({"manifest": put("architecture", "depth", 1)}, "architecture has an unexpected 'depth'"),
    ({"manifest": put("architecture", "num_layers", True)}, r"got `bool` - at `\$\.architecture\.num_layers`"),
    ({"manifest": put("schedule", "flow_shift", ...)}, "schedule lacks flow_shift"),
    ({"manifest": put("schedule", "seed", 0)}, "schedule has an unexpected 'seed'"),
    ({"manifest": put("schedule", "num_steps", 3.0)}, r"Expected `int`, got `float` - at `\$\.schedule\.num_steps`"),
    ({"manifest": put("schedule", "flow_shift", math.nan)}, "flow_shift must be finite"),
    ({"manifest": put("schedule", "flow_shift", 10**400)}, "flow_shift"),
    ({"manifest": put("schedule", "num_steps", 10**12)}, "num_steps must be at most"),
    ({"manifest": put("schedule", "mode", "ref2va-image")}, "ref2va-image does not belong to its variant fl2va"),
    ({"manifest": put("weights", WEIGHT, ...)}, f"weights lacks {WEIGHT}"),
    ({"manifest": put("weights", "norm.weight", "0" * 64)}, "weights has an unexpected 'norm.weight'"),
    ({"tensors": put("final_params", ...)}, "tensors lacks final_params"),
    ({"tensors": put("more", torch.ones(1))}, "tensors has an unexpected 'more'"),
    ({"manifest": put("payload", "plan_lengths", ...)}, "payload lacks plan_lengths"),
    ({"manifest": put("weights", WEIGHT, "A" * 64)}, r"matching regex .* at `\$\.weights\["),
    ({"manifest": put("payload", "block_params", None)}, r"Expected `str`, got `null` - at `\$\.payload\["),
    ({"manifest": put("adapter_sha256", "0" * 64 + "\n")}, r"matching regex .* at `\$\.adapter_sha256`"),
    ({"tensors": put("final_params", torch.zeros(3, 3, 8))}, r"final_params must be bfloat16 \[3, 3, 8\].* got F32"),
    ({"manifest": put("schedule", "num_steps", 4)}, r"plan_timesteps must be float32 \[4, 3\].*\[3, 3\]"),
    ({"tensors": poke("block_params", math.nan)}, "block_params holds values that are not finite"),
    ({"tensors": poke("time_embeddings", -math.inf)}, "time_embeddings holds values that are not finite"),
    ({"tensors": poke("block_params", 7), "digests": False}, "block_params does not match its digest"),
    ({"manifest": put("schedule", "flow_shift", 11.0)}, "plan_timesteps is not what its schedule gives"),
    ({"tensors": lambda tensors: tensors["plan_timesteps"][0, 2].fill_(1)}, "plan_timesteps is not what"),
    ({"tensors": poke("plan_lengths", 2)}, "plan_lengths is not what its schedule gives"),
]


@pytest.mark.parametrize(("damage", "message"), OPENING)
def test_damage_is_refused_on_opening(good, tmp_path, damage, message):
    path = tiny.rewrite(good, tmp_path / "bad", **damage)
    with pytest.raises(ValueError, match=f"cannot use the sidecar .*bad: .*{message}"):
        AdaLNSidecar(path, config=tiny.CONFIG, variant="fl2va")


def test_other_metadata_and_loose_json_are_tolerated(good, tmp_path):
    def loosen(metadata):
        values = dict(reversed(json.loads(metadata["manifest"]).items()))
        values["schedule"]["flow_shift"] = 12
        metadata.update(manifest=json.dumps(values, indent=2).replace("\n", "\r\n"), format="pt")

    path = tiny.rewrite(good, tmp_path / "loose", metadata=loosen)
    assert AdaLNSidecar(path, config=tiny.CONFIG, variant="fl2va").manifest == AdaLNSidecar(good).manifest


def test_another_writer_may_order_the_tensors_otherwise(good, tmp_path):
    data = good.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8:start]), b""
    for name in sorted(header.keys() - {"__metadata__"}):
        first, last = header[name]["data_offsets"]
        header[name]["data_offsets"] = len(body), len(body) + last - first
        body += data[start + first : start + last]
    text = json.dumps(header).encode()
    (path := tmp_path / "reordered").write_bytes(len(text).to_bytes(8, "little") + text + body)
    assert body != data[start:] and AdaLNSidecar(path).manifest == AdaLNSidecar(good).manifest


def test_any_json_that_python_writes_may_describe_the_environment(good, tmp_path):
    path = tiny.rewrite(good, tmp_path / "odd", put("math", "note", [math.inf, 10**30, "\ud800"]))
    assert AdaLNSidecar(path).manifest["math"]["note"] == [math.inf, 10**30, "\ud800"]


def test_the_adapter(good, tmp_path):
    (fused := tmp_path / "fused").write_bytes(b"abc")
    (other := tmp_path / "other").write_bytes(b"abd")
    sidecar = tiny.build(tmp_path / "adapted", adapter=fused)
    assert sidecar.manifest["adapter_sha256"] == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    with pytest.raises(ValueError, match="no adapter file was given"):
        sidecar.load(tiny.weights())
    with pytest.raises(ValueError, match=r"with the adapter of SHA-256 ba78.*other has SHA-256"):
        sidecar.load(tiny.weights(), adapter=other)
    with pytest.raises(ValueError, match="built without an adapter"):
        AdaLNSidecar(good).load(tiny.weights(), adapter=fused)
    assert sidecar.load(tiny.weights(), adapter=fused) is sidecar


@pytest.mark.parametrize("name", tiny.weights())
def test_every_input_is_hashed(good, name):
    weights = tiny.weights()
    weights[name].view(-1)[-1] += 1
    with pytest.raises(ValueError, match=f"built from other weights: {name} has another digest"):
        AdaLNSidecar(good).load(weights)


def test_inputs_come_once_and_other_names_are_ignored(good):
    sidecar, pairs = AdaLNSidecar(good), [*reversed(tiny.weights().items()), ("norm.weight", torch.ones(1))]
    with pytest.raises(TypeError, match="weights must be a checkpoint or a state dict, got list"):
        sidecar.load(pairs)
    with pytest.raises(ValueError, match=f"{tiny.FINAL}.bias came twice, as"):
        sidecar.load(dict(pairs) | {"norm_out.linear.bias": pairs[0][1]})
    with pytest.raises(ValueError, match=r"must be bfloat16 \[72, 10\], got float32"):
        sidecar.load(dict(pairs) | {WEIGHT: torch.ones(72, 10)})
    with pytest.raises(ValueError, match=r"blocks\.2.* is not a weight .* in 2 layers"):
        sidecar.load(tiny.weights(num_layers=3) | tiny.weights())
    sidecar.load(dict(pairs))
    with pytest.raises(ValueError, match="after loading had finished"):
        sidecar.load(dict(pairs))


def test_no_input_is_unseen(good):
    sidecar = AdaLNSidecar(good)
    with pytest.raises(ValueError, match=f"the weights lack {WEIGHT}$"):
        sidecar.load({name: tensor for name, tensor in tiny.weights().items() if name != WEIGHT})
    with pytest.raises(RuntimeError, match=r"call load\(\) before lookup"):
        sidecar.lookup(torch.tensor(tiny.SCHEDULE.plans()[0]))


@pytest.mark.parametrize(("key", "value"), [("torch", "2.0"), ("device_type", "cuda"), ("torch", ...), ("cpu", None)])
def test_the_environment(good, tmp_path, key, value):
    sidecar = AdaLNSidecar(tiny.rewrite(good, tmp_path / "elsewhere", put("math", key, value)))
    with pytest.raises(ValueError, match=f"another numerical environment.*: {key} is .* in the cache and .* here"):
        sidecar.load(tiny.weights())


def test_a_request_has_the_same_contract_even_if_the_plans_are_equal(tmp_path):
    schedule = AdaLNSchedule("t2va", 1, [1.0, 0.0])
    sidecar, request = tiny.build(tmp_path / "one", schedule=schedule), replace(schedule, flow_shift=5)
    sidecar.check_request(AdaLNSchedule("t2va", 1, (1, 0)))
    assert request.plans() == schedule.plans()
    with pytest.raises(ValueError, match=r"flow_shift is 12\.0 in the cache and 5\.0 in the request"):
        sidecar.check_request(request)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A sidecar of 28 MB, which is several chunks."""
    path, config = tmp_path_factory.mktemp("large") / "large", tiny.CONFIG | {"hidden_size": 2048}
    return AdaLNSidecar.build(tiny.weights(**config), path, AdaLNSchedule("fl2va", 60), config=config).path


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: data + b"\0", "not a safetensors file"),
        (lambda data: b"\xff" * 7 + data[7:], "not a safetensors file"),
        (lambda data: b"PK\3\4" + data, "not a safetensors file"),
        (lambda data: data[:-2] + bytes([data[-2] ^ 1]) + data[-1:], "final_params does not match its digest"),
        (lambda data: data.replace(b"format_version", b"model_revision", 1), "not an AdaLN sidecar"),
        (lambda data: data.replace(b":2048", b":9999", 1), r"block_params must be bfloat16 \[60, 3, 2, 179982\]"),
    ],
)
def test_damaged_and_foreign_files_are_refused_before_any_large_allocation(large, tmp_path, damage, message):
    (path := tmp_path / "damaged").write_bytes(damage(large.read_bytes()))
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()  # only now, since a process's first profile imports much of torch
        try:
            with pytest.raises(ValueError, match=message):
                AdaLNSidecar(path)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    peak += max((event.cpu_memory_usage for event in profile.events()), default=0)
    assert peak < 3 * CHUNK_BYTES < large.stat().st_size / 2


def test_a_file_of_several_chunks_loads_whole(large):
    sidecar, stored = AdaLNSidecar(large).load(tiny.weights(hidden_size=2048)), load_file(large)
    for place, plan in enumerate(sidecar.schedule.plans()):
        blocks, _ = sidecar.lookup(torch.tensor(plan))
        assert torch.stack(blocks[1], 1).view(len(plan), -1).equal(stored["block_params"][place, : len(plan), 1])


def test_other_weights_are_refused_before_the_tables_are_allocated(good, monkeypatch):
    monkeypatch.setattr(tables, "empty_results", pytest.fail)
    with pytest.raises(ValueError, match=r"must be bfloat16 \[72\], got bfloat16 \[90\]"):
        AdaLNSidecar(good).load(tiny.weights(hidden_size=5))


def test_a_file_that_changes_after_opening_is_refused(good, tmp_path):
    sidecar = AdaLNSidecar(tiny.rewrite(good, tmp_path / "copy"))
    tiny.rewrite(good, sidecar.path, tensors=poke("block_params", 7))
    with pytest.raises(ValueError, match="block_params does not match its digest"):
        sidecar.load(tiny.weights())
    save_file({"other": torch.ones(1)}, sidecar.path)
    with pytest.raises(ValueError, match="tensors lacks plan_timesteps and 4 more"):
        sidecar.load(tiny.weights())


def test_what_is_not_a_file_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not an ordinary file"):
        AdaLNSidecar(tmp_path)
    with pytest.raises(FileNotFoundError):
        AdaLNSidecar(tmp_path / "absent")


@torch.no_grad()
def test_lookup_gives_views_of_what_the_model_computes(good):
    sidecar, model = AdaLNSidecar(good).load(tiny.weights()), tiny.Native()
    storages = set()
    for plan in tiny.SCHEDULE.plans():
        (blocks, final), embedding = sidecar.lookup(torch.tensor([plan])), model.embed(plan)
        assert torch.stack(blocks[1], 1).view(len(plan), -1).equal(model.compute(tiny.BLOCK, embedding))
        assert torch.cat(final, 1).equal(model.compute(tiny.FINAL, embedding))
        for table in (table for block in blocks for table in block):
            assert table.shape == (3 * len(plan), 4) and table.stride() == (24, 1)
            storages.add(table.untyped_storage())
    assert len(storages) == 1


def test_the_kernel_reads_the_tables_where_they_lie(good, launches):
    blocks, _ = AdaLNSidecar(good).load(tiny.weights()).lookup(torch.tensor(tiny.SCHEDULE.plans()[1]))
    shift, scale, *_ = blocks[1]
    given = set()

    def note(launch, run):
        return lambda *tensors: (given.update(x.data_ptr() for x in launch.named(tensors).values()), run(*tensors))

    with watching(Launch, note):
        ops.adaln(torch.randn(9, 4), scale, shift, index=torch.arange(9))
    assert {scale.data_ptr(), shift.data_ptr()} <= given


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (torch.Tensor.double, "must be float32"),
        (lambda plan: plan[:0], "not empty"),
        (lambda plan: plan[:2], "not a plan"),
        (lambda plan: plan.flip(0), "not a plan"),
        (lambda plan: plan.nextafter(torch.ones(1)), "not a plan"),
    ],
)
def test_lookup_takes_only_whole_exact_plans(good, change, message):
    with pytest.raises(ValueError, match=message):
        AdaLNSidecar(good).load(tiny.weights()).lookup(change(torch.tensor(tiny.SCHEDULE.plans()[1])))


@torch.no_grad()
def test_a_stored_sidecar_opens_in_every_release(tmp_path):
    """Never write the sample again."""
    sample = Path(__file__).parent / "samples" / "sidecar-v4.safetensors"
    assert AdaLNSidecar(sample).schedule == AdaLNSchedule("fl2va", 2, [0.999, 0.5, 0], 12, 3)
    here = tiny.rewrite(sample, tmp_path / "here", put("math", environment(torch.device("cpu"))))
    sidecar, model = AdaLNSidecar(here).load(tiny.weights()), tiny.Native()
    plan = sidecar.schedule.plans()[1]
    blocks, _ = sidecar.lookup(torch.tensor(plan))
    expected = model.compute(tiny.BLOCK, model.embed(plan))
    assert_close(torch.stack(blocks[1], 1).view_as(expected), expected, atol=2**-6, rtol=2**-6)
