from tests.fixtures import tiny_model

# Rows are whole NF4 blocks, and three ranks cut groups in both the heads and the FFN.
SHAPE = {
    "hidden_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "intermediate_size": 320,
    "vocab_size": 320,
}


_tiny, folder, model = tiny_model(**SHAPE)
