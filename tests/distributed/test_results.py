"""Several ranks give what one does. Each way of launching runs once, for all of these tests."""

import functools
import ipaddress
import json
import os

import pytest
import torch

from tests import tiny
from tests.conftest import DATA
from tests.distributed import launch, worker

LAYOUTS = ["one-shard", "two-shards", "four-shards-llama3"]
LAUNCHES = {"2 ranks": 2, "3 ranks": 3, "2 nodes": 2}
BACKENDS = ["cpu", "reference"]
# Neither 301 ids nor 101 neurons divide by 2 or 3.
SHAPES = {
    "uneven-groups": {"hidden_size": 80, "num_attention_heads": 10, "num_key_value_heads": 5},
    "one-kv-head": {"hidden_size": 50, "num_attention_heads": 5, "num_key_value_heads": 1},
    "tied": {"tie_word_embeddings": True},
    "four-shards": {"num_attention_heads": 8, "num_key_value_heads": 4},
}
QUICK_FIRST = ["2 ranks", *(pytest.param(how, marks=pytest.mark.slow) for how in [*LAUNCHES][1:])]
each_launch = pytest.mark.parametrize("how", QUICK_FIRST)
each_backend = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For each shape, its folder and its transformers model."""
    made = {}
    for name, shape in SHAPES.items():
        folder = tmp_path_factory.mktemp(name)
        model = tiny.build_hf(folder, vocab_size=301, intermediate_size=101, **shape)
        if name == "four-shards":
            tiny.save_meta(model, folder := folder / "meta", shards=4, embedding_axis=0)
        made[name] = str(folder), model
    return made


@pytest.fixture(scope="module")
def results(models, tmp_path_factory):
    """`results(how, job)` is what the job returned, which must be equal on all ranks."""
    folders = {name: folder for name, (folder, _) in models.items()}
    retrained, shape = tmp_path_factory.mktemp("retrained"), SHAPES["uneven-groups"]
    tiny.build_hf(retrained, seed=1, vocab_size=301, intermediate_size=101, **shape)
    jobs = {
        "process": ["process"],
        "flags": ["flags"],
        "updates": ["updates", folders["uneven-groups"], str(retrained)],
        "transports": ["transports", folders["tied"]],
        "sampling": ["sampling", folders["tied"]],
        "disagreements": ["disagreements", folders["tied"], folders["one-kv-head"]],
    }
    for backend in BACKENDS:
        jobs[f"padding {backend}"] = ["only_the_last_id", folders["tied"], backend]
        jobs |= {f"{name} {backend}": ["forward", folders[name], backend] for name in SHAPES}
    if DATA.is_dir():
        jobs |= {name: ["golden", str(DATA / "stories260K" / name)] for name in LAYOUTS}

    @functools.cache
    def run(how):
        folder = tmp_path_factory.mktemp("launch")
        (folder / "jobs.json").write_text(json.dumps(jobs))
        starts = launch.two_nodes() if how == "2 nodes" else [launch.one_node(LAUNCHES[how])]
        return folder, launch.run_together(*([*start, worker.__file__, folder] for start in starts))

    def result(how, job, each_rank=False):
        folder, nodes = run(how)
        assert not any(node.returncode for node in nodes), "\n".join(n.stderr for n in nodes)
        files = [folder / f"rank-{rank}.json" for rank in range(LAUNCHES[how])]
        values = [json.loads(file.read_text())[job] for file in files]
        if each_rank:
            return values
        assert all(value == values[0] for value in values)
        return values[0]

    return result


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("how", ["1 rank", *QUICK_FIRST])
def test_golden_ids_replayed_and_eager(data, results, how, layout):
    folder = data / "stories260K"
    replayed, eager = worker.golden(folder / layout) if how == "1 rank" else results(how, layout)
    golden = json.loads((folder / "greedy-200.json").read_text())
    assert [1, *replayed["ids"]] == [1, *eager["ids"]] == golden
    assert "graph" in replayed["phases"] and "eager" not in replayed["phases"]
    assert "eager" in eager["phases"] and "graph" not in eager["phases"]


@each_backend
@pytest.mark.parametrize("shape", SHAPES)
@each_launch
def test_awkward_shapes_match_one_process_and_transformers(models, results, how, shape, backend):
    folder, model = models[shape]
    split, alone = results(how, f"{shape} {backend}"), worker.forward(folder, backend)
    for i, prompt in enumerate(worker.PROMPTS):
        ids, logprobs = split["greedy"][i]
        assert ids == alone["greedy"][i][0]
        found = split["scores"][i] + logprobs
        assert found == pytest.approx(alone["scores"][i] + alone["greedy"][i][1], abs=1e-4)

        tokens = torch.tensor(prompt + ids)
        expected = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
        assert found == pytest.approx(expected.flatten().tolist(), abs=2e-3)


@each_backend
@each_launch
def test_a_padded_id_is_never_sampled(results, how, backend):
    result = results(how, f"padding {backend}")
    assert result["ids"] == [[300] * 4] * 4
    assert result["highest_alternative"] <= 300


@each_launch
def test_a_seeded_request_has_the_same_bits_in_a_crowd(results, how):
    result = results(how, "sampling")
    assert result["alone"] == result["in_a_crowd"]
    assert result["streamed"] == result["alone"][0][0]


@each_launch
def test_unseeded_samples_agree_between_ranks_but_not_between_calls(results, how):
    first, second = results(how, "sampling")["unseeded"]
    assert first != second


@each_launch
def test_ranks_that_disagree_all_say_so_and_can_go_on(results, how):
    for rank, result in enumerate(results(how, "disagreements", each_rank=True)):
        errors = result["errors"]
        for case in ("dtype", "max_batch", "model"):
            assert errors[case].startswith("RankError: the ranks differ in "), case
        for case in ("prompt", "count", "length", "temperature", "seed"):
            assert errors[case].startswith("RankError: the ranks were given different"), case
        start = "CheckpointError: " if rank == 1 else "RankError: another rank failed: "
        assert errors["folder"].startswith(start + "there is no folder")
        assert result["afterwards"] == results(how, "tied cpu")["greedy"]


@each_launch
def test_initialize_under_torchrun(results, how):
    for result in results(how, "process", each_rank=True):
        assert (result["size"], result["again"]) == (LAUNCHES[how], "cpu")
        assert f"but {LAUNCHES[how]} launched" in result["wrong_size"]
        assert result["policy"] == os.sched_getscheduler(0)
        addresses = [text.removeprefix("::ffff:") for text in result["addresses"]]
        assert addresses and all(ipaddress.ip_address(text).is_loopback for text in addresses)


@each_launch
def test_shared_memory_gives_the_bits_of_gloo_in_one_native_call(results, how):
    whole, pieces, fallback = results(how, "transports")
    assert whole["results"] == pieces["results"] == fallback["results"]
    assert fallback["link"] == "gloo" and fallback["calls"] > 1
    for run in (whole, pieces):
        assert run["link"] == ("gloo" if how == "2 nodes" else "shared memory")
        assert (run["calls"] == 1) == (how != "2 nodes")
        assert run["files"] == []


@each_launch
def test_ranks_exchange_true_and_false(results, how):
    assert results(how, "flags") == [0, 1, 0][: LAUNCHES[how]]


@each_launch
def test_each_rank_takes_its_share_of_new_weights(results, how):
    found = results(how, "updates")
    assert found["same"] == {"None": True, "int4": True}
    assert "RankError: the ranks were given different weights" in found["errors"][0]
    assert "ConfigError: tasks would reach each rank in another order" in found["errors"][1]
