"""The upstream engine's calls, and the code on the docs page."""

from pathlib import Path

import pytest
import torch
from PIL import Image

from kinetrope.pipelines import QUANTS, CtrlInput, WorldEngine
from tests.models.waypoint import tiny
from tests.models.waypoint.tiny import assert_equal
from tests.test_docs import blocks

CLIP = tiny.image(shape=(4, 45, 80, 3))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("model"))


def test_a_script_for_the_upstream_engine_runs_and_repeats_after_a_reset(folder):
    engine = WorldEngine(str(folder), quant=None, model_config_overrides={"local_window": 2}, device="cpu")
    assert (engine.model_cfg.local_window, engine.model.config.local_window) == (2, 2)
    assert (engine.device.type, engine.dtype, engine.vae.dtype) == ("cpu", torch.bfloat16, torch.bfloat16)
    assert engine.frm_shape == (1, 1, 4, 2, 4)

    def script(seed):
        engine.reset()
        torch.manual_seed(seed)
        control = CtrlInput(button={48, 42}, mouse=[0.4, 0.3], scroll_wheel=1)
        frames = [engine.append_frame(CLIP), engine.gen_frame(ctrl=control), engine.gen_frame()]
        assert all(four.shape == (4, 32, 64, 3) and four.dtype is torch.uint8 for four in frames)
        return engine.gen_frame(return_img=False), frames

    assert_equal(script(0), script(0))
    assert not script(0)[0].equal(script(1)[0])


def test_a_latent_alone_does_not_advance_the_decoder(folder):
    engine = WorldEngine(folder)
    assert engine.gen_frame(return_img=False).shape == (1, 4, 2, 4)
    state = engine.get_state()
    assert (state["clock"], state["decoded"]) == (1, False) and not state["tensors"]["decoder.0"].any()


def test_a_state_holds_the_histories_too_and_survives_torch_save(folder, tmp_path):
    engine = WorldEngine(folder, seed=3)
    engine.append_frame(CLIP)
    state = engine.get_state()
    expected = engine.gen_frame(), engine.append_frame(CLIP), engine.get_state()["tensors"]
    torch.save(state, tmp_path / "state.pt")
    engine.load_state(torch.load(tmp_path / "state.pt", weights_only=True))
    assert_equal((engine.gen_frame(), engine.append_frame(CLIP), engine.get_state()["tensors"]), expected)


def test_random_weights_need_no_transformer_file(tmp_path):
    (tiny.write(tmp_path) / "model.safetensors").unlink()
    assert WorldEngine(tmp_path, load_weights=False).gen_frame(return_img=False).isfinite().all()


def test_a_refused_step_draws_no_noise(folder):
    engine = WorldEngine(folder)
    before = torch.get_rng_state()
    with pytest.raises(ValueError, match="button"):
        engine.gen_frame(CtrlInput(button={100_000}))
    assert torch.get_rng_state().equal(before)


def test_what_upstreams_scripts_read_and_override(folder):
    engine = WorldEngine(folder, quant=QUANTS[0], model_config_overrides={"height": 2, "width": 4})
    assert (engine.model_cfg.prompt_conditioning, engine.model_cfg.tokens_per_frame) == (None, 8)


def test_what_we_lack_raises(folder):
    with pytest.raises(ValueError, match=r"nvfp4.*not supported"):
        WorldEngine(folder, quant="nvfp4")
    with pytest.raises(ValueError, match="prompt_conditioning"):
        WorldEngine(folder, model_config_overrides={"prompt_conditioning": "cross_attention"})
    engine = WorldEngine(folder)
    with pytest.raises(RuntimeError, match="no text input"):
        engine.set_prompt("a forest")
    with pytest.raises(ValueError, match="get_state"):
        engine.load_state({"kv_cache": {}})


def test_the_docs_code_runs(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, filename, **options: folder / filename)
    monkeypatch.chdir(tmp_path)
    Image.fromarray(tiny.image(shape=(30, 40, 3)).numpy()).save("start.jpg")
    names = {}
    exec("\n".join(blocks("docs/models/waypoint.md", "python")), names)
    assert names["frames"].dtype is torch.uint8 and Path("world.safetensors").is_file()
