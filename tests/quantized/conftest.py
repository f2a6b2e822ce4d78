import pytest

from tests import tiny

# Rows are whole NF4 blocks, and three ranks cut groups in both the heads and the FFN.
SHAPE = {
    "hidden_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "intermediate_size": 320,
    "vocab_size": 320,
}


@pytest.fixture(scope="session")
def _dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    return folder, tiny.build_hf(folder, **SHAPE)


@pytest.fixture(scope="session")
def folder(_dense):
    return _dense[0]


@pytest.fixture(scope="session")
def model(_dense):
    return _dense[1]
