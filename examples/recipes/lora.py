"""Trains LoRA adapters. The frozen base is quantized and offloaded as far as it must be to fit.

deepspeed --num_gpus=1 lora.py --model MODEL --data FILE --output_dir adapter
"""

from functools import partial
from typing import Any

import console
import torch
from deepspeed.utils import safe_get_full_fp32_param
from job import Job, prepare
from options import options_parser
from peft import LoraConfig
from planning import Recipe
from sources import BadInput
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D
from trl import SFTTrainer

from ds_xpu.planner.plan.choices import Choice

_QUANTIZES = "zero_quantized_nontrainable_weights"


class AdapterTrainer(SFTTrainer):
    """Saves the adapters in fp32. Trainer would gather the whole base to find them."""

    model: Any
    processing_class: Any

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        adapters = {
            name: safe_get_full_fp32_param(parameter).cpu()
            for name, parameter in self.model.named_parameters(remove_duplicate=False)
            if parameter.requires_grad
        }
        if self.args.should_save:
            folder = output_dir or self.args.output_dir
            self.model.save_pretrained(folder, state_dict=adapters, save_embedding_layers=False)
            self.processing_class.save_pretrained(folder)
            self.model.generation_config.save_pretrained(folder)  # where answers end


def has_base(base: str | None, choice: Choice) -> bool:
    return base in (None, "int8" if choice.int8_base else "nf4" if choice.nf4_base else "bf16")


def with_base(base: str | None, config: dict[str, Any]) -> dict[str, Any]:
    """For a config that was not planned."""
    zero = config.get("zero_optimization", {})
    if base and zero.get("stage") == 3:
        zero[_QUANTIZES] = base != "bf16"
        config.setdefault("ds_xpu", {})["frozen_base"] = None if base == "bf16" else base
    elif base == "int8":
        raise BadInput("--base int8 needs a config with ZeRO stage 3")
    return config


def load_base(job: Job) -> Any:
    """ZeRO-3 quantizes it as it loads. At a lower stage, bitsandbytes does."""
    loading = job.loading
    if job.options.base == "nf4" and job.setup.config["zero_optimization"]["stage"] != 3:
        loading["device_map"] = {"": job.config.device}
        loading["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    return AutoModelForCausalLM.from_pretrained(job.options.model, **loading)


def adapters_for(model: Any, rank: int, has_new_tokens: bool) -> LoraConfig:
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(each, Conv1D) for each in model.modules()),
    )
    if has_new_tokens:  # the embedding and the head must learn them
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        names = (name for name, each in model.named_modules() if each in ends)
        config.modules_to_save = [name.rpartition(".")[2] for name in names]
        config.ensure_weight_tying = ends[0].weight is ends[1].weight
    return config


def main() -> SFTTrainer:
    parser = options_parser(__doc__)
    bases = ["bf16", "int8", "nf4"]
    parser.add_argument("--base", type=str.lower, choices=bases, help="default: what fits")
    parser.add_argument("--lora_r", type=int, default=16)
    options = parser.parse_known_args()[0]
    recipe = Recipe(
        learning_rate=2e-4,
        allows=partial(has_base, options.base),
        leanest_config="lora_offload.json",
        lora_rank=options.lora_r,
        adapt=partial(with_base, options.base),
    )
    job = prepare(parser, recipe)
    model = load_base(job)
    adapters = adapters_for(model, options.lora_r, bool(job.added_tokens))
    trainer = job.run(model, AdapterTrainer, peft_config=adapters)
    merged = f"{options.output_dir}-merged"
    console.say(
        f"The adapters are in {options.output_dir}. Merge them into the base, and try the result:\n"
        f"  {console.command('merge.py', options.output_dir, merged)}\n"
        f"  {console.command('generate.py', merged, job.question)}"
    )
    return trainer


if __name__ == "__main__":
    main().accelerator.end_training()
