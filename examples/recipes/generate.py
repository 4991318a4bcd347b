"""Asks a model that was tuned on chats a question, or has any other continue a text.

python generate.py tuned "What is a closure?"
"""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging
from vocabulary import TUNED_ON_CHATS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a Hub name")
    parser.add_argument("prompt")
    parser.add_argument(
        "--chat", action=argparse.BooleanOptionalAction, help="default: as it was tuned"
    )
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--device", default="xpu" if torch.xpu.is_available() else "cpu")
    options = parser.parse_args()

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    is_chat = tokenizer.init_kwargs.get(TUNED_ON_CHATS, bool(tokenizer.chat_template))
    if options.chat and not tokenizer.chat_template:
        parser.error(f"{options.model} has no chat template: leave --chat out")
    if is_chat if options.chat is None else options.chat:
        chat = [{"role": "user", "content": options.prompt}]
        inputs: Any = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(options.prompt, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    (tokens,) = model.to(options.device).generate(
        **inputs.to(options.device), max_new_tokens=options.tokens, do_sample=False
    )
    print(tokenizer.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
