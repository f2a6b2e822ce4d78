import pytest

from tests.engine import helpers
from tests.fixtures import tiny_model

# 300 rows, a context of 256, and a token for each byte.
_tiny, folder, model = tiny_model()


@pytest.fixture
def gen(folder):
    with helpers.build(folder) as gen:
        yield gen
        helpers.assert_idle(gen)


@pytest.fixture(params=helpers.BACKENDS)
def each_gen(request, folder):
    with helpers.build(folder, backend=request.param) as gen:
        yield gen
        helpers.assert_idle(gen)


@pytest.fixture(scope="session")
def solo(folder):
    """Gives the results of requests that run alone, with no prefix cache."""
    with helpers.build(folder, max_batch=1, prefix_cache=False) as gen:
        yield gen
