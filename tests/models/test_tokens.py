"""With their tokens split over real gloo processes, models give one process's outputs and gradients."""

import re

import pytest
import torch
from torch.testing import assert_close

from kinetrope.media import read_video
from tests.models import token_ranks
from tests.models.causal_wan import tiny
from tests.models.test_parallel import ROOT, run_ranks, torchrun
from tests.models.waypoint import tiny as tiny_world
from tests.pipelines.video.tiny import write_wan

pytestmark = pytest.mark.slow

RESULTS = ["dreamzero", "video", "worlds", "snapshots", "trained", "trained_policy_and_world", "fsdp_with_split_tokens"]
ONLY_ON_TWO = ["in_graphs", "compiled", "trained_on_the_kernels", "trained_with_a_lora", "fsdp", "fsdp_saves"]
ONLY_ON_TWO += ["diffusers_context_parallelism", "trained_after_its_tensors_were_replaced"]
ROUNDED = ["video_in_8_bits", "fsdp_in_bfloat16"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    torch.manual_seed(0)
    tiny.model(**token_ranks.VIDEO, video=token_ranks.SETTINGS).save_pretrained(root / "video")
    (root / "world").mkdir()
    tiny_world.write(root / "world", **token_ranks.WORLD)
    for name, storage in (("plain", None), ("fp8", torch.float8_e4m3fn)):
        pool = token_ranks.open_pool(root, None, storage)
        tiny_world.play(pool, world := pool.open(3), 5)
        snapshot = pool.snapshot(world)
        if storage is not None:  # a bias in the heads of one rank alone
            snapshot.tensors["rings.0.key_offsets"] = torch.zeros(6, 16).index_fill(0, torch.tensor(5), 0.5)
        snapshot.save(root / f"{name}.safetensors")
    return root


@pytest.fixture(scope="module")
def found(folder, tmp_path_factory):
    names = {2: ["refusals", "costs", *RESULTS, *ONLY_ON_TWO, *ROUNDED], 3: ["costs", *RESULTS]}
    return {n: run_ranks(folder, tmp_path_factory.mktemp("ranks"), n, names[n], token_ranks.__file__) for n in names}


def distance(found, expected):
    found, expected = (torch.cat([x.flatten().float() for x in each]) for each in (found, expected))
    return (found - expected).norm() / expected.norm()


def test_two_and_three_processes_give_the_result_of_one(folder, found, subtests):
    for name in RESULTS + ONLY_ON_TWO:
        with subtests.test(name):
            expected = token_ranks.run(name, folder, None)
            for first, *others in (ranks for ranks in found.values() if name in ranks[0]):
                assert_close(first[name], expected, rtol=1e-4, atol=1e-4)
                assert_close([other[name] for other in others], [first[name]] * len(others), rtol=0, atol=0)

    with subtests.test("rounded: closer to one process's than that is to the exact result"):
        ours, alone = (
            found[2][0],
            {name: token_ranks.run(name, folder, None) for name in ["video", "trained", *ROUNDED]},
        )
        assert distance(ours["video_in_8_bits"], alone["video_in_8_bits"]) < distance(
            alone["video_in_8_bits"], alone["video"]
        )
        exact = alone["trained"][-1].values()
        assert distance(ours["fsdp_in_bfloat16"].values(), exact) < 2 * distance(
            alone["fsdp_in_bfloat16"].values(), exact
        )

    with subtests.test("a layer makes two all-to-alls, and a rank holds its heads"):
        whole = token_ranks.run("costs", folder, None)["rings"]
        for count, ranks in found.items():
            sent = [{"gloo:all_to_all": 2 * 2, "gloo:all_gather": gathers} for gathers in (2, 1)]
            expected = {"sent": sent, "rings": tuple(size // count for size in whole)}
            assert [rank["costs"] for rank in ranks] == [expected] * count

    with subtests.test("every rank refuses what cannot be split"):
        parts = [
            "divide the model's 1 heads",
            "or a NaViT",
            "or a Waypoint",
            "split must be one of",
            "after any sharding",
        ]
        parts += [
            "cannot be saved",
            "must include all the ranks",
            "timestep came as",
            "RoPE's tables came as",
            "under FSDP",
        ]
        for rank in found[2]:
            assert [part in message for part, message in zip(parts, rank["refusals"], strict=True)] == [True] * len(
                parts
            )


def test_the_example_learns_and_its_model_plays(tmp_path):
    from kinetrope.cli import main

    example = ROOT / "examples" / "fine_tune.py"
    code, output = torchrun(tmp_path, example, tmp_path / "tuned", "--steps", 30)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert code == 0 and losses[-1] < losses[0] / 2 and len(example.read_text().splitlines()) < 100, output
    wan, out = write_wan(tmp_path / "wan", 4096), tmp_path / "wave.mp4"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["video", str(tmp_path / "tuned"), "a wave", "--seconds", "1", "--wan", str(wan), "--out", str(out)])
    assert [frame.shape for frame in read_video(out)] == [(32, 48, 3)] * 16
