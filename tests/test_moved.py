"""Import paths of earlier releases keep working. `samples/modules.txt` lists their modules, and only grows."""

import pickle
from importlib import import_module
from pathlib import Path

import pytest

from kinetrope._moved import MOVED

RELEASED = (Path(__file__).parent / "samples" / "modules.txt").read_text().split()


def test_every_released_module_imports():
    pytest.importorskip("diffusers")
    assert all(map(import_module, RELEASED))


def test_every_moved_name_is_the_object_at_its_new_home():
    pytest.importorskip("diffusers")
    for old, new in MOVED.items():
        module, _, name = new.partition(":")
        expected = getattr(import_module(module), name) if name else import_module(module)
        package, _, leaf = old.rpartition(".")
        assert getattr(__import__(package, fromlist=[leaf]), leaf) is expected, old


def test_an_old_path_loads_no_second_copy():
    old, new = (import_module(f"kinetrope.{home}.adaln_cache.sidecar") for home in ("models", "integrations"))
    assert old is new and new.__spec__.name == new.__name__


def test_a_pickle_that_names_an_old_path_opens():
    from kinetrope.pipelines import CtrlInput

    assert pickle.loads(b"ckinetrope.models.waypoint.inputs\nCtrlInput\n.") is CtrlInput


def test_what_never_existed_is_still_an_error():
    with pytest.raises(ModuleNotFoundError):
        import_module("kinetrope.models.patching.nothing")
    assert not hasattr(import_module("kinetrope.models"), "nothing")
