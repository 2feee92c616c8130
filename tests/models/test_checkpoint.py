import json
import weakref
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import save_file
from torch import nn

from kinetrope.models.checkpoint import MAX_CONFIG_BYTES, Checkpoint, Share, load_into

INDEX = "model.safetensors.index.json"


@pytest.fixture
def weights():
    return {"a": torch.randn(2, 3), "b": torch.randn(4).bfloat16(), "c": torch.tensor(0.5)}


def save_shards(folder, weights):
    folder.mkdir(parents=True, exist_ok=True)
    for name, tensor in weights.items():
        save_file({name: tensor}, folder / f"{name}.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": {name: f"{name}.safetensors" for name in weights}}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("name", "text"), [("c.json", '{"n": 2,\n"é": [0.5]}\n'), ("c.yaml", "n: 2\né: [0.5]\n")])
def test_config_reads_the_same_however_it_was_saved(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    assert Checkpoint(tmp_path).config(name) == {"n": 2, "é": [0.5]}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.json", '{"n": 2,\n', "c.json is not valid JSON.*line 2"),
        ("c.json", "[" * 100_000, "not valid JSON"),
        ("c.yaml", "n: 2\n\tm: 3", "c.yaml is not valid YAML.*line 2"),
        ("c.yaml", "n: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("c.yaml", "", "does not hold a mapping"),
        ("c.yaml", "#" * (MAX_CONFIG_BYTES + 1), "limit of 1 MiB"),
    ],
    ids=["cut", "deep", "tab", "code", "empty", "huge"],
)
def test_bad_config_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        Checkpoint(tmp_path).config(name)


@pytest.mark.parametrize("filename", ["one.safetensors", "one.pth", "old.pth", "sub/model.safetensors", f"sub/{INDEX}"])
def test_every_layout_gives_the_same_mapping(tmp_path, weights, filename):
    save_file(weights, tmp_path / "one.safetensors")
    torch.save(weights, tmp_path / "one.pth")
    torch.save(weights, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    save_shards(tmp_path / "sub", weights)
    tensors = Checkpoint(str(tmp_path)).tensors(filename)
    torch.testing.assert_close(dict(tensors), weights, rtol=0, atol=0)
    assert [tensors.shape(name) for name in "abc"] == [(2, 3), (4,), ()]
    assert len(tensors) == 3 and "d" not in tensors and tensors.get("d") is None


@pytest.mark.parametrize(("filename", "save"), [("w.safetensors", save_file), ("w.pth", torch.save)])
def test_tensors_do_not_change_with_their_file(tmp_path, weights, filename, save):
    path = tmp_path / filename
    save(weights, path)
    read = Checkpoint(tmp_path).tensors(filename)["a"]
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(read, weights["a"])


@pytest.mark.parametrize(("filename", "save"), [("w.safetensors", save_file), ("w.pth", torch.save)])
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-30], lambda data: b"", lambda data: b"version https://git-lfs.github.com/spec/v1\n"],
    ids=["cut", "empty", "pointer"],
)
def test_damaged_file_is_named(tmp_path, weights, filename, save, damage):
    path = tmp_path / filename
    save(weights, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{filename} is cut short or is not"):
        Checkpoint(tmp_path).tensors(filename)


@pytest.mark.parametrize("filename", ["one.safetensors", "one.pth", INDEX])
def test_a_share_is_a_copy_of_its_rows_or_columns(tmp_path, filename):
    weights = {"w": torch.randn(12, 5)}
    save_file(weights, tmp_path / "one.safetensors")
    torch.save(weights, tmp_path / "one.pth")
    save_shards(tmp_path, weights)
    tensors, whole = Checkpoint(tmp_path).tensors(filename), weights["w"]
    for share, expected in [
        (None, whole),
        (Share(0, 12, 6, 12), whole[6:]),
        (Share(1, 5, 3, 5), whole[:, 3:]),
        (Share(0, 4, 2, 4, blocks=3), whole[[2, 3, 6, 7, 10, 11]]),
    ]:
        read = tensors.read("w", share)
        assert torch.equal(read, expected) and read.untyped_storage().nbytes() == expected.nbytes
    for share in (Share(0, 8, 0, 4), Share(2, 8, 0, 4)):
        with pytest.raises(ValueError, match=r"w is \[12, 5\] in the checkpoint, but the config needs 8 along axis"):
            tensors.read("w", share)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of the bytes read")
def test_a_share_does_not_read_the_whole_tensor(tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    whole = torch.randn(512, 512)
    save_file({"w": whole}, tmp_path / "model.safetensors")
    tensors, before = Checkpoint(tmp_path).tensors(), bytes_read()
    share = tensors.read("w", Share(0, 512, 0, 64))
    assert bytes_read() - before < whole.nbytes / 2
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert torch.equal(share, whole[:64])


def test_pickle_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"a": Touch()}, tmp_path / "w.pth")
    with pytest.raises(ValueError, match="more than tensors"):
        Checkpoint(tmp_path).tensors("w.pth")
    assert not (tmp_path / "ran").exists()


