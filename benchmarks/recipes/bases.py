"""Llama 3's shapes, in sparse files that take neither time nor disk to write."""

import json
import struct
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, ByT5Tokenizer, LlamaConfig

_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SHAPES = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}
_SHARED = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}


def config_of(name: str) -> Any:
    return LlamaConfig.from_dict(dict(zip(_NAMES, _SHAPES[name], strict=True)) | _SHARED)


def without_weights(config: Any) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def make(name: str, folder: Path) -> None:
    model, files = without_weights(config_of(name)), {}
    model.config.save_pretrained(folder)
    ByT5Tokenizer().save_pretrained(folder)
    layers = groupby(model.state_dict().items(), key=lambda pair: pair[0].split(".")[:3])
    for number, (_, weights) in enumerate(layers):
        entries, end = {}, 0
        for key, weight in weights:
            span, files[key] = [end, end := end + weight.nbytes], f"{number}.safetensors"
            entries[key] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": span}
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        with (folder / f"{number}.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            file.truncate(file.tell() + end)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
