"""Adds LoRA adapters to their base's original weights, on the CPU, and saves a plain model.

python merge.py adapter merged
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, logging
from vocabulary import make_room, set_stops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter", type=Path, help="lora.py's --output_dir, or a checkpoint in it")
    parser.add_argument("merged", type=Path, help="a new folder")
    parser.add_argument("--model", help="the base, if it has moved since training")
    options = parser.parse_args()
    if not (options.adapter / "adapter_config.json").exists():
        parser.error(f"{options.adapter} has no adapter_config.json; a full fine-tune is whole")
    if options.merged.exists():
        parser.error(f"{options.merged} exists already")

    logging.disable_progress_bar()
    name: Any = options.model or PeftConfig.from_pretrained(options.adapter).base_model_name_or_path
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(options.adapter)
    # Adapters hold the whole embedding if a chat template added tokens to it.
    saved = load_peft_weights(str(options.adapter), device="cpu")
    make_room(
        base, max((len(each) for key, each in saved.items() if "lora_" not in key), default=0)
    )
    set_stops(base, tokenizer)
    if (options.adapter / "generation_config.json").exists():
        base.generation_config = GenerationConfig.from_pretrained(options.adapter)
    model = PeftModel.from_pretrained(base, options.adapter, torch_device="cpu").merge_and_unload()
    options.merged.parent.mkdir(parents=True, exist_ok=True)
    # A full disk must not leave half a model under the final name.
    with TemporaryDirectory(dir=options.merged.parent) as scratch:
        unfinished = Path(scratch, "model")
        model.save_pretrained(unfinished)
        tokenizer.save_pretrained(unfinished)
        unfinished.rename(options.merged)
    print(f"The merged model is in {options.merged}.")


if __name__ == "__main__":
    main()
