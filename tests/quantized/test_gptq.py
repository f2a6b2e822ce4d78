"""GPTQ files that auto-round packed, against the values that it unpacks."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from fastgen._checkpoint import open_checkpoint
from fastgen._checkpoint.names import Names
from fastgen.errors import ConfigError
from tests.checkpoint.helpers import edit_json, edit_tensors, refused
from tests.engine.helpers import build
from tests.quantized import others
from tests.quantized.helpers import assert_holds, read_all

DOWN = "model.layers.1.mlp.down_proj."


@pytest.fixture(scope="module")
def written(model, folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("gptq")
    return out, others.save_gptq(model, folder, out, 64, shuffled=True)


@pytest.fixture
def damaged(written, tmp_path):
    return shutil.copytree(written[0], tmp_path / "copy")


def save_bare(folder, state, path):
    shutil.copy(folder / "config.json", path.parent)
    (save_file if path.suffix == ".safetensors" else torch.save)(state, path)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("group", [16, 32, 48, 128, 1024, -1])
def test_groups_of_any_size(model, folder, tmp_path, group, shuffled):
    expected = others.save_gptq(model, folder, tmp_path, group, shuffled=shuffled)
    assert list(assert_holds(tmp_path, expected).values()) == ["int4"] * 14


@pytest.mark.parametrize(
    ("options", "packed"),
    [
        ({"v2": True}, 14),
        ({"scale_sign": -1}, 14),
        ({"only": "lm_head"}, 1),
        ({"only": ".gate_proj"}, 0),
    ],
)
def test_other_settings(model, folder, tmp_path, options, packed):
    expected = others.save_gptq(model, folder, tmp_path, **options)
    assert len(assert_holds(tmp_path, expected)) == packed


def test_a_ranks_columns_stay_compact(written):
    with open_checkpoint(written[0]) as checkpoint:
        assert checkpoint.read("layers.0.mlp.down_proj").width == 320
        assert checkpoint.read("layers.0.mlp.down_proj", cols=range(107, 213)).width <= 5 * 32


def test_a_zero_point_of_zero_borrows_from_its_neighbour(model, folder, tmp_path):
    """GPTQModel saves the usual format by one subtraction from each word of `gptq_v2`'s."""
    expected = others.save_gptq(model, folder, tmp_path)
    positive = expected["layers.1.mlp.down_proj"].clone()
    positive[::3] = positive[::3].abs()
    layer = others.gptq_layer(positive, 32, v2=True)
    assert all((layer.qzeros >> shift & 15 == 0).any() for shift in range(0, 32, 4))
    with edit_tensors(tmp_path / "model.safetensors") as tensors:
        tensors |= {DOWN + part: t for part, t in layer.state_dict().items()}
        tensors[DOWN + "qzeros"] = layer.qzeros - 0x11111111
    assert_holds(tmp_path, expected | {"layers.1.mlp.down_proj": others.gptq_values(layer)})


@pytest.mark.parametrize("stored", [0x77, 0x88])
def test_a_symmetric_zero_point_is_eight_however_it_is_stored(model, folder, tmp_path, stored):
    expected = others.save_gptq(model, folder, tmp_path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "gptq", "sym": True})
    layer = others.gptq_layer(expected["layers.1.mlp.down_proj"], 32, v2=True)
    with edit_tensors(tmp_path / "model.safetensors") as tensors:
        tensors |= {DOWN + part: t.clone() for part, t in layer.state_dict().items()}
        tensors[DOWN + "qzeros"].view(torch.uint8).fill_(stored)
    layer.qzeros.view(torch.uint8).fill_(0x88)
    assert_holds(tmp_path, expected | {"layers.1.mlp.down_proj": others.gptq_values(layer)})


@pytest.mark.parametrize(
    ("file", "group"), [("llama-4bit.pt", 64), ("4bit.safetensors", 128), ("gptq_model.bin", -1)]
)
def test_a_bare_file_with_no_settings_and_no_g_idx(model, folder, tmp_path, file, group):
    state, expected = others.gptq_state(model, group)
    state = {name: t for name, t in state.items() if not name.endswith("g_idx")}
    save_bare(folder, state | {DOWN + "bias": torch.zeros(128).half()}, tmp_path / file)
    assert_holds(tmp_path, expected)


@pytest.mark.parametrize(
    ("file", "dtype"), [("llama-4bit.pt", torch.float32), ("llama-4bit.safetensors", torch.float16)]
)
def test_the_first_format(model, folder, tmp_path, file, dtype):
    state, expected = others.gptq_state(model, -1, v2=True)
    for module in [name.removesuffix("qzeros") for name in state if name.endswith("qzeros")]:
        words, scales = state.pop(module + "qzeros"), state[module + "scales"].T.float()
        zeros = (words.T >> torch.arange(0, 32, 4) & 15).view(-1, 1)
        state[module + "scales"] = scales.to(dtype).contiguous()
        state[module + "zeros"] = (zeros * scales).to(dtype)
        state[module + "bias"] = torch.zeros(len(scales))
        del state[module + "g_idx"]
    save_bare(folder, state, tmp_path / file)
    assert_holds(tmp_path, expected)
    with edit_tensors(tmp_path / file) as tensors:
        tensors[DOWN + "zeros"] *= -1
    with refused(DOWN + "zeros"):
        read_all(tmp_path)


