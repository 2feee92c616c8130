import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def golden_root():
    """The folder that holds one folder of upstream outputs for each model. `KINETROPE_GOLDEN` names another."""
    return Path(os.environ.get("KINETROPE_GOLDEN") or Path(__file__).parents[1] / "golden")
