"""Fine-tunes every weight, with bf16 masters and 8-bit moments.

One 12 GB card holds a 1B model. A larger one is offloaded: an 8B model needs 64 GB of RAM.

deepspeed --num_gpus=1 full.py --model MODEL --data FILE --output_dir tuned
"""

import inspect
from typing import Any

import console
from job import prepare
from options import options_parser
from planning import Recipe
from transformers import AutoModelForCausalLM, Trainer
from trl import SFTTrainer


class FullTrainer(SFTTrainer):
    model: Any

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """DeepSpeed gives tied weights as two copies, and both would be saved."""
        first_names: dict[Any, str] = {}
        for name, weight in self.model.named_parameters(remove_duplicate=False):
            if state_dict and name in state_dict:
                state_dict[name] = state_dict[first_names.setdefault(weight, name)]
        super()._save(output_dir, state_dict)


class LigerTrainer(FullTrainer):
    """SFTTrainer always computes a chunked loss of its own. This one takes the model's."""

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        inputs = {**inputs, "use_cache": False, "skip_logits": True}
        return Trainer.compute_loss(self, model, inputs, *args, **kwargs)


def main() -> SFTTrainer:
    parser = options_parser(__doc__)
    parser.add_argument("--use_liger_kernel", action="store_true", help="its loss and layers")
    options = parser.parse_known_args()[0]
    recipe = Recipe(
        learning_rate=2e-5,
        allows=lambda choice: choice.bf16_masters and choice.moments_8bit,
        leanest_config="full_offload.json",
        liger=options.use_liger_kernel,
    )
    job = prepare(parser, recipe)
    if recipe.liger:
        from liger_kernel.transformers import AutoLigerKernelForCausalLM

        model = AutoLigerKernelForCausalLM.from_pretrained(options.model, **job.loading)
        if "skip_logits" not in inspect.signature(model.forward).parameters:
            parser.error(f"Liger-Kernel has no loss for {options.model}: leave its option out")
    else:
        model = AutoModelForCausalLM.from_pretrained(options.model, **job.loading)
    trainer = job.run(model, LigerTrainer if recipe.liger else FullTrainer)
    trial = console.command("generate.py", options.output_dir, job.question)
    console.say(f"The tuned model is in {options.output_dir}. Try it:\n  {trial}")
    return trainer


if __name__ == "__main__":
    main().accelerator.end_training()
