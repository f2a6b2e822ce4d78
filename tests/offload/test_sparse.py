import copy
import logging

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastgen import ConfigError
from fastgen._offload.neuron_cache import NeuronCache
from tests.engine.helpers import (
    BACKENDS,
    LIKE_A_GPU,
    bits,
    build,
    greedy,
    ids,
    oracle,
    picked,
    seeded,
)
from tests.models.helpers import save_adapter
from tests.offload.conftest import LAYERS, least
from tests.quantized.helpers import save

PROMPTS = [ids(3, 1), ids(40, 2), ids(17, 3)]
ROW = 2 * 64 * 4  # a neuron's bytes


def sparse(folder, density=0.4, cached=30, **settings):
    budget = least(folder, "sparse", **settings) + cached * (LAYERS - 1) * ROW
    return build(folder, offload="sparse", weight_budget=budget, mlp_density=density, **settings)


def thinned(model, keep, prompt_length):
    """transformers' model, with all but the largest gates zeroed after the prompt."""

    def choose(module, inputs, gates):
        kept = torch.zeros_like(gates).scatter(-1, gates.abs().topk(keep).indices, 1)
        kept[:, :prompt_length] = 1
        return gates * kept

    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if name.endswith("act_fn"):
            module.register_forward_hook(choose)
    return model


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("adapter", [None, "a"])
def test_it_equals_transformers_with_the_same_neurons(folder, model, tmp_path, backend, adapter):
    settings = {"backend": backend}
    if adapter:
        import peft

        settings["lora"] = {"a": save_adapter(model, tmp_path, 1, r=4, target_modules="all-linear")}
        model = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path)
    with sparse(folder, **settings) as gen:
        found = gen.generate(PROMPTS, args := seeded(6, adapter=adapter))
        scores = gen.score(PROMPTS, [c.token_ids for c in found], args=args)
    for prompt, completion, score in zip(PROMPTS, found, scores, strict=True):
        tokens, new = prompt + completion.token_ids, completion.token_ids
        wanted = picked(oracle(thinned(model, 40, len(prompt)), tokens)[-7:-1], new)
        dense = picked(oracle(model, tokens)[-7:-1], new)
        assert completion.logprobs == pytest.approx(wanted, abs=2e-4) == score
        assert wanted[0] == pytest.approx(dense[0]) and wanted != pytest.approx(dense, abs=0.01)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_by_default_it_gives_the_dense_bits(folder, dtype, caplog, exact_inputs):
    with build(folder, dtype=dtype) as plain, sparse(folder, None, dtype=dtype, threads=3) as gen:
        assert gen.generate(PROMPTS, seeded(6)) == plain.generate(PROMPTS, seeded(6))
    assert "approximate" not in caplog.text


def test_below_that_it_says_that_it_is_approximate(folder, caplog):
    with caplog.at_level(logging.WARNING), sparse(folder, 0.9):
        assert "approximate" in caplog.text and "90%" in caplog.text


@pytest.fixture(scope="module")
def solo(folder):
    with build(folder, offload="sparse", mlp_density=0.4, max_batch=1, prefix_cache=False) as gen:
        yield gen


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_bit_depends_on_the_neurons_that_are_cached(folder, backend):
    answers, rates = [], []
    for cached in (0, 20, 70, 100):
        with sparse(folder, cached=cached, backend=backend, prefix_cache=False) as gen:
            gen.generate([ids(5, cached)], seeded(4))
            answers.append(gen.generate(PROMPTS, seeded(5)))
            rates.append(gen.stats.hit_rate)
    assert answers == [answers[0]] * 4
    assert rates[0] < 0.01 and rates == sorted(set(rates)) and rates[-1] == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"threads": 3},
        {"ops": LIKE_A_GPU | {"step_tokens": 16}, "max_batch": 3},
        {"kv_cache_tokens": 96},
        {"speculate": 4},
    ],
    ids=["batched", "chunked", "preempted", "drafted"],
)
def test_nor_on_the_batch(folder, solo, settings):
    prompts = [ids(3, 1), ids(10, 2), ids(3, 3) * 4]
    args = greedy(40, logit_bias=dict.fromkeys(ids(3, 3), 6.0))
    with sparse(folder, **settings) as gen:
        assert bits(gen.generate(prompts, args)) == solo.generate(prompts, args)
        assert bool(gen._core.engine.scheduler.preemptions) == ("kv_cache_tokens" in settings)
        assert bool(gen._core.engine.scheduler.drafter.drafted) == ("speculate" in settings)


def test_an_answer_is_not_taken_from_the_prefix_cache_for_a_prompt(folder, solo):
    with sparse(folder) as gen:
        (first,) = gen.generate([prompt := ids(20)], seeded(50))
        longer = [prompt + first.token_ids]
        (second,) = gen.generate(longer, seeded(3))
        assert second.cached_tokens == 16 and bits([second]) == solo.generate(longer, seeded(3))
        assert gen.score([prompt], [first.token_ids]) == [first.logprobs]


def test_the_stats_count_what_is_read(folder):
    with sparse(folder, cached=25) as gen:
        ops, counts = gen._core.engine.runner.ops, []
        read = ops.read_rows
        ops.read_rows = lambda *args: (counts.append(len(args[1])), read(*args))
        gen.generate(PROMPTS[:1], seeded(11))
        stats, decoding = gen.stats, sum(counts[LAYERS:])
    assert counts[:LAYERS] == [100] * LAYERS and stats.bytes_moved == sum(counts) * ROW
    assert stats.bytes_per_token == decoding * ROW / 10
    assert stats.hit_rate == pytest.approx(1 - decoding / (10 * LAYERS * 40))


def test_a_quantized_checkpoint_is_refused(folder, tmp_path):
    with pytest.raises(ConfigError, match="give the unquantized model"):
        build(save(folder, tmp_path / "int8", "int8"), offload="sparse")


@given(st.integers(0, 12), st.lists(st.lists(st.booleans(), min_size=12, max_size=12), max_size=20))
def test_the_cache_finds_every_needed_row_and_fetches_none_that_it_holds(size, steps):
    pool, own = np.full(12, -1), range(12 - size, 12)
    cache = NeuronCache(12, own)

    def fetch(neurons, rows):
        assert list(neurons) == sorted(neurons) and not set(neurons) & set(pool[own])
        pool[rows] = neurons

    for needed in map(np.array, steps):
        pool[: own.start] = -1  # another layer has used the shared rows
        places = cache.bring(needed, fetch)
        assert (places[~needed] == -1).all() and (pool[places[needed]] == needed.nonzero()).all()


def test_the_cache_keeps_the_neurons_that_recur():
    cache, fetched = NeuronCache(50, range(48, 50)), []
    for step in range(40):
        needed = np.isin(np.arange(50), [step, 44 + step % 2])
        cache.bring(needed, lambda neurons, rows: fetched.append(list(neurons)))
    assert fetched[10:] == [[step] for step in range(10, 40)]
