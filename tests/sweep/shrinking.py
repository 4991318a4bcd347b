"""Rules that make a Transformers config tiny, by the names of its fields."""

import re

from transformers import PreTrainedConfig

VOCABULARY = 128
_NUMBERS = {
    r"vocab_size|codebook_size": VOCABULARY,
    r"(key_value|kv)_heads|head_kv|query_groups": 2,
    r"(^|_)(n_?|num_?|attention_)heads?$": 2,
    r"head_dim|(head_size|^d_kv|^d_head|dim_head|kv_channels|rotary_dim)$": 16,
    r"(layers?|^depth|_depth|blocks)$": 2,
    r"per_tok|(?<!index_)top_?k$|selected_experts|moe_k": 2,
    r"experts$": 4,
    r"(^|_)(n|num)_groups?$|topk_group|upsample_groups": 1,
    r"first_k_dense": 1,
    r"(image|img|input)_size$": 32,
    r"patch_size$": 8,
    r"conv_pos_embedding_groups": 2,
    r"position|n_ctx|seq_len|sequence_length": 64,
    r"intermediate|ffn|d_ff|inner|feed_?forward|mlp_dim|d_inner": 48,
    r"size|dim|channels|width|rank|^d_|n_embd|hidden|features$|units|state$|chunk": 32,
}
# Fields without a default, that a real checkpoint's config would set.
_UNSET = {
    **{"pad_token_id": 0, "vocab_size": VOCABULARY, "head_dim": 16, "num_key_value_heads": 2},
    **{"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
}
_DERIVED = (
    "transformers_version",
    "stage_names",
    "out_features",
    "out_indices",
    "per_layer_config",
)
_KEPT = re.compile(r"mel|feature_size|kernel|stride|window|sampl|hop|fft|rate|scal|factor|theta")
_SPECIAL_TOKEN = re.compile(r"(token_id|token_index|_idx|_index|^pad_id)s?$")


def tiny(config, gently=False):
    """`gently` leaves the depth and the image's size, on which other fields often depend."""
    return type(config)(**_fields(config, gently))


def _fields(config, gently):
    fields = {name: value for name, value in config.to_dict().items() if name not in _DERIVED}
    changed = {name: value for name, value in _UNSET.items() if fields.get(name, 0) is None}
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in fields.items():
        if isinstance(inner := vars(config).get(name), PreTrainedConfig):
            changed[name] = _fields(inner, gently)
        elif gently and re.search(r"layers?$|depths?$|blocks$|(image|patch|input)_size", name):
            continue
        elif _is_number(value):
            changed[name] = _number(name, value)
        elif isinstance(value, list) and value and len(value) == layers and not gently:
            changed[name] = _two_unlike(name, value)
        elif isinstance(value, list | tuple) and value and all(map(_is_number, value)):
            changed[name] = _numbers(name, value)
    if "qk_rope_head_dim" in fields:  # latent attention, whose head has two parts
        changed |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
        changed |= {"qk_head_dim": 32} if "qk_head_dim" in fields else {}
    if isinstance(rope := fields.get("rope_parameters"), dict) and _is_multimodal(config, rope):
        changed["rope_parameters"] = rope | {"mrope_section": [2, 3, 3]}
    if "mamba_d_head" in fields:
        changed |= {"mamba_n_heads": 4, "mamba_d_head": 16}
        changed |= {"mamba_d_ssm": 64} if "mamba_d_ssm" in fields else {}
    return fields | changed | ({"use_cache": False} if "use_cache" in fields else {})


def _is_multimodal(config, rope):
    return "mrope_section" in rope or re.search(r"(qwen|glm).*(vl|omni|v_)", config.model_type)


def _is_number(value):
    return type(value) is int


def _number(name, value):
    if _SPECIAL_TOKEN.search(name):  # into the vocabulary's top half, which no text uses
        return value if value < VOCABULARY else VOCABULARY // 2 + value % (VOCABULARY // 2)
    if _KEPT.search(name):
        return value
    most = next((most for pattern, most in _NUMBERS.items() if re.search(pattern, name)), value)
    return min(value, most)


def _numbers(name, values):
    if re.search("depths|blocks|layers_per", name):
        return [min(value, 2) for value in values]
    if re.search("heads", name):
        return [2] * len(values)
    if re.search(r"sizes|dims|channels", name) and not _KEPT.search(name) and min(values) > 16:
        return [max(16 * value // values[0], 16) // 16 * 16 for value in values]
    return [_number(name, value) for value in values]


def _two_unlike(name, by_layer):
    pair = [by_layer[0], next((each for each in by_layer if each != by_layer[0]), by_layer[0])]
    return [_number(name, each) if _is_number(each) else each for each in pair]
