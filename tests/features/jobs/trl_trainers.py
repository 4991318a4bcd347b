"""TRL's trainers under ZeRO, as users write them. The arguments name the scenarios to run."""

import gc
import os
import sys
import tempfile

import deepspeed
import torch
import transformers
import trl
from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers

from ds_xpu.runtime.kernels import launch_counts
from tests.rigs.worker import run_scenarios

MODEL = "model"
WORDS = ["<pad>", "<end>", "good", "bad", "one", "two", "three", "four"]
PROMPTS = [f"{first} {second}" for first in WORDS[4:] for second in WORDS[4:]]


def save_model():
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(WORDS[:2])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), num_hidden_layers=1, pad_token_id=0, eos_token_id=1, **shape
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(MODEL)
    deepspeed.comm.barrier()
    return tokenizer


def train(method, stage, rows, steps, settings=None, **options):
    gc.freeze()  # DeepSpeed collects often, and each pass would walk all that is imported
    AcceleratorState._reset_state()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 4096},
    }
    arguments = getattr(trl, f"{method}Config")(
        tempfile.mkdtemp(dir="."),
        per_device_train_batch_size=8,
        max_steps=steps,
        learning_rate=2e-2,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        bf16=True,
        deepspeed=config,
        use_cpu="DS_XPU_HOST_DEVICES" in os.environ,
        **settings or {},
    )
    launches_before = launch_counts()
    trainer = getattr(trl, f"{method}Trainer")(
        MODEL,
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=TOKENIZER,
        **options,
    )
    trainer.train()
    return {
        "log": trainer.state.log_history[:-1],
        "stage": trainer.model_wrapped.zero_optimization_stage(),
        "ranks": trainer.accelerator.num_processes,
        "kernels": sorted(launch_counts() - launches_before),
    }


def dpo(stage, **options):
    rows = [{"prompt": text, "chosen": " good", "rejected": " bad"} for text in PROMPTS]
    return train("DPO", stage, rows, 6, {"beta": 1.0}, **options)


def share_of_good(completions, **_):
    return [text.split().count("good") / 3 for text in completions]


def grpo(stage):
    settings = {"num_generations": 4, "max_completion_length": 3}
    rows = [{"prompt": text} for text in PROMPTS]
    return train("GRPO", stage, rows, 10, settings, reward_funcs=share_of_good)


SCENARIOS = {
    "dpo_zero3": lambda: dpo(3),
    "dpo_lora_zero2": lambda: dpo(2, peft_config=LoraConfig(r=4, target_modules="all-linear")),
    "grpo_zero2": lambda: grpo(2),
    "grpo_zero3": lambda: grpo(3),
}
deepspeed.init_distributed()
TOKENIZER = save_model()
run_scenarios({name: SCENARIOS[name] for name in sys.argv[1:]})
