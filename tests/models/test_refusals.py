import dataclasses
import math
from contextlib import contextmanager

import peft
import pytest
import torch

from fastgen import CheckpointError, ConfigError, GenArgs, RequestError
from fastgen._checkpoint import peft as reader
from fastgen._checkpoint.model_names import other_model
from tests import tiny
from tests.engine.helpers import build, greedy
from tests.models.helpers import CONFIG, WEIGHTS, edit_config, edit_tensors, save_adapter

A = "base_model.model.model.layers.1.mlp.up_proj.lora_A.weight"
B = A.replace("lora_A", "lora_B")


@contextmanager
def refused(*words, error=CheckpointError):
    with pytest.raises(error) as caught:
        yield
    assert "\n" not in str(caught.value)
    assert [word for word in words if word not in str(caught.value)] == [], caught.value


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "embed_tokens"),
        ({"target_modules": ["lm_head", "q_proj"]}, "lm_head"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
    ],
)
def test_what_peft_writes_and_we_lack(folder, model, tmp_path, no_loading, settings, word):
    with refused(word, "merge"):
        build(folder, lora={"a": save_adapter(model, tmp_path, **settings)})


def test_another_method(folder, tmp_path, no_loading):
    peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]).save_pretrained(tmp_path)
    with refused("peft_type", "IA3"):
        build(folder, lora={"a": tmp_path})


def test_each_option_of_the_installed_peft_is_handled_or_refused(folder, spare, no_loading):
    options = {field.name for field in dataclasses.fields(peft.LoraConfig)} | {"yet_to_come"}
    original = (spare / CONFIG).read_text()
    for option in sorted(
        options - reader._IMPLEMENTED - reader._HARMLESS - reader._SHOWN_BY_TENSORS
    ):
        (spare / CONFIG).write_text(original)
        edit_config(spare, **{option: {"on": 1}})
        with refused(option):
            build(folder, lora={"a": spare})


@pytest.mark.parametrize(
    ("change", "word"),
    [
        *(({"init_lora_weights": i}, i) for i in ("loftq", "corda", "astra", "lora_ga")),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"r": 6}, "a rank of 6"),
        ({"r": 0}, '"r" is 0'),
        ({"lora_alpha": math.nan}, "lora_alpha"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"use_rslora": "false"}, "use_rslora"),
        ({"rank_pattern": {"(": 2}}, "regular expression"),
        ({"rank_pattern": {"q_proj": "2"}}, "q_proj"),
        ({"alpha_pattern": [1]}, "alpha_pattern"),
        ({"target_modules": 7}, "target_modules"),
        ({"target_modules": ["q_proj"]}, "no target"),
    ],
)
def test_a_bad_config(folder, spare, no_loading, change, word):
    edit_config(spare, **change)
    with refused(word):
        build(folder, lora={"a": spare})


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (
            lambda t: {k: v for k, v in t.items() if k != A},
            "lacks model.layers.1.mlp.up_proj.lora_A",
        ),
        (
            lambda t: {k: v for k, v in t.items() if k != B},
            "lacks model.layers.1.mlp.up_proj.lora_B",
        ),
        (lambda t: t | {"base_model.model.score.weight": torch.ones(2, 64)}, "score"),
        (lambda t: t | {"stray": torch.ones(1)}, "stray"),
        (lambda t: t | {B.replace("weight", "bias"): torch.ones(100)}, "lora_B.bias"),
        (lambda t: t | {A.replace("up_proj", "fc"): t[A] + 0}, "mlp.fc"),
        (lambda t: t | {A.replace(".weight", ".other.weight"): t[A] + 0}, "one adapter"),
        (lambda t: t | {A: t[A].T.contiguous()}, "shape [64, 5]"),
        (lambda t: t | {A: t[A].to(torch.int8)}, "stored as"),
        (lambda t: t | {A: t[A].index_fill(1, torch.tensor(3), math.nan)}, "not finite"),
        (lambda t: t | {B: t[B].index_fill(0, torch.tensor(3), -math.inf)}, "not finite"),
        (lambda t: {}, "no tensors"),
    ],
)
def test_bad_tensors(folder, spare, no_loading, change, word):
    edit_tensors(spare, change)
    with refused(WEIGHTS, word):
        build(folder, lora={"a": spare})


@pytest.mark.parametrize(
    ("shape", "word"),
    [
        ({"num_hidden_layers": 1}, "lacks model.layers.1"),
        ({"num_hidden_layers": 3}, "this model of 2 layers"),
        ({"hidden_size": 32}, "shape [4, 32]"),
        ({"num_key_value_heads": 4}, "v_proj"),
    ],
)
def test_an_adapter_for_another_model(folder, tmp_path, no_loading, shape, word):
    path = save_adapter(tiny.build_hf(tmp_path / "other", **shape), tmp_path / "adapter")
    edit_config(path, base_model_name_or_path="owner/other")
    with refused(word, "made for, owner/other"):
        build(folder, lora={"a": path})


