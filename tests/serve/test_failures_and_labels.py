"""A sample that fails, labels' shares and token healing, as the real client sees them."""

import math

import openai
import pytest

from fastgen import GenArgs
from tests import tiny
from tests.serve.helpers import NAME

BAD = ord("~") + 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny.build_hf(folder := tmp_path_factory.mktemp("damaged"))
    model.model.embed_tokens.weight[BAD] = math.nan
    model.save_pretrained(folder)
    return folder


def test_a_failed_sample_raises_in_the_client(client, server):
    for stream in False, True:
        with pytest.raises(openai.UnprocessableEntityError, match="NaN") as raised:
            client.completions.create(model=NAME, prompt=["a", "~"][stream:], stream=stream)
        assert raised.value.code == "generation_failed"
    chunks = client.completions.create(model=NAME, prompt="a", stream=True, logit_bias={BAD: 99})
    assert next(chunks).choices[0].text == "~"
    with pytest.raises(openai.APIError, match="NaN"):
        next(chunks)
    assert server.post("/process", prompt="a~b", max_new_tokens=0).status_code == 422
    assert server.metric("requests_total", outcome="failed") == 4


def test_a_reply_has_each_labels_share(client, gen):
    messages, labels = [{"role": "user", "content": "hi"}], ["yes", "no"]
    (wanted,) = gen.chat([messages], GenArgs(temperature=0, choices=labels))
    body = {"model": NAME, "messages": messages, "temperature": 0}
    body["extra_body"] = {"guided_choice": labels}
    (whole,) = client.chat.completions.create(**body).choices
    (last,) = [*client.chat.completions.create(**body, stream=True)][-1].choices
    assert whole.message.content == last.delta.content == wanted.text
    for choice in whole, last:
        assert (choice.choice_probs, choice.choice_mass) == (
            wanted.choice_probs,
            wanted.choice_mass,
        )


def test_a_healed_reply_counts_each_token_once(server):
    body = {
        "prompt": "a ",
        "max_tokens": 3,
        "token_healing": True,
        "logit_bias": {ord("z") + 3: 99},
    }
    reply = server.ask("/v1/completions", **body, logprobs=0, return_token_ids=True)
    (choice,) = reply["choices"]
    assert choice["text"] == "zz" and choice["logprobs"]["text_offset"] == [0, 0, 1]
    assert choice["prompt_token_ids"] + choice["token_ids"] == [1, *(b + 3 for b in b"a zz")]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (2, 5)
    refused = server.post("/v1/completions", **body, logprobs=0, echo=True)
    assert refused.status_code == 400 and "drop token_healing" in refused.text
