"""Writes the checkpoints in this folder. It needs llm-compressor, which the tests do not.

`digests.json` has a hash of each matrix as compressed-tensors expands it, in bfloat16.
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from compressed_tensors.compressors import decompress_module
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier

from tests import tiny
from tests.quantized.helpers import digest

SHAPE = tiny.DEFAULTS | {"num_hidden_layers": 1, "intermediate_size": 128, "vocab_size": 260}
SHAPE |= {"tie_word_embeddings": True}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16}
# For each checkpoint: a preset, the modules that get it, and changes to its weights' settings.
ATTENTION, MLP = "re:.*self_attn.*_proj", "re:.*mlp.*_proj"
RECIPES = {
    "w4a16": [
        ("W4A16", ATTENTION, {"group_size": 64}),
        ("W4A16_ASYM", MLP, {"group_size": 32}),
    ],
    "w8": [
        ("W8A8", ATTENTION, {}),
        ("W8A16", "re:.*(gate|up)_proj", {"group_size": 32, "strategy": "group"}),
        ("W8A16", "re:.*down_proj", {"group_size": 64, "strategy": "group"}),
    ],
    "fp8": [
        ("FP8_DYNAMIC", ATTENTION, {}),
        ("FP8_DYNAMIC", "re:.*(gate|up)_proj", {"strategy": "tensor"}),
        ("FP8_BLOCK", "re:.*down_proj", {"block_structure": [48, 96]}),
    ],
    "experts": [
        ("W4A16", ATTENTION, {"group_size": 32}),
        ("FP8_DYNAMIC", "re:.*experts.*_proj", {}),
    ],
}


def write(name: str, folder: Path) -> dict[str, str]:
    torch.manual_seed(0)
    if name == "experts":
        config = transformers.Qwen3MoeConfig(**SHAPE, **EXPERTS, initializer_range=0.15)
    else:
        config = transformers.LlamaConfig(**SHAPE, initializer_range=0.15)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if name != "experts":  # a row whose scales are too small for float16
        model.model.layers[0].self_attn.o_proj.weight.data[5] *= 1e-7
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder)

    groups = {}
    for index, (preset, target, changes) in enumerate(RECIPES[name]):
        groups[f"group_{index}"] = scheme = preset_name_to_scheme(preset, [target])
        for key, value in changes.items():
            setattr(scheme.weights, key, value)
    model = oneshot(model=str(folder), recipe=QuantizationModifier(config_groups=groups))
    model.save_pretrained(folder / "out", save_compressed=True)
    (kept := Path(__file__).parent / name).mkdir(exist_ok=True)
    for file in ("config.json", "model.safetensors"):
        shutil.copyfile(folder / "out" / file, kept / file)

    digests = {}
    for module_name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            decompress_module(module)
            digests[module_name.removeprefix("model.")] = digest(module.weight.data)
    return digests


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        found = {name: write(name, Path(work, name)) for name in RECIPES}
    Path(__file__).with_name("digests.json").write_text(json.dumps(found, indent=1) + "\n")
