"""PEFT's methods, each on a tiny Llama."""

from functools import partial

import peft
import torch

from tests.sweep import architectures
from tests.sweep.subject import NotTiny, Subject

VARIANTS = {
    "dora": ("LORA", {"use_dora": True}),
    "lora-embeddings": ("LORA", {"target_modules": ["embed_tokens", "q_proj"]}),
    "lora-modules-to-save": ("LORA", {"modules_to_save": ["lm_head", "norm"]}),
    "lora-trainable-tokens": ("LORA", {"trainable_token_indices": [3, 5, 8, 13, 21, 34]}),
}
# What a method demands, or needs to fit so small a model. Each gets the fields that it has.
FIELDS = {
    **{"r": 4, "num_virtual_tokens": 4, "encoder_hidden_size": 16, "total_step": 10},
    **{"adapter_len": 4, "adapter_layers": 2, "n_frequency": 16, "token_indices": [3, 5, 8]},
    **{"vector_length": 4, "num_vectors": 8, "block_size": 4},
}


def subjects():
    methods = {kind.value.lower(): (kind.value, {}) for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING}
    return {f"peft/{name}": partial(subject, *each) for name, each in (methods | VARIANTS).items()}


def subject(kind, options):
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    known = {name: FIELDS[name] for name in FIELDS.keys() & config_class.__dataclass_fields__}
    errors = []
    for fields in (known, {}, {"target_modules": ["q_proj", "down_proj"]} | known):
        try:
            return _adapted(config_class(task_type="CAUSAL_LM", **fields | options))
        except Exception as error:  # each method objects in its own way
            errors.append(f"{type(error).__name__}: {error}"[:200])
    raise NotTiny(errors[0])


def _adapted(config):
    base = architectures.subject("llama")
    model = peft.get_peft_model(base.model, config)
    for param in model.parameters():  # an adapter often starts at zero, which hides gradients
        if param.requires_grad and not param.any():
            torch.nn.init.normal_(param, std=0.02)
    found = Subject(model, base.inputs)
    found.check_trains()
    return found.with_checkpoints(base.checkpoint)
