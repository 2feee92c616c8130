"""The manual's code runs, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from kinetrope.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.S | re.M)
    assert found
    return found


@pytest.mark.parametrize("page", ["README.md", "docs/ops.md", "docs/ring-cache.md"])
def test_python(page):
    exec("\n".join(blocks(page, "python")), {})


@pytest.mark.slow
def test_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in "".join(blocks("docs/command-line.md", "sh")).splitlines():
        with pytest.raises(SystemExit, match=r"^0$"):
            main(shlex.split(line)[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
