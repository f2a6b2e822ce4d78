import pytest

from fastgen import FastGen
from tests import tiny
from tests.serve.helpers import Local

SETTINGS = {"device": "cpu", "threads": 1, "max_batch": 8}


def pytest_collection_modifyitems(items):
    for item in items:
        if "serve" in item.path.parts[-2:]:  # the openai client warns of every call to completions
            item.add_marker(pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning"))


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Its tokens are random bytes, so characters are split and broken all the time."""
    tiny.build_hf(folder := tmp_path_factory.mktemp("served"))
    return folder


@pytest.fixture(scope="module")
def gen(folder):
    """The library, with an engine that no server shares."""
    with FastGen.build(folder, **SETTINGS) as gen:
        yield gen


@pytest.fixture(scope="module")
def server(folder):
    with FastGen.build(folder, **SETTINGS) as gen, Local(gen) as server:
        yield server
        server.wait_until_idle()
        assert not server.metric("http_responses_total", status="500")


@pytest.fixture(scope="module")
def client(server):
    with server.openai() as client:
        yield client
