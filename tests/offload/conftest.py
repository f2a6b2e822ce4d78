import re

import pytest

from fastgen import ConfigError
from tests import tiny
from tests.engine.helpers import build

LAYERS = 7


def least(folder, offload, build=build, **settings):
    """The budget that a refusal asks for, in bytes."""
    with pytest.raises(ConfigError, match="too small") as refusal:
        build(folder, offload=offload, weight_budget=1, **settings)
    count, unit = re.search(r"--weight-budget (\d+)(k|M|)B", str(refusal.value)).groups()
    return int(count) * {"": 1, "k": 10**3, "M": 10**6}[unit]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The folder for scratch files, apart from the compiled kernels."""
    monkeypatch.setattr("fastgen._offload.scratch.folder", lambda: tmp_path / "scratch")
    return tmp_path / "scratch"


@pytest.fixture(scope="session")
def _tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("offload") / "model"
    return folder, tiny.build_hf(folder, num_hidden_layers=LAYERS)


@pytest.fixture(scope="session")
def folder(_tiny):
    return _tiny[0]


@pytest.fixture(scope="session")
def model(_tiny):
    return _tiny[1]
