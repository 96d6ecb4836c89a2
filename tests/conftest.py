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


def pytest_collection_modifyitems(items):
    """These mostly wait, and at the end no other test would be left to use the cores."""
    items.sort(key=lambda item: item.path.name not in ("test_patience.py", "test_scale.py"))


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture
def full_shutdown(monkeypatch):
    """Forked ranks that have torch then end as real ones do."""
    monkeypatch.setenv("FULL_SHUTDOWN", "1")
