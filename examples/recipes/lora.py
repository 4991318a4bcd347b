"""Trains LoRA adapters on a quantized base: an 8B model on two 12 GB cards.

deepspeed --num_gpus=2 lora.py --model MODEL --data FILE --output_dir adapter
"""

from typing import Any

import torch
from deepspeed.utils import safe_get_full_fp32_param
from job import Job, options_parser, prepare
from peft import LoraConfig
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTTrainer


class AdapterTrainer(SFTTrainer):
    """Saves the adapters alone. Trainer would gather the base too, and ZeRO-3 would then quantize
    it again, a little differently at every checkpoint."""

    model: Any
    processing_class: Any

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        adapters = {
            name: safe_get_full_fp32_param(parameter).cpu()
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad
        }
        if self.args.should_save:
            folder = output_dir or self.args.output_dir
            self.model.save_pretrained(folder, state_dict=adapters)
            self.processing_class.save_pretrained(folder)


def load_int8(job: Job) -> Any:
    """Each device keeps its share of every matrix, as ZeRO-3's 8-bit codes."""

    # ZeRO-3 quantizes only what is frozen when it is partitioned. PEFT freezes the base after
    # that, which would leave it in bf16.
    def freeze_matrix(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        if parameter.dim() > 1:
            parameter.requires_grad_(False)

    with register_module_parameter_registration_hook(freeze_matrix):
        return AutoModelForCausalLM.from_pretrained(job.options.model, dtype=torch.bfloat16)


def load_nf4(job: Job) -> Any:
    """Each device keeps the whole base, its linear layers in bitsandbytes' 4 bits."""
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    return AutoModelForCausalLM.from_pretrained(
        job.options.model,
        dtype=torch.bfloat16,
        quantization_config=nf4,
        device_map={"": job.config.device},
    )


LOADERS = {"int8": load_int8, "nf4": load_nf4}


def main() -> SFTTrainer:
    parser = options_parser(__doc__)
    parser.add_argument("--base", type=str.lower, choices=LOADERS, default="int8")
    parser.add_argument("--lora_r", type=int, default=16)
    base = parser.parse_known_args()[0].base
    job = prepare(parser, f"lora_{base}.json", learning_rate=2e-4)
    rank = job.options.lora_r
    adapters = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
    )
    return job.run(LOADERS[base](job), AdapterTrainer, peft_config=adapters)


if __name__ == "__main__":
    main().accelerator.end_training()
