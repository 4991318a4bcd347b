"""Trainer on every XPU, in bf16.

python trainer_gpt2.py
deepspeed trainer_gpt2.py --deepspeed zero2_auto.json
"""

import argparse

from corpus import token_blocks
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import ds_xpu

ds_xpu.use_all_devices()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--deepspeed", help="a DeepSpeed config")
parser.add_argument("--use_cpu", action="store_true", help="needed on host devices")
parser.add_argument("--local_rank", type=int, help="passed by the deepspeed launcher")
options = parser.parse_args()

arguments = TrainingArguments(
    output_dir="checkpoints",
    save_strategy="no",
    max_steps=options.steps,
    logging_steps=max(1, options.steps // 5),
    per_device_train_batch_size=2,
    bf16=True,
    deepspeed=options.deepspeed,
    use_cpu=options.use_cpu,
)
blocks = token_blocks(AutoTokenizer.from_pretrained(options.model))
trainer = Trainer(
    model=AutoModelForCausalLM.from_pretrained(options.model),
    args=arguments,
    train_dataset=[{"input_ids": block, "labels": block} for block in blocks],
)
trainer.train()
print(f"rank {arguments.process_index} of {arguments.world_size} trained on {arguments.device}")
trainer.accelerator.end_training()
