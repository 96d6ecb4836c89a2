import gc
import os
import sys
from pathlib import Path

import pytest

# The ranks that tests start import the same helpers.
FOLDERS = [str(Path(__file__).parents[1] / name) for name in ("bench", "examples")]
sys.path += FOLDERS
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*FOLDERS, os.environ.get("PYTHONPATH")]))

# Collecting the tests imports thousands of modules, and leaves no garbage worth searching for.
gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture
def full_shutdown(monkeypatch):
    """Forked ranks that have torch then end as real ones do."""
    monkeypatch.setenv("FULL_SHUTDOWN", "1")
