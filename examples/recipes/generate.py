"""Asks a model that was tuned on chats a question, or has any other continue a text.

python generate.py tuned "What is a closure?"
"""

import argparse
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging
from vocabulary import TUNED_ON_CHATS

_SHARE_FOR_WEIGHTS = 0.9  # of the card's memory


def device_for(model: Any) -> str:
    if not torch.xpu.is_available():
        return "cpu"
    if (
        model.get_memory_footprint()
        < _SHARE_FOR_WEIGHTS * torch.xpu.get_device_properties().total_memory
    ):
        return "xpu"
    print("The model is too large for the XPU, so it runs on the CPU.", file=sys.stderr)
    return "cpu"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a Hub name")
    parser.add_argument("prompt")
    parser.add_argument(
        "--chat", action=argparse.BooleanOptionalAction, help="default: as it was tuned"
    )
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--device", help="default: the XPU, if the model fits it")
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
    device = options.device or device_for(model)
    (tokens,) = model.to(device).generate(
        **inputs.to(device), max_new_tokens=options.tokens, do_sample=False
    )
    print(tokenizer.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
