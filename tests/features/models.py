"""Tiny models of Transformers, with weights large enough that a wrong layer changes the tokens."""

import logging
from contextlib import contextmanager

import torch
import transformers
from deepspeed.accelerator import get_accelerator

VOCABULARY, PAD = 64, 0
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
_MODELS = {
    "gpt2": {},
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "mixtral": _LLAMA | {"num_local_experts": 4, "experts_implementation": "eager"},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "bert": {"intermediate_size": 48},
    "roberta": {"intermediate_size": 48},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 3},
    "gptj": {"rotary_dim": 4},
}


def device():
    return get_accelerator().current_device_name()


def tiny_model(kind, **options):
    tokens = {"pad_token_id": PAD, "bos_token_id": None, "eos_token_id": None}
    options = _SIZES | _MODELS[kind] | tokens | options
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, **options)
    head = "MaskedLM" if "bert" in kind else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, param in model.named_parameters():
        is_gain = param.dim() == 1 and name.endswith("weight")
        param.data.normal_(float(is_gain), 0.25, generator=generator)
    return model.eval()


def prompts(seed=0, batch=2, length=6, padding=2):
    """The first is padded on the left."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, VOCABULARY, (batch, length), generator=generator)
    ids[0, :padding] = PAD
    return {"input_ids": ids.to(device()), "attention_mask": (ids != PAD).long().to(device())}


@contextmanager
def our_warnings():
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("ds_xpu").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("ds_xpu").removeHandler(handler)
