"""The command that runs a plan, and what else the plan takes for granted."""

from typing import Any

from ds_xpu.planner.config.job import Job


def trainer_arguments(choice: dict[str, Any], facts: dict[str, Any], path: str) -> list[str]:
    config, checkpointing = facts["config"], f"--{facts['checkpointing_option']}"
    offload = [f"{checkpointing}_kwargs", '{"offload": true}']
    return [
        *("--deepspeed", path, "--bf16", "true"),
        *("--per_device_train_batch_size", str(config["train_micro_batch_size_per_gpu"])),
        *("--gradient_accumulation_steps", str(config["gradient_accumulation_steps"])),
        # Spelt out, since TRL turns it on by default and Trainer does not.
        *(checkpointing, str(choice["checkpointing"]).lower()),
        *(offload if choice["offloaded_checkpoints"] else []),
        *(["--use_liger_kernel", "true"] if choice["liger"] else []),
    ]


def launcher(job: Job) -> list[str]:
    nodes = -(-(job.gpus or 1) // job.gpus_on_a_node)
    across = ["--hostfile=hostfile", f"--num_nodes={nodes}"] if nodes > 1 else []
    return ["deepspeed", *across, f"--num_gpus={job.gpus_on_a_node}"]


def assumptions(choice: dict[str, Any], seq_len: int) -> list[str]:
    """For a script of the user's own."""
    rank = choice["lora_rank"]
    wanted = {
        f"Sequences have at most {seq_len} tokens (TRL's --max_length).": True,
        'Trainer fills in each "auto". For a script without it, put numbers there.': True,
        "The script makes its TrainingArguments before it loads the model.": choice["stage"] == 3,
        "Liger-Kernel is installed: pip install --no-deps liger-kernel": choice["liger"],
        f'The script adds adapters in bf16, with r={rank} and target_modules="all-linear".': rank,
    }
    return [sentence for sentence, applies in wanted.items() if applies]
