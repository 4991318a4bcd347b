"""What both recipes do alike: read the data, choose a setup, train, evaluate and save."""

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import console
import deepspeed
import folder
import layouts
import packing
import samples
import torch
import vocabulary
from deepspeed.accelerator import get_accelerator
from labels import Labeller
from options import given_to_trl
from planning import Batch, Recipe, Setup, plan, read_config
from sources import BadInput
from transformers import AttentionInterface, AutoConfig, PrinterCallback, ProgressCallback
from trl import SFTConfig, SFTTrainer

from ds_xpu.planner.memory.tracer import CHECKPOINTING

_DEFAULTS: dict[str, Any] = {
    "bf16": True,
    "num_train_epochs": 1,
    "per_device_eval_batch_size": 1,
    "prediction_loss_only": True,
    "pad_to_multiple_of": None,
    "include_num_input_tokens_seen": "all",
    "save_total_limit": 1,
    "use_cache": True,  # for the result's config.json; TRL trains without it
}


@dataclass
class Job:
    parser: argparse.ArgumentParser
    options: argparse.Namespace
    config: SFTConfig
    setup: Setup
    tokenizer: Any
    added_tokens: int
    data: samples.Data

    @property
    def loading(self) -> dict[str, Any]:
        """Options for `from_pretrained`. Our attention needs no square mask for packed samples."""
        is_packed = self.config.packing and self.config.packing_strategy != "wrapped"
        is_ours = is_packed and "ds_xpu" in AttentionInterface()
        return {"dtype": torch.bfloat16} | ({"attn_implementation": "ds_xpu"} if is_ours else {})

    def run(self, model: Any, trainer_class: type, **extras: Any) -> SFTTrainer:
        last_token = self.data.train[0]["input_ids"][-1]
        is_a_stop = last_token in self.tokenizer.added_tokens_decoder
        vocabulary.set_stops(model, self.tokenizer, last_token if is_a_stop else None)
        if self.added_tokens:
            vocabulary.make_room(model, len(self.tokenizer))
        output = folder.Folder(self.options.output_dir, self.setup)
        output.trainer = trainer = trainer_class(
            model,
            self.config,
            train_dataset=self.data.train,
            eval_dataset=self.data.held_out,
            processing_class=self.tokenizer,
            callbacks=[output, console.Progress()],
            **extras,
        )
        trainer.remove_callback(ProgressCallback)
        trainer.remove_callback(PrinterCallback)
        with _refusing(self.parser):
            trainer.train(resume_from_checkpoint=self.config.resume_from_checkpoint)
        trainer.save_model()
        if self.data.held_out:
            trainer.save_metrics("eval", trainer.evaluate(), combined=False)
        output.finish()
        console.say(console.held_out_losses(trainer.state.log_history))
        return trainer

    @property
    def question(self) -> str:
        is_chat = self.tokenizer.init_kwargs[vocabulary.TUNED_ON_CHATS]
        return "Your question" if is_chat else "The start of a text"


def prepare(parser: argparse.ArgumentParser, recipe: Recipe) -> Job:
    """Call this before loading the model: ZeRO-3 takes part in that only once SFTConfig exists."""
    options, rest = parser.parse_known_args()
    given = given_to_trl(rest)
    deepspeed.init_distributed()
    get_accelerator().set_device(int(os.environ.get("LOCAL_RANK", "0")))
    console.quieten()
    with _refusing(parser):
        checkpoint = folder.last_checkpoint(options.output_dir, options.resume)
        checkpoint = given.pop("resume_from_checkpoint", checkpoint)
        model = _config_of(options.model)
        asked = given.pop("chat_template_path", None), given.pop("eos_token", None)
        tokenizer, added = vocabulary.load_tokenizer(options.model, *asked)
        given["max_length"] = packing.length_limit(model, given.get("max_length"))
        with _one_rank_first():
            data = _read(options, given, tokenizer)
        console.say(data.summary)

        resumed = folder.setup_of(checkpoint) if checkpoint else None
        may_pack = resumed.may_pack if resumed else True
        batch = _batch(given, data, model, may_pack)
        if path := given.pop("deepspeed", None):
            setup = Setup(recipe.adapt(read_config(path)), f"{path}, as asked.", may_pack=may_pack)
        elif resumed:
            setup = replace(resumed, config=recipe.adapt(resumed.config))
        else:
            setup = _on_rank_0(plan, recipe, options.model, batch, bool(added))
        if batch.accumulation % setup.merged:
            raise BadInput(f"--gradient_accumulation_steps must be a multiple of {setup.merged}")
    packed = f", packed to {given['max_length']:,} tokens" if given["packing"] else ""
    sequences = batch.sequences * batch.accumulation * torch.distributed.get_world_size()
    console.say(f"Training with {setup.reason}\nSequences in a step: {sequences}{packed}.")

    chosen: dict[str, Any] = {
        "output_dir": str(options.output_dir),
        "resume_from_checkpoint": checkpoint,
        "deepspeed": json.loads(json.dumps(setup.config)),  # Trainer fills it in
        "use_cpu": get_accelerator().device_name() == "cpu",
        "per_device_train_batch_size": batch.sequences * setup.merged,
        "gradient_accumulation_steps": batch.accumulation // setup.merged,
    }
    wished: dict[str, Any] = {"learning_rate": recipe.learning_rate}
    wished["eval_on_start"] = bool(data.held_out) and not checkpoint
    if setup.offloads_checkpoints:
        wished[f"{CHECKPOINTING}_kwargs"] = {"offload": True}
    config = SFTConfig(**_DEFAULTS | wished | given | chosen)
    return Job(parser, options, config, setup, tokenizer, added, data)