def test_settings_may_be_in_a_file_of_their_own(model, folder, tmp_path):
    state, expected = others.gptq_state(model, 32, v2=True)
    save_bare(folder, state, tmp_path / "model.safetensors")
    path = tmp_path / "quantize_config.json"
    path.write_text(json.dumps({"bits": 4, "format": "gptq_v2"}), encoding="utf-16")
    assert_holds(tmp_path, expected)
    path.write_text(json.dumps({"bits": 3}))
    with refused("quantize_config.json", '"bits" is 3'):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("file", ["config.json", "quantize_config.json"])
@pytest.mark.parametrize(
    "setting",
    [{"rotation": "hadamard"}, {"adapter": {"rank": 8}}, {"act_bits": 8}, {"yet_to_come": 2}],
)
def test_a_setting_that_may_change_the_arithmetic_is_refused(damaged, file, setting):
    settings = {"quant_method": "gptq"} | setting
    if file == "config.json":
        edit_json(damaged / file, quantization_config=settings)
    else:
        (damaged / file).write_text(json.dumps(settings))
    with refused(file, *setting):
        open_checkpoint(damaged)


def test_what_the_quantizers_note_down_passes(written, damaged):
    from auto_round.compressors.base import SerializedCompressorConfig

    rounding = {key: value or 1 for key, value in vars(SerializedCompressorConfig()).items()}
    idle = ("rotation_configs", "static_attention_dtype", "static_kv_dtype", "super_bits")
    rounding |= dict.fromkeys((*idle, "super_group_size")) | {"act_bits": 16, "data_type": "int"}
    rounding |= {"supported_types": ["Linear"], "rotation": None, "yet_to_come": False}
    settings = rounding | transformers.GPTQConfig(4, dataset="c4", model_seqlen=9).to_dict()
    edit_json(damaged / "config.json", quantization_config=settings | {"sym": False})
    assert_holds(damaged, written[1])


def test_two_bare_files_are_not_chosen_between(damaged):
    shutil.copy(damaged / "model.safetensors", damaged / "a.safetensors")
    (damaged / "model.safetensors").rename(damaged / "b.safetensors")
    with refused("a.safetensors, b.safetensors"):
        open_checkpoint(damaged)


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"quant_method": "hqq", "bits": 4}, "hqq"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "marlin-24"),
        ({"quant_method": "gptq", "bits": 8}, '"bits" is 8'),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"bits": 4, "is_marlin_format": True}, "marlin"),
        ({"quant_method": ["gptq"]}, "quant_method"),
    ],
)
def test_other_schemes_are_refused_by_name(damaged, settings, phrase):
    edit_json(damaged / "config.json", quantization_config=settings)
    with refused("config.json", phrase, "--quantize"):
        open_checkpoint(damaged)


@pytest.mark.parametrize(
    ("shape", "phrase"), [((320, 16), "AWQ"), ((80, 128), "8-bit"), ((30, 128), "3-bit")]
)
def test_other_schemes_without_settings_are_known_by_shape(damaged, shape, phrase):
    edit_json(damaged / "config.json", quantization_config=None)
    with edit_tensors(damaged / "model.safetensors") as tensors:
        tensors[DOWN + "qweight"] = torch.zeros(shape, dtype=torch.int32)
    with refused(DOWN + "qweight", phrase):
        open_checkpoint(damaged)


@pytest.mark.parametrize(
    ("part", "change", "phrase"),
    [
        ("qweight", lambda t: t[:-1], "[39, 128]"),
        ("qweight", lambda t: t.long(), "int64"),
        ("scales", lambda t: t[:, :-1], "shape"),
        ("scales", lambda t: t[0, 0], "shape"),
        ("scales", lambda t: t.float() * 1e9, "float16"),
        ("qzeros", lambda t: t[:-1], "shape"),
        ("qzeros", None, "missing"),
        ("g_idx", lambda t: t + 1, "out of range"),
        ("g_idx", lambda t: t - 1, "out of range"),
        ("g_idx", lambda t: t * 0, "skips"),
        ("g_idx", lambda t: t[1:], "shape"),
        ("g_idx", None, "desc_act"),
        ("bias", lambda _: torch.eye(128)[5], "not zero"),
    ],
)
def test_damage_is_named(damaged, part, change, phrase):
    with edit_tensors(damaged / "model.safetensors") as tensors:
        tensor = tensors.pop(DOWN + part, None)
        tensors |= {DOWN + part: change(tensor).contiguous()} if change else {}
    with refused("model.safetensors", DOWN + part, phrase):
        read_all(damaged)


def test_a_group_size_that_the_tensors_contradict(model, folder, tmp_path):
    state, _ = others.gptq_state(model, 32)
    state = {name: t for name, t in state.items() if not name.endswith("g_idx")}
    save_bare(folder, state, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"group_size": 64})
    with refused(Names()("layers.0.self_attn.q_proj").replace("weight", "scales"), "shape"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("only", ["layers.", "lm_head"])
def test_it_is_not_quantized_twice(model, folder, tmp_path, only):
    others.save_gptq(model, folder, tmp_path, only=only)
    with pytest.raises(ConfigError, match="already int4"):
        build(tmp_path, quantize="nf4")
