"""Agreement with transformers."""

import math
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from fastgen._backends.cpu.choice import choose_isa
from tests import tiny
from tests.engine.helpers import BACKENDS, build, greedy, ids, oracle, picked, seeded

TOLERANCE = 2e-3
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def shape(dim, heads, kv_heads, head_dim, **more):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    return {"hidden_size": dim} | sizes | more


# transformers wants a width that divides by the heads, even where `head_dim` is given.
SHAPES = {
    "odd": shape(45, 3, 3, 6, vocab_size=263, intermediate_size=37),
    "one_kv_head": shape(40, 4, 1, 20, intermediate_size=129),
    "wide_heads": shape(50, 2, 1, 80, vocab_size=1001),
    "large_groups": shape(68, 34, 2, 6),
    "tied": shape(33, 1, 1, 20, vocab_size=259, tie_word_embeddings=True),
    "linear_rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "llama3_rope": {
        "rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 64, "factor": 32.0}
    },
    "float16": {"dtype": torch.float16},
    "bfloat16": {"dtype": torch.bfloat16},
}
META_SHAPES = {
    "grouped": shape(64, 4, 2, 16),
    "odd": shape(18, 3, 3, 6, vocab_size=263, intermediate_size=37),
    "llama3_rope": shape(160, 2, 1, 80, rope_parameters=LLAMA3_ROPE, max_position_embeddings=9000),
}


def worst_error(gen, model, prompts, new_tokens=12):
    """The largest error of a log-probability, in generating and in scoring the same tokens."""
    completions = gen.generate(prompts, seeded(new_tokens, logprobs=3))
    texts = [p + c.token_ids for p, c in zip(prompts, completions, strict=True)]
    ours, theirs = [], []
    for text, completion, scores in zip(texts, completions, gen.score(texts), strict=True):
        expected = oracle(model, text[:-1])
        ours += scores + completion.logprobs
        theirs += picked(expected, text[1:]) + picked(expected[-new_tokens:], text[-new_tokens:])
        for top, row in zip(completion.top_logprobs, expected[-new_tokens:], strict=True):
            ours += [*top.values()] * 2
            theirs += row[list(top)].tolist() + row.topk(3).values.tolist()
    return (torch.tensor(ours) - torch.tensor(theirs)).abs().max().item()


PROMPTS = [ids(1), ids(17, 1), ids(150, 2)]


@pytest.mark.parametrize("name", SHAPES)
def test_awkward_shapes(tmp_path, name):
    model = tiny.build_hf(tmp_path, **SHAPES[name]).float()
    for backend in BACKENDS:
        with build(tmp_path, backend=backend, dtype="float32") as gen:
            assert worst_error(gen, model, PROMPTS) < TOLERANCE, backend


@pytest.mark.parametrize("name", META_SHAPES)
def test_metas_format(tmp_path, name):
    model = tiny.build_hf(tmp_path / "hf", **META_SHAPES[name])
    tiny.save_meta(model, tmp_path / "meta", shards=2 if name == "grouped" else 1)
    for backend in BACKENDS:
        with build(tmp_path / "meta", backend=backend) as gen:
            assert worst_error(gen, model, PROMPTS) < TOLERANCE, backend


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_weights_at_their_own_dtype(tmp_path, dtype, backend):
    model = tiny.build_hf(tmp_path, dtype=dtype).float()
    # `reference` rounds every activation to the dtype, and bfloat16 dot products their inputs.
    # Otherwise `cpu` rounds only the cache, to float16.
    narrow = backend == "reference" or choose_isa() == "avx512bf16"
    rounding = torch.finfo(dtype if narrow else torch.float16).eps
    with build(tmp_path, backend=backend) as gen:
        assert 0 < worst_error(gen, model, PROMPTS) < 50 * rounding


@pytest.mark.parametrize("penalty", [0.7, 1.0, 1.8])
def test_the_repetition_penalty(each_gen, model, penalty):
    prompt = ids(30)
    expected = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt)),
        do_sample=False,
        max_new_tokens=40,
        repetition_penalty=penalty,
    )
    args = greedy(40, repetition_penalty=penalty, ignore_eos=False)
    assert prompt + each_gen.generate([prompt], args)[0].token_ids == expected[0].tolist()


@pytest.fixture(scope="module")
def smol_model(smol):
    return transformers.LlamaForCausalLM.from_pretrained(smol, dtype=torch.float32)


@pytest.fixture(scope="module")
def prose(request):
    """WikiText where it is present, else Python's own manual."""
    try:
        return (request.getfixturevalue("data") / "text" / "wiki.test.raw").read_text()[:5000]
    except pytest.skip.Exception:
        return topics["objects"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_smol_in_float32(smol, smol_model, prose, backend):
    with build(smol, backend=backend, dtype="float32") as gen:
        prompt = gen.tokenizer.encode(prose)[:70]
        assert worst_error(gen, smol_model, [prompt], 6) < TOLERANCE


def test_smols_perplexity_at_the_default_dtype(smol, smol_model, prose):
    with build(smol) as gen:
        tokens = gen.tokenizer.encode(prose)[:600]
        [ours] = gen.score([tokens])
    theirs = picked(oracle(smol_model, tokens[:-1]), tokens[1:])
    assert len(ours) == 599
    assert math.exp(-sum(ours) / 599) == pytest.approx(math.exp(-sum(theirs) / 599), rel=0.005)


def test_smol_chats_as_in_transformers(smol, smol_model):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol)
    given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    length = given["input_ids"].shape[1]
    expected = smol_model.generate(**given, do_sample=False, max_new_tokens=8)[0, length:]
    with build(smol) as gen:
        [answer] = gen.chat([messages], greedy(8, ignore_eos=False))
    assert (answer.prompt_tokens, answer.token_ids) == (length, expected.tolist())
    assert "Paris" in answer.text
