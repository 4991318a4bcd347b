"""What both recipes do alike: read the command line and the data, train, evaluate and save."""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import deepspeed
from datasets import Dataset
from deepspeed.accelerator import get_accelerator
from layouts import is_chat
from samples import read_samples
from sources import BadData
from transformers import AutoTokenizer, HfArgumentParser
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

_MOST_HELD_OUT = 1000
_UNFINISHED_COMMAND = "unfinished_command.json"


@dataclass
class Job:
    options: argparse.Namespace
    config: SFTConfig
    tokenizer: Any
    samples: Dataset

    def run(self, model: Any, trainer_class: type = SFTTrainer, **extras: Any) -> SFTTrainer:
        dataset, held_out = self.samples, None
        if count := min(int(len(dataset) * self.options.held_out), _MOST_HELD_OUT):
            dataset, held_out = dataset.train_test_split(count, seed=0).values()
        trainer = trainer_class(
            model,
            self.config,
            train_dataset=dataset,
            eval_dataset=held_out,
            processing_class=self.tokenizer,
            **extras,
        )
        command = self.options.output_dir / _UNFINISHED_COMMAND
        if self.config.should_save:
            command.with_suffix(".part").write_text(_this_command())
            command.with_suffix(".part").replace(command)
        trainer.train(resume_from_checkpoint=self.config.resume_from_checkpoint)
        trainer.save_model()
        if held_out:
            trainer.save_metrics("eval", trainer.evaluate(), combined=False)
        if self.config.should_save:
            command.unlink()
        return trainer


def options_parser(description: str | None) -> argparse.ArgumentParser:
    epilog = "Any field of TRL's SFTConfig is an option too, as in --max_steps 100."
    parser = argparse.ArgumentParser(description=description, epilog=epilog, allow_abbrev=False)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    add("--data", help="a file, a folder or a Hub name (default: Python's language reference)")
    add("--output_dir", type=Path, required=True, help="for checkpoints and the result")
    add("--resume", action="store_true", help="go on from the last checkpoint in --output_dir")
    add("--held_out", type=float, default=0.05, help="the share of samples kept for evaluation")
    return parser


def prepare(parser: argparse.ArgumentParser, config_name: str, learning_rate: float) -> Job:
    """Call this before loading the model: ZeRO-3 takes part in that only once SFTConfig exists."""
    options, rest = parser.parse_known_args()
    if not 0 <= options.held_out < 1:
        parser.error(f"--held_out is {options.held_out}, but must be from 0 to below 1")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    has_template = bool(tokenizer.chat_template) or any("chat_template_path" in w for w in rest)
    try:
        samples = read_samples(options.data, has_template)
    except BadData as error:
        parser.error(str(error))

    config_parser = HfArgumentParser(SFTConfig)  # type: ignore[arg-type]
    config_parser.set_defaults(
        output_dir=str(options.output_dir),
        resume_from_checkpoint=_last_checkpoint(parser, options),
        deepspeed=str(Path(__file__).with_name(config_name)),
        use_cpu=get_accelerator().device_name() == "cpu",
        bf16=True,
        learning_rate=learning_rate,
        num_train_epochs=1,
        max_length=2048,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        prediction_loss_only=True,
        # Running text may be cut anywhere, but an answer must stay with its question. TRL's other
        # ways to pack need an attention mask, which takes an XPU off its fused attention.
        packing="text" in samples[0],
        packing_strategy="wrapped",
        save_total_limit=2,
    )
    deepspeed.init_distributed()
    (config,) = config_parser.parse_args_into_dataclasses(rest)

    if is_chat(samples[0]) and not has_template:
        parser.error(
            f"{options.data} holds chats, but {options.model} has no chat template: "
            "take an instruction-tuned model, or give --chat_template_path"
        )
    return Job(options, config, tokenizer, samples)


def _last_checkpoint(parser: argparse.ArgumentParser, options: argparse.Namespace) -> str | None:
    folder = options.output_dir
    if folder.is_file():
        parser.error(f"--output_dir {folder} is a file")
    last = get_last_checkpoint(folder) if folder.exists() else None
    command = folder / _UNFINISHED_COMMAND
    if command.exists() and command.read_text() == _this_command():
        return last  # this very command was cut short
    if options.resume and not last:
        parser.error(f"--resume needs a checkpoint, and {folder} has none")
    if not options.resume and (last or any(folder.glob("*.safetensors"))):
        parser.error(f"{folder} holds an earlier run: add --resume, or name another --output_dir")
    return last


def _this_command() -> str:
    return json.dumps([word for word in sys.argv if not word.startswith("--local_rank")])
