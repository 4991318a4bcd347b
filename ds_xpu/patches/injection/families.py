"""Which of Transformers' layers can be injected, and how each is called."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple

from packaging.version import Version
from torch import nn

_FIRST_RELEASE = (4, 56)  # of Transformers, in which layers are called as `adapter` expects


class Family(NamedTuple):
    activation: str | None  # the path to it in the original layer; None where DeepSpeed's is right
    assumes: Mapping[str, Any]  # settings that DeepSpeed takes for granted without looking
    returns_tuple: bool = True
    last_major: int = 4  # of Transformers


_BERT = Family(
    "intermediate.intermediate_act_fn", {"is_decoder": False, "position_embedding_type": "absolute"}
)
FAMILIES = {
    "BertLayer": _BERT,
    "RobertaLayer": _BERT,
    "GPT2Block": Family(
        "mlp.act",
        {
            "add_cross_attention": False,
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        },
    ),
    "GPTNeoBlock": Family("mlp.act", {}, last_major=5),
    "LlamaDecoderLayer": Family(
        None,
        {"attention_bias": False, "mlp_bias": False, "hidden_act": "silu", "rope_scaling": None},
        returns_tuple=False,
    ),
    "OPTDecoderLayer": Family(
        "activation_fn",
        {"do_layer_norm_before": True, "enable_bias": True, "layer_norm_elementwise_affine": True},
    ),
}


def is_from_transformers(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("transformers.models.")


def obstacle(layer: nn.Module, config: Any, ranks: int) -> str | None:
    """Why even an adapter cannot make an injected layer do what this one of Transformers does."""
    name, version = type(layer).__name__, Version(import_module("transformers").__version__)
    family = FAMILIES.get(name)
    if not family or version.release < _FIRST_RELEASE or version.major > family.last_major:
        return f"DeepSpeed's layer does not fit the {name} of Transformers {version}"
    for setting, assumed in family.assumes.items():
        if (value := getattr(config, setting, assumed)) != assumed:
            return f"DeepSpeed's layer cannot follow {setting}={value!r}"
    if config is None:
        return "the model has no `config` to check DeepSpeed's layer against"
    heads = config.num_attention_heads
    if getattr(config, "head_dim", None) not in (None, config.hidden_size // heads):
        return f"DeepSpeed's layer cannot follow head_dim={config.head_dim}"
    if ranks > 1 and getattr(config, "num_key_value_heads", heads) != heads:
        return "DeepSpeed's layer cannot split grouped-query attention among ranks"
    return None
