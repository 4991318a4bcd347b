"""Fine-tunes every weight, with bf16 masters and 8-bit moments.

One 12 GB card holds a 1B model. A larger one is offloaded: an 8B model needs 64 GB of RAM.

deepspeed --num_gpus=1 full.py --model MODEL --data FILE --output_dir tuned
"""

import inspect
import os
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from job import options_parser, prepare
from transformers import AutoConfig, AutoModelForCausalLM, Trainer
from trl import SFTTrainer

_SHARE_FOR_STATE = 0.65  # of a card; the passes and the driver need the rest


class LigerTrainer(SFTTrainer):
    """SFTTrainer always computes a chunked loss of its own. This one takes the model's."""

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        inputs = {**inputs, "use_cache": False, "skip_logits": True}
        return Trainer.compute_loss(self, model, inputs, *args, **kwargs)


def config_for(name: str) -> str:
    """The offloading config, unless everything fits on the cards."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    # Whole weights on every card. Gradients and moments are shared out, and so are masters where
    # they are not the weights themselves.
    state = model.num_parameters() * (2 + (4 if ranks == 1 else 6) / ranks)
    card = get_accelerator().total_memory(int(os.environ.get("LOCAL_RANK", "0")))
    return "full.json" if state <= _SHARE_FOR_STATE * card else "full_offload.json"


def main() -> SFTTrainer:
    parser = options_parser(__doc__)
    parser.add_argument("--use_liger_kernel", action="store_true", help="its loss and layers")
    name = parser.parse_known_args()[0].model
    job = prepare(parser, config_for(name), learning_rate=2e-5)
    if not job.options.use_liger_kernel:
        return job.run(AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16))

    from liger_kernel.transformers import AutoLigerKernelForCausalLM

    model = AutoLigerKernelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    if "skip_logits" not in inspect.signature(model.forward).parameters:
        parser.error(f"Liger-Kernel has no loss for {name}: leave --use_liger_kernel out")
    return job.run(model, LigerTrainer)


if __name__ == "__main__":
    main().accelerator.end_training()
