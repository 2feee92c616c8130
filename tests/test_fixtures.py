import re
import subprocess
import sys
from itertools import combinations, permutations, product
from pathlib import Path

import pytest

from tests.in_turn import out_of_turn

ROOT = Path(__file__).parents[1]


def run(folder, source, *options):
    (folder / "test_it.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-c", ROOT / "pyproject.toml", "-q", *options]
    return subprocess.run([*command, "--rootdir", folder, folder], cwd=ROOT, capture_output=True, text=True).stdout


def test_launches_fails_a_test_that_ran_no_kernel_but_not_one_that_skipped(tmp_path):
    out = run(tmp_path, "import pytest\ndef test_idle(launches): pass\ndef test_skipping(launches): pytest.skip()\n")
    assert "no kernel ran" in out and "1 failed, 1 skipped in" in out


@pytest.mark.parametrize("axes", list(permutations(["op", "backend", "dtype"])), ids="-".join)
def test_taking_turns_keeps_every_pair_of_values(axes):
    values = {"op": [{"n": n} for n in range(4)], "backend": "abc", "dtype": "xyz"}
    cases = [dict(zip(axes, each, strict=True)) for each in product(*map(values.get, axes))]
    left_out = out_of_turn(cases, "dtype")
    kept = [case for number, case in enumerate(cases) if number not in left_out]
    assert len(kept) == 4 * 3
    for a, b in combinations(axes, 2):
        assert len({repr((case[a], case[b])) for case in kept}) == len(values[a]) * len(values[b])


def test_only_the_named_cases_take_turns_and_the_rest_are_thorough(tmp_path):
    source = """
import pytest
@pytest.mark.in_turn("size", route="slow")
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("route", ["fast", "slow"])
def test_it(route, size): pass
"""
    assert re.findall(r"test_it\[(.*)]", run(tmp_path, source, "--collect-only", "-m", "thorough")) == ["slow-2"]
