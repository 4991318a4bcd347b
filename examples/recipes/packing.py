"""How long sequences may be, and how samples are put together into them."""

from typing import Any

from samples import Data
from sources import BadInput
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

_USUAL_LENGTH = 2048
_LEAST_STEPS = 500  # in an epoch: packing a short file would leave too few to learn from


def length_limit(config: Any, asked: int | None) -> int:
    text = config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", 0)
    # Rotary positions go on past the length that the model was trained on. A table ends.
    if asked and 0 < positions < asked and not getattr(text, "rope_parameters", None):
        raise BadInput(f"--max_length is {asked:,}, but the model has only {positions:,} positions")
    return asked or min(_USUAL_LENGTH, positions if positions > 0 else _USUAL_LENGTH)


def keeps_samples_apart(config: Any) -> bool:
    """Whether tokens meet only in attention, and in one that Transformers lets us choose."""
    model = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    layers = set(getattr(config.get_text_config(), "layer_types", None) or ())
    is_an_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING  # RoBERTa's positions start at 2
    if is_an_encoder or layers - {"full_attention", "sliding_attention"}:
        return False
    needs = ("attention_backend", "flash_attn", "sdpa")
    return all(getattr(model, f"_supports_{each}", False) for each in needs)


def packed_length(data: Data, limit: int, sequences_in_a_step: int) -> int | None:
    """For chats and pairs, which are never split. None where packing would not gain."""
    length = min(data.tokens // (_LEAST_STEPS * sequences_in_a_step), limit)
    return length if length >= data.longest else None
