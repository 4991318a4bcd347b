"""Fine-tunes every weight, with bf16 masters and 8-bit moments: a 1B model on one 12 GB card.

deepspeed --num_gpus=1 full.py --model MODEL --data FILE --output_dir tuned
"""

import inspect
from typing import Any

import torch
from job import options_parser, prepare
from transformers import AutoModelForCausalLM, Trainer
from trl import SFTTrainer


class LigerTrainer(SFTTrainer):
    """SFTTrainer always computes a chunked loss of its own. This one takes the model's."""

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        inputs = {**inputs, "use_cache": False, "skip_logits": True}
        return Trainer.compute_loss(self, model, inputs, *args, **kwargs)


def main() -> SFTTrainer:
    parser = options_parser(__doc__)
    parser.add_argument("--use_liger_kernel", action="store_true", help="its loss and layers")
    job = prepare(parser, "full.json", learning_rate=2e-5)
    name = job.options.model
    if not job.options.use_liger_kernel:
        return job.run(AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16))

    from liger_kernel.transformers import AutoLigerKernelForCausalLM

    model = AutoLigerKernelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    if "skip_logits" not in inspect.signature(model.forward).parameters:
        parser.error(f"Liger-Kernel has no loss for {name}: leave --use_liger_kernel out")
    return job.run(model, LigerTrainer)


if __name__ == "__main__":
    main().accelerator.end_training()
