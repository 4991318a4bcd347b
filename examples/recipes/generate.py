"""Continues a prompt with a fine-tuned or merged model.

python generate.py tuned "A class definition"
"""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a Hub name")
    parser.add_argument("prompt")
    parser.add_argument("--chat", action="store_true", help="send it as a user's message")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--device", default="xpu" if torch.xpu.is_available() else "cpu")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if options.chat:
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
