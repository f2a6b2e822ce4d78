"""LoRA adapters as PEFT saves them."""

import os
from pathlib import Path

from torch import Tensor

from fastgen._checkpoint.config import Config
from fastgen._checkpoint.huggingface import _stored_name
from fastgen._checkpoint.tensor_files import open_tensors
from fastgen._model_args import ModelArgs, tensor_shapes


def read_adapter(path: str | os.PathLike[str], args: ModelArgs) -> dict[str, tuple[Tensor, Tensor]]:
    """A [rank, in] and the scaled B [out, rank] in float32, under the names of `tensor_shapes`."""
    config = Config.read(Path(path, "adapter_config.json"))
    scale = config.number("lora_alpha") / config.size("r")
    tensors = open_tensors(Path(path, "adapter_model.safetensors"))
    pairs = {}
    for name in tensor_shapes(args):
        key = "base_model.model." + _stored_name(name).replace(".weight", ".lora_{}.weight")
        if key.format("A") in tensors:
            a, b = (tensors[k].file.view(k).float().clone() for k in map(key.format, "AB"))
            pairs[name] = a, b * scale
    return pairs
