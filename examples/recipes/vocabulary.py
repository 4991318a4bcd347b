"""The tokenizer with its chat template, and a model that has a row for each of its tokens."""

from pathlib import Path
from typing import Any

from sources import BadInput
from transformers import AutoTokenizer

TUNED_ON_CHATS = "tuned_on_chats"  # in the result's tokenizer_config.json, for generate.py


def load_tokenizer(model: str, template: str | None, eos_token: str | None) -> tuple[Any, int]:
    """With the count of tokens that it gained. `template` is a file, or a model that has one."""
    tokenizer, added = AutoTokenizer.from_pretrained(model), 0
    if template and Path(template).is_file():
        tokenizer.chat_template = Path(template).read_text(encoding="utf-8-sig")
    elif template:
        source = AutoTokenizer.from_pretrained(template)
        if not source.chat_template:
            raise BadInput(f"--chat_template_path {template} has no chat template")
        tokenizer.chat_template, known = source.get_chat_template(), tokenizer.get_vocab()
        theirs = source.added_tokens_decoder.values()
        added = tokenizer.add_tokens([each for each in theirs if each.content not in known])
        tokenizer.eos_token = source.eos_token
    if eos_token and eos_token not in tokenizer.get_vocab():
        raise BadInput(f"--eos_token {eos_token} is not a token of {model}")
    tokenizer.eos_token = eos_token or tokenizer.eos_token
    if not tokenizer.eos_token:
        raise BadInput(f"{model} has no token that ends a text: name one with --eos_token")
    return tokenizer, added


def make_room(model: Any, tokens: int) -> None:
    if tokens > model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(tokens, mean_resizing=False)


def set_stops(model: Any, tokenizer: Any, last_token: int | None = None) -> None:
    """Generation will stop at the tokenizer's end of text, and at a template's `last_token`."""
    stops = model.generation_config.eos_token_id
    stops = [tokenizer.eos_token_id, last_token, *(stops if isinstance(stops, list) else [stops])]
    model.generation_config.eos_token_id = [at for at in dict.fromkeys(stops) if at is not None]
    # Trainer would do this with a warning.
    model.config.get_text_config().eos_token_id = tokenizer.eos_token_id
    model.config.get_text_config().bos_token_id = tokenizer.bos_token_id
    model.generation_config.bos_token_id = tokenizer.bos_token_id
