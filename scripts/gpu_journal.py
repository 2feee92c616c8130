"""A pytest plug-in for `make gpu`. It notes each test in a journal as it starts and ends, and skips those noted.

So a run that is killed loses nothing, and the next process goes on after a test that crashed. Several processes can
share a journal, each with a *shard* of the tests, named as in "2/4".
"""

import json
import os
from pathlib import Path
from zlib import crc32

import pytest
import torch

VARIABLE, SHARD = "KINETROPE_TEST_JOURNAL", "KINETROPE_TEST_SHARD"
STARTED, FAILED = "started", "failed"


def read(path: Path) -> dict[str, dict[str, str]]:
    """The latest entry for each test."""
    try:
        *lines, _ = (path.read_bytes() if path.exists() else b"").split(b"\n")  # another shard may be writing the last
        entries = map(json.loads, lines)
        return {entry["test"]: {name: entry[name] for name in ("test", "outcome", "report")} for entry in entries}
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is not a journal of tests") from None


def line(test: str, outcome: str, report: str = "") -> str:
    return json.dumps({"test": test, "outcome": outcome, "report": report}) + "\n"


def is_in(shard: str, test: str) -> bool:
    """The tests that need many GiB have the first shard to themselves, so that no two of them run at once."""
    number, shards = map(int, shard.split("/"))
    if shards == 1 or "real_shapes" in test or "32_bits" in test:
        return number == 0
    return number == 1 + crc32(test.encode()) % (shards - 1)


def _note(test: str, outcome: str, report: str = "") -> None:
    with open(os.environ[VARIABLE], "a") as journal:
        journal.write(line(test, outcome, report))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    noted = read(Path(os.environ[VARIABLE]))
    items[:] = [item for item in items if item.nodeid not in noted and is_in(os.environ[SHARD], item.nodeid)]


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _note(report.nodeid, FAILED, report.longreprtext)


def pytest_runtest_logstart(nodeid: str) -> None:
    _note(nodeid, STARTED)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _note(report.nodeid, report.outcome, report.longreprtext if report.failed else "")
    if report.failed and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(70)  # this process has lost its GPU, and every later test would fail with it
