"""Base models that need no download: real shapes for memory, and a small trained one for loss."""

import json
import struct
import sysconfig
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, ByT5Tokenizer, LlamaConfig

TOKENS = 2048
_BYTE_OFFSET = 3  # ByT5's tokens are bytes, after three special ones
_PRETRAINING_STEPS, _PRETRAINING_ROWS = 600, 8


def _llama(vocabulary: int, width: int, inner: int, layers: int, heads: int, tied: bool) -> Any:
    shapes = {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "tie_word_embeddings": tied,
    }
    return LlamaConfig.from_dict(shapes)


def _random(folder: Path, device: torch.device) -> None:
    """Llama 3.2 1B's shapes."""
    with device:
        config = _llama(128256, 2048, 8192, 16, 32, tied=True)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def _zeros(folder: Path, device: torch.device) -> None:
    """Llama 3.1 8B's shapes, in a sparse file that takes neither time nor disk to write."""
    config = _llama(128256, 4096, 14336, 32, 32, tied=False)
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    entries, end = {}, 0
    for name, weight in model.state_dict().items():
        span = [end, end := end + weight.nbytes]
        entries[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": span}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + end)


def _pretrained(folder: Path, device: torch.device) -> None:
    """15M parameters, trained on the source of Python's standard library."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = bytearray(b"".join(path.read_bytes() for path in sources))
    tokens = torch.frombuffer(text, dtype=torch.uint8).to(device).long() + _BYTE_OFFSET
    rows = tokens.unfold(0, TOKENS, 1)
    with device:
        model = AutoModelForCausalLM.from_config(_llama(384, 512, 2048, 4, 8, tied=True))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, _PRETRAINING_STEPS, pct_start=0.1, cycle_momentum=False
    )
    for _ in range(_PRETRAINING_STEPS):
        batch = rows[torch.randint(len(rows), [_PRETRAINING_ROWS], device=device)]
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.bfloat16().save_pretrained(folder)


def make(name: str, folder: Path, device: torch.device) -> None:
    torch.manual_seed(0)
    {"1B": _random, "8B": _zeros, "15M": _pretrained}[name](folder, device)
    ByT5Tokenizer().save_pretrained(folder)
