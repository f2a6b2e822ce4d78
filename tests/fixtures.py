import pytest

from tests import tiny


def tiny_model(**shape):
    """A conftest's `_tiny, folder, model`: one model, on disk and in transformers."""

    @pytest.fixture(scope="session")
    def _tiny(tmp_path_factory):
        folder = tmp_path_factory.mktemp("tiny") / "base"
        return folder, tiny.build_hf(folder, **shape)

    @pytest.fixture(scope="session")
    def folder(_tiny):
        return _tiny[0]

    @pytest.fixture(scope="session")
    def model(_tiny):
        return _tiny[1]

    return _tiny, folder, model