def test_missing_shard_matters_only_when_needed(tmp_path, weights):
    save_shards(tmp_path, weights)
    (tmp_path / "b.safetensors").unlink()
    tensors = Checkpoint(tmp_path).tensors()
    assert "b" in tensors and torch.equal(tensors["a"], weights["a"])
    with pytest.raises(FileNotFoundError, match=r"has no b\.safetensors"):
        tensors["b"]


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../a.safetensors", "outside"),
        ("..\\a.safetensors", "outside"),
        ("{root}/a.safetensors", "outside"),
        ("b.safetensors", "puts a in b.safetensors, which does not hold it"),
    ],
)
def test_wrong_index_is_refused(tmp_path, weights, shard, message):
    save_shards(tmp_path, weights)
    save_shards(tmp_path / "model", weights)
    (tmp_path / "model" / INDEX).write_text(json.dumps({"weight_map": {"a": shard.format(root=tmp_path)}}))
    with pytest.raises(ValueError, match=message):
        Checkpoint(tmp_path / "model").tensors()["a"]


def test_missing_folder_or_file_is_named(tmp_path):
    for name in [tmp_path / "absent", str(tmp_path / "absent"), "./absent", "absent", "absent/", ""]:
        with pytest.raises(FileNotFoundError, match="there is no folder"):
            Checkpoint(name)
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors$"):
        Checkpoint(tmp_path).tensors()
    (tmp_path / INDEX).write_text("{}")
    with pytest.raises(ValueError, match="no weight_map"):
        Checkpoint(tmp_path).tensors()
    with pytest.raises(NotADirectoryError, match="name the folder"):
        Checkpoint(tmp_path / INDEX)


def test_only_the_shards_asked_for_are_downloaded(tmp_path, weights, monkeypatch):
    save_shards(tmp_path, weights)
    asked = []

    def download(name, filename, revision):
        assert (name, revision) == ("owner/model", "v1")
        asked.append(filename)
        if not (tmp_path / filename).exists():
            raise errors.RemoteEntryNotFoundError("404", response=Mock(headers={}))
        return str(tmp_path / filename)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    tensors = Checkpoint("owner/model", "v1").tensors()
    assert list(tensors) == ["a", "b", "c"] and tensors.shape("b") == (4,)
    assert torch.equal(tensors["b"], weights["b"])
    assert asked == ["model.safetensors", INDEX, "b.safetensors"]


def test_offline_reads_the_cache_and_names_what_it_lacks(tmp_path, weights, monkeypatch):
    repository, commit = tmp_path / "models--owner--model", "1" * 40
    save_shards(repository / "snapshots" / commit, weights)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(Checkpoint("owner/model").tensors()["a"], weights["a"])
    with pytest.raises(OSError, match=r"hub cannot be reached, and its config\.json was not downloaded"):
        Checkpoint("owner/model").config("config.json")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.RepositoryNotFoundError, "neither a folder nor a model on the hub"),
        (errors.GatedRepoError, "is gated"),
        (errors.RevisionNotFoundError, "has no revision v1"),
        (errors.RemoteEntryNotFoundError, "has no model.safetensors$"),
    ],
)
def test_hub_refusals_are_short(monkeypatch, error, message):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=error("", response=Mock(headers={}))))
    with pytest.raises(OSError, match=f"^owner/model .*{message}"):
        Checkpoint("owner/model", "v1").tensors()


def small_model():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].requires_grad_(False)
    return model.to(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_load_into_fills_every_entry_with_a_copy(dtype):
    source = small_model()
    stored = source.state_dict()
    model = small_model().to("meta", dtype)
    load_into(model, lambda name: stored[name].contiguous(), device="cpu")
    assert not {t.data_ptr() for t in stored.values()} & {t.data_ptr() for t in model.state_dict().values()}
    torch.testing.assert_close(model.state_dict(), source.to(dtype).state_dict(), rtol=0, atol=0, check_stride=True)
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in source.parameters()]


def test_load_into_lets_go_of_each_tensor_before_the_next():
    stored, fetched = small_model().state_dict(), []

    def fetch(name):
        assert all(earlier() is None for earlier in fetched)
        fetched.append(weakref.ref(tensor := stored[name].clone()))
        return tensor

    load_into(small_model().to("meta"), fetch, device="cpu")
    assert len(fetched) > 1


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({}, "has no tensor 'weight'"),
        ({"weight": torch.zeros(1, 2)}, r"weight is \[1, 2\] in the checkpoint, but the config needs \[3, 2\]"),
        ({"weight": torch.zeros(3, 2, dtype=torch.int8)}, "weight is torch.int8"),
    ],
)
def test_load_into_refuses_another_model(stored, message):
    with pytest.raises(ValueError, match=message):
        load_into(nn.Linear(2, 3, bias=False, device="meta"), stored.__getitem__, device="cpu")
