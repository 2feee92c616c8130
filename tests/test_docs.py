"""The manual's code runs, and its links lead somewhere."""

import re
import shlex
import shutil
import sys
from pathlib import Path
from unittest import SkipTest

import pytest

import kinetrope.testing
from kinetrope.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.S | re.M)
    assert found
    return found


def run(page):
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    return names


def run_commands(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        with pytest.raises(SystemExit, match=r"^0$"):
            main(shlex.split(line)[1:])


@pytest.mark.parametrize(
    "page",
    [
        *(f"reference/{name}" for name in ("ops", "routes", "ring-cache", "compat")),
        *(f"guides/{name}" for name in ("add-your-own-block", "move-a-cache-onto-a-ring", "train", "eight-bits")),
    ],
)
def test_python(page):
    run(f"docs/{page}.md")


def test_the_readmes_ring():
    names = {}
    exec(blocks("README.md", "python")[-1], names)
    assert names["ring"].clock.tolist() == [20]


def test_a_users_own_test():
    case = next(case for case in kinetrope.testing.cases("gated_residual") if "waypoint" in case.id)
    try:
        run("docs/guides/check-a-kernel.md")["test_my_gate"](case)
    except SkipTest as skipped:
        pytest.fail(str(skipped))


@pytest.mark.slow
@pytest.mark.parametrize("page", ["reference/command-line", "guides/check-a-kernel"])
def test_commands(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    run_commands(f"docs/{page}.md")


def test_recorded_calls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [call["count"] for call in run("docs/guides/profile-a-model.md")["calls"]] == [30]
    assert len(kinetrope.testing.cases("adaln", "calls.json")) == 1


def anchors(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_index_lists_every_page():
    index = (ROOT / "docs/README.md").read_text(encoding="utf-8")
    assert [page for page in (ROOT / "docs").glob("*/*.md") if f"({page.parent.name}/{page.name})" not in index] == []
