"""Each choice, as changes to a recipe's config, and the runs that measure it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

RECIPES = Path(__file__).parents[2] / "examples" / "recipes"
CAP_GIB = 11


class Choice(NamedTuple):
    command: tuple[str, ...]
    config_name: str
    changes: dict[str, dict[str, Any]]
    stock: bool = False
    fits: bool = False  # whether to measure it under the cap

    def config(self) -> dict[str, Any]:
        shipped = json.loads((RECIPES / f"{self.config_name}.json").read_text())
        return shipped | {key: shipped[key] | value for key, value in self.changes.items()}


class Run(NamedTuple):
    choice: Choice
    base: str
    arguments: tuple[str, ...]
    capped: bool = False
    ranks: int = 1
    resumes: bool = False


_ADAMW = {"optimizer": {"type": "AdamW"}}
_FP32 = _ADAMW | {"bf16": {"bf16_master_weights_and_grads": False, "bf16_optimizer_states": False}}
_GATHERED_ONLY = {"zero_quantized_nontrainable_weights": False, "zero_quantized_weights": True}

CHOICES = {
    "stock, fp32 masters": Choice(("full",), "full", _FP32, stock=True),
    "stock, bf16 masters": Choice(("full",), "full", _ADAMW, stock=True),
    "fp32 masters": Choice(("full",), "full", _FP32),
    "bf16 masters": Choice(("full",), "full", _ADAMW),
    "bf16 masters, AdamW8bit": Choice(("full",), "full", {}, fits=True),
    "LoRA, bf16 base": Choice(("lora",), "lora_int8", {"zero_optimization": _GATHERED_ONLY}),
    "LoRA, int8 base": Choice(("lora",), "lora_int8", {}, fits=True),
    "LoRA, NF4 base": Choice(("lora", "--base=nf4"), "lora_nf4", {}, fits=True),
}


def runs() -> Iterator[tuple[str, Run]]:
    # The second micro-batch is the worst: it runs while all of the first one's gradients are held.
    short = ("--max_steps=3", "--gradient_accumulation_steps=2", "--held_out=0.02")
    liger = (*short, "--use_liger_kernel")
    for name, choice in CHOICES.items():
        yield f"loss: {name}", Run(choice, "15M", ("--max_steps=100",))
        if choice.command[0] == "lora":
            yield f"memory: {name}", Run(choice, "8B", short, choice.fits, ranks=2)
            continue
        yield f"memory: {name}", Run(choice, "1B", liger, choice.fits)
        if choice.stock:
            yield f"memory: {name}, capped", Run(choice, "1B", liger, capped=True)
        if choice.fits:
            yield f"memory: {name}, TRL's loss", Run(choice, "1B", short, capped=True)
            yield f"memory: {name}, resumed", Run(choice, "1B", liger, capped=True, resumes=True)
