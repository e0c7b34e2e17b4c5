import runpy
from pathlib import Path

import pytest

from megatron_ext.checkpoint.families import get_families, registry


@pytest.fixture
def ernie_family(monkeypatch):
    """Register the family in ernie_family.py for one test, and return it."""
    monkeypatch.setattr(registry, "_families", get_families())
    return runpy.run_path(str(Path(__file__).parents[3] / "examples/ernie_family.py"))["ERNIE"]
