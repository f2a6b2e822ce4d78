"""Token healing, with a real vocabulary. The random model takes any token that its mask allows."""

import shutil

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from fastgen import FastGen, GenArgs, RequestError
from tests import tiny
from tests.engine.helpers import LIKE_A_GPU, assert_idle, bits, build

ENDS = ["\n", " ", "    ", '"""', "http:", " Ita", "é", "語", "🙂", "1", "<|im_end|>", "("]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, smol):
    tiny.build_hf(folder := tmp_path_factory.mktemp("healed"), vocab_size=49152, hidden_size=32)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(smol / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def gen(folder):
    with build(folder) as gen:
        yield gen
        assert_idle(gen)


def healing(length=12, **more):
    return GenArgs(length, **{"temperature": 1, "top_p": 1, "seed": 0} | more, token_healing=True)


def test_the_tokens_spell_the_prompt_and_then_the_text(gen, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    @settings(max_examples=30)
    @given(st.lists(st.sampled_from(ENDS), max_size=4).map("".join))
    def spells(end):
        for answer in gen.generate(["x" + end], healing(n=3)):
            tokens = answer.prompt_token_ids + answer.token_ids
            prompt = ("x" + end).replace("<|im_end|>", "")
            assert tokenizer.decode(tokens, skip_special_tokens=True) == prompt + answer.text
            assert len(answer.token_ids) <= 12

    spells()


@pytest.mark.parametrize(
    ("prompt", "read"),
    [("x = http:", "x = http"), ("x:\n    ", "x:"), ("x 12", "x 12"), ("x<|im_end|>", "x")],
)
def test_only_what_a_longer_token_could_replace_is_taken_off(gen, prompt, read):
    (answer,) = gen.generate([prompt], healing())
    assert gen.tokenizer.decode(answer.prompt_token_ids) == read


def test_the_prompts_end_stops_nothing(gen):
    (newline,) = gen.tokenizer.encode("\n")
    ends = {"stop": "\n", "stop_token_ids": [newline], "logit_bias": {newline: 99}}
    (answer,) = gen.generate(["x\n"], healing(**ends))
    assert (answer.token_ids, answer.text, answer.finish_reason) == ([newline] * 2, "", "stop")
    (answer,) = gen.generate(["x\n"], healing(min_tokens=5, logit_bias={2: 99}))
    assert answer.token_ids.index(2) == 5


def test_the_same_bits_with_drafts_and_steps_in_flight(gen, folder):
    prompts = ["a b:\n    a b:\n    ", "see http: see http:", "x"]
    with build(folder, ops=LIKE_A_GPU, speculate=4) as other:
        assert bits(other.generate(prompts, healing(n=2))) == bits(
            gen.generate(prompts, healing(n=2))
        )


def test_what_must_start_at_the_prompts_end_is_refused(gen):
    with pytest.raises(RequestError, match=r"a regex starts .* drop token_healing"):
        gen.generate(["x "], healing(regex="a"))


def test_a_real_model_goes_on_where_the_prompt_stops(smol):
    prompts = ['def double(x):\n    """Twice x."""\n', "The link is http:"]
    with FastGen.build(smol, device="cpu", threads=1, kv_cache_tokens=256) as gen:
        body, link = gen.generate(prompts, healing(3, temperature=0))
    assert body.text.startswith("    return") and link.text.startswith("//")


def test_the_prompts_end_stops_nothing_if_it_is_cut_anew(gen):
    (newline,), (joined,) = gen.tokenizer.encode("\n"), gen.tokenizer.encode("\n ")
    (word,) = gen.tokenizer.encode(" the")
    ends = {"stop_token_ids": [newline], "logit_bias": {newline: 50, word: 99}}
    (answer,) = gen.generate([[*gen.tokenizer.encode("x"), joined]], healing(2, **ends))
    assert (answer.token_ids, answer.text) == ([newline, word], "the")


def test_min_tokens_holds_back_an_end_that_spans_the_joint(gen):
    (blank_line,) = gen.tokenizer.encode("\n\n")
    ends = {"stop_token_ids": [blank_line], "logit_bias": {blank_line: 99}}
    (answer,) = gen.generate(["x\n"], healing(min_tokens=3, **ends))
    assert answer.token_ids.index(blank_line) == 3