@pytest.mark.parametrize(
    ("base", "warned"),
    [
        ("owner/another", True),
        ("owner/Base", False),
        ("unsloth/base-unsloth-bnb-4bit", False),
        ("/elsewhere/base/", False),
        ("/cache/models--owner--base/snapshots/abc", False),
        (None, False),
    ],
)
def test_a_folder_of_another_name_is_a_warning(gen, spare, caplog, base, warned):
    edit_config(spare, base_model_name_or_path=base)
    gen.add_adapter("named", spare)
    assert (f"was made for {base}" in caplog.text) == warned and "named" in gen.adapters


def test_missing_and_damaged_files_harm_nothing(gen, spare):
    before = gen.generate(["a"], greedy(4, adapter="wide"))[0].logprobs
    whole = (spare / WEIGHTS).read_bytes()
    for content, word in ((whole[:-9], "cut short"), (b"version https://git-lfs", "LFS")):
        (spare / WEIGHTS).write_bytes(content)
        with refused(word):
            gen.add_adapter("a", spare)
    (spare / WEIGHTS).unlink()
    for path, word in (
        (spare, f"{WEIGHTS} is missing"),
        (spare.parent, f"such as {spare}"),
        (spare / CONFIG, "is a file"),
        (spare / "absent", "no folder"),
    ):
        with refused(word):
            gen.add_adapter("a", path)
    assert gen.adapters == ("wide", "deep")
    assert gen.generate(["a"], greedy(4, adapter="wide"))[0].logprobs == before


def test_bad_names(gen, folder, spare):
    for name in ("", " ", "a\n", 5, None, ["a"], "wide"):
        with refused("adapter", error=ConfigError):
            gen.add_adapter(name, spare)
    for call in (
        lambda: gen.add_adapter("a", 5),
        lambda: gen.remove_adapter("a"),
        lambda: build(folder, lora=str(spare)),
        lambda: build(folder, GenArgs(adapter="b"), lora={"a": spare}),
    ):
        with refused(error=ConfigError):
            call()
    with refused("'a'", "wide, deep", error=RequestError):
        gen.score(["text"], args=GenArgs(adapter="a"))


def test_an_adapter_for_the_chat_model_is_refused_on_the_base_model(gen, folder, spare):
    edit_config(spare, base_model_name_or_path="owner/Base-Instruct")
    with refused("made for owner/Base-Instruct", "--lora-any-base"):
        gen.add_adapter("chat", spare)
    with build(folder, lora={"first": spare}, lora_any_base=True) as lenient:
        lenient.add_adapter("second", spare)
        assert lenient.adapters == ("first", "second")


@pytest.mark.parametrize(
    ("base", "model", "differs"),
    [
        ("meta-llama/Llama-2-7b-hf", "TheBloke/Llama-2-7B-GPTQ", False),
        ("unsloth/llama-3-8b-Instruct-bnb-4bit", "meta-llama/Meta-Llama-3-8B-Instruct", False),
        ("Qwen/Qwen3-4B", "bartowski/Qwen_Qwen3-4B-GGUF:Q4_K_M", False),
        ("meta-llama/Llama-3.1-8B", "RedHatAI/Meta-Llama-3.1-8B-quantized.w4a16", False),
        ("unsloth/mistral-7b-bnb-4bit", "mistralai/Mistral-7B-v0.1", False),
        ("unsloth/tinyllama-chat", "TinyLlama/TinyLlama-1.1B-Chat-v1.0", False),
        ("google/gemma-3-1b-it", "bartowski/google_gemma-3-1b-it-GGUF:Q4_K_M", False),
        ("google/gemma-3-1b-it", "google/gemma-3-1b-it-qat-q4_0-gguf", False),
        ("unsloth/mistral-7b", "owner/Mistral-7B-v0.1-Q4_K_M-GGUF", False),
        ("mistralai/Mistral-7B-v0.1", "owner/mistral-7b-Q4_K_M-GGUF", False),
        ("outputs/merged", "Qwen/Qwen2.5-7B", False),
        ("unsloth/tinyllama", "TinyLlama/TinyLlama-1.1B-Chat-v1.0", True),
        ("mistralai/Mistral-7B-v0.1", "HuggingFaceH4/zephyr-7b-beta", True),
        ("Qwen/Qwen2.5-7B", "/models/mine", False),
        ("/data/run-7/merged", "Qwen/Qwen2.5-7B", False),
        ("meta-llama/Meta-Llama-3-8B", "meta-llama/Llama-3.1-8B", True),
        ("Qwen/Qwen2.5-7B", "Qwen/Qwen2.5-Coder-7B", True),
        ("Qwen/Qwen3-4B", "/hub/models--Qwen--Qwen3-4B-Base/snapshots/abc", True),
        ("google/gemma-2-2b", "/models/gemma-2-2b-it-Q8_0.gguf", True),
    ],
)
def test_which_names_are_surely_of_other_weights(base, model, differs):
    assert other_model(base, model) == differs
