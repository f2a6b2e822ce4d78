import pytest

from fastgen import FastGen
from tests import tiny
from tests.jobs.desk import Desk


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    tiny.build_hf(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def gen(model):
    with FastGen.build(model, threads=1) as gen:
        yield gen


@pytest.fixture
def desk(model, tmp_path, capsys):
    return Desk(model, tmp_path, capsys)
