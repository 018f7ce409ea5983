import os
from pathlib import Path

import pytest
from hypothesis import settings

from support.federation import ProcessFederation

pytest_plugins = ["support.fixtures.hub_stores", "support.fixtures.pytorch", "support.fixtures.sources"]

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The xdist workers already use all cores.
os.environ["PYTHONPATH"] = str(Path(__file__).parent / "plugin")
os.environ["no_proxy"] = "127.0.0.1,localhost"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolate_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("WARDSTAR_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("WARDSTAR_KEY", raising=False)


@pytest.fixture
def federation(tmp_path):
    """A running hub with no nodes."""
    with ProcessFederation(tmp_path) as running:
        yield running
