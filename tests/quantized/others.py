"""Checkpoints that other people's code quantizes: bitsandbytes, auto-round and transformers."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from fastgen._checkpoint.names import Names
from tests import tiny

COMPRESSED = Path(__file__).parent / "llm-compressor"


def copy_tokenizer(original, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for path in original.glob("tokenizer*"):
        shutil.copyfile(path, folder / path.name)


def copy_compressed(name, folder):
    """One of the checkpoints that llm-compressor wrote, with a tokenizer."""
    shutil.copytree(COMPRESSED / name, folder)
    tiny.save_tokenizer(folder)
    return folder


def save_fp8(original, folder, block=(32, 64)):
    """transformers rounds the layers, whose sides `block` divides. Returns the values it reads."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = transformers.FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=settings)
    state, values = load_file(original / "model.safetensors"), {}
    for name, weight in list(state.items()):
        if name.endswith("_proj.weight"):
            parts = Fp8Quantize(quantizer).convert({name: [weight]})
            weight = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)
            state |= parts
        values[name.removeprefix("model.").removesuffix(".weight")] = weight
    copy_tokenizer(original, folder)
    config = json.loads((original / "config.json").read_text())
    config["quantization_config"] = settings.to_dict()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(state, folder / "model.safetensors")
    return values


def save_nf4(original, folder, max_shard_size="5GB", **settings):
    """Returns the model that bitsandbytes runs."""
    defaults = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **defaults | settings)
    model = transformers.LlamaForCausalLM.from_pretrained(
        original, quantization_config=config, device_map="cpu", dtype="auto"
    )
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    copy_tokenizer(original, folder)
    return model


def nf4_values(model):
    from bitsandbytes.functional import dequantize_4bit

    return {
        name: dequantize_4bit(w.data, w.quant_state) if hasattr(w, "quant_state") else w.data
        for name, w in tiny.weights(model).items()
    }


def awq_layer(weight, group, symmetric=False):
    """`weight`, rounded to nearest, as a layer of auto-round's, and the values that it reads."""
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    (rows, cols), size = weight.shape, weight.shape[1] if group == -1 else group
    low, high = weight.float().view(rows, -1, size).aminmax(dim=2)
    scales = ((high - low) / 15).clamp(min=1e-6).half().float().T.contiguous()
    zeros = 8 if symmetric else (-low.T / scales).round().clamp(0, 15).contiguous()
    linear = torch.nn.Linear(cols, rows, bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight.float())
    layer = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales, zeros=zeros, device="cpu")
    return layer, dequantize_gemm(layer.qweight, layer.qzeros, scales, 4, size).T


def save_awq(original, folder, group=32, only=r"layers\..*_proj", **options):
    """Packs the matrices whose stored names match `only`. Returns a dense twin's tensors."""
    shutil.copytree(original, folder, dirs_exist_ok=True)
    state = load_file(original / "model.safetensors")
    values = dict(state)
    for name in [name for name in state if re.search(rf"({only}).*\.weight", name)]:
        layer, found = awq_layer(state.pop(name), group, **options)
        values[name], module = found.contiguous(), name.removesuffix("weight")
        state |= {module + part: t.contiguous() for part, t in layer.state_dict().items()}
    settings = transformers.AwqConfig(group_size=group).to_dict()
    config = json.loads((original / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    save_file(state, folder / "model.safetensors")
    return values


def gptq_layer(weight, group, *, shuffled=False, v2=False, scale_sign=1):
    """`weight`, rounded to nearest, as a layer of auto-round's."""
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    (rows, cols), kind = weight.shape, (qlinear_torch if v2 else qlinear_torch_zp).QuantLinear
    size = cols if group == -1 else group
    # Matrices with the same input share an order, as they do under GPTQ.
    shuffle = torch.randperm(cols, generator=torch.Generator().manual_seed(cols))
    places = shuffle if shuffled else torch.arange(cols)
    groups = F.pad(weight.float()[:, places.argsort()], (0, -cols % size)).view(rows, -1, size)
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=1e-6).half().float() * scale_sign
    zeros = (-(low if scale_sign > 0 else high) / scales).round().clamp(0 if v2 else 1, 15)

    linear = torch.nn.Linear(cols, rows, bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight.float())
    layer = kind(4, size, cols, rows, bias=False, g_idx=True)
    layer.device = "cpu"
    layer.pack(linear, scales, zeros, device="cpu")
    if shuffled:  # The packer takes groups in order, so it packs the codes as groups of one.
        layer.g_idx = (places // size).int()
        lone = kind(4, 1, cols, rows, bias=False)
        lone.pack(linear, scales[:, layer.g_idx], zeros[:, layer.g_idx], device="cpu")
        layer.qweight = lone.qweight
    return layer


def gptq_values(layer):
    """The library's forward mistakes the shapes under `g_idx`, so it gets groups of one input."""
    lone = type(layer)(4, 1, layer.infeatures, layer.outfeatures, bias=False)
    lone.qweight, lone.qzeros = layer.qweight, layer.qzeros[layer.g_idx]
    lone.scales = layer.scales[layer.g_idx].float()
    return lone(torch.eye(layer.infeatures)).T


def gptq_state(model, group, only="layers.", **options):
    """The tensors to save, and the values that auto-round reads in them."""
    state, values = {}, {}
    for name, weight in tiny.weights(model).items():
        if name == "lm_head" and model.config.tie_word_embeddings:
            continue
        if weight.ndim == 1 or only not in name:
            state[Names()(name)], values[name] = weight.data, weight.data
            continue
        layer = gptq_layer(weight.data, group, **options)
        module = Names()(name).removesuffix("weight")
        state |= {module + part: t.contiguous() for part, t in layer.state_dict().items()}
        values[name] = gptq_values(layer)
    return state, values


def save_gptq(model, original, folder, group=32, **options):
    """Returns the values."""
    state, values = gptq_state(model, group, **options)
    copy_tokenizer(original, folder)
    settings = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": group,
        "sym": False,
        "desc_act": options.get("shuffled", False),
        "checkpoint_format": "gptq_v2" if options.get("v2") else "gptq",
    }
    config = json.loads((original / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    save_file(state, folder / "model.safetensors")
    return values