def _config_of(model: str) -> Any:
    try:
        return AutoConfig.from_pretrained(model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        cause = "it needs code of its own, which is never run" if "custom code" in cause else cause
        raise BadInput(f"cannot read the model {model}: {cause}") from None


def _read(options: argparse.Namespace, given: dict[str, Any], tokenizer: Any) -> samples.Data:
    found = samples.read_samples(options.data, bool(tokenizer.chat_template))
    first = samples.first_of(found)[1]
    tokenizer.init_kwargs[vocabulary.TUNED_ON_CHATS] = layouts.kind_of(first) == "a chat"
    if "messages" in first and not tokenizer.chat_template:
        raise BadInput(
            f"{options.data} holds chats, but {options.model} has no chat template: "
            "take an instruction-tuned model, or give --chat_template_path"
        )
    if "text" in first:  # it may be split anywhere, but an answer must stay with its question
        given.setdefault("packing", True)
        given.setdefault("packing_strategy", "wrapped")
    is_split = given.get("packing") and given.get("packing_strategy", "bfd") != "bfd"
    losses = [given.pop(f"{part}_only_loss", True) for part in ("assistant", "completion")]
    keeps_end = given.get("truncation_mode") == "keep_end"
    limit = None if is_split else given["max_length"]
    labeller = Labeller(tokenizer, limit, keeps_end, learns_all=not all(losses))
    return samples.labelled(found, labeller, options.held_out, given.get("dataset_num_proc"))


def _batch(given: dict[str, Any], data: samples.Data, model: Any, may_pack: bool) -> Batch:
    """Settles `packing` and `max_length` in `given` too."""
    sequences = given.get("per_device_train_batch_size", 1)
    accumulation = given.get("gradient_accumulation_steps", 1)
    can_pack = packing.keeps_samples_apart(model)
    if "packing" not in given:
        in_a_step = sequences * accumulation * torch.distributed.get_world_size()
        length = packing.packed_length(data, given["max_length"], in_a_step)
        given["packing"] = bool(length and can_pack and may_pack)
        given["max_length"] = length if given["packing"] else given["max_length"]
    elif given["packing"] and given.get("packing_strategy") != "wrapped" and not can_pack:
        raise BadInput(f"packed samples would see each other in a {model.model_type} model")
    tokens = min(data.tokens, given["max_length"]) if given["packing"] else data.longest
    checkpointing = given.get(CHECKPOINTING, given.get("gradient_checkpointing", True))
    may_merge = "per_device_train_batch_size" not in given
    return Batch(tokens, sequences, accumulation, may_merge, checkpointing)


def _on_rank_0(work: Any, *arguments: Any) -> Any:
    """Every rank gets the one result, though their machines may differ."""
    result = [work(*arguments) if torch.distributed.get_rank() == 0 else None]
    torch.distributed.broadcast_object_list(result)
    return result[0]


@contextmanager
def _one_rank_first() -> Iterator[None]:
    """The others on its node then find the result in the cache."""
    is_first = int(os.environ.get("LOCAL_RANK", "0")) == 0
    if not is_first:
        torch.distributed.barrier()
    try:
        yield
    finally:
        if is_first:
            torch.distributed.barrier()


@contextmanager
def _refusing(parser: argparse.ArgumentParser) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
