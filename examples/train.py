"""Train a small GPT on the bytes of a text, and save a checkpoint that the next run resumes.

    deepspeed --num_gpus=4 examples/train.py --deepspeed_config examples/configs/zero2.json

This is an ordinary DeepSpeed script: it names neither ds_xpu nor a device.
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

import deepspeed
import deepspeed.comm as dist
import torch
from corpus import BYTE_VALUES, Corpus
from deepspeed import DeepSpeedEngine
from gpt import GPT, HEAD_WIDTH, next_token_loss


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_options(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--deepspeed_config", type=Path, required=True, help="a DeepSpeed JSON config")
    add("--data", type=Path, help="UTF-8 text (default: Python's language reference)")
    add("--steps", type=positive, default=100, help="steps to train in this run (default: 100)")
    add("--checkpoint_dir", type=Path, help="default: checkpoints/ and the config's name")
    add("--log_every", type=positive, default=10, help="steps per progress line (default: 10)")
    add("--layers", type=positive, default=2, help="transformer blocks (default: 2)")
    add("--width", type=positive, default=128, help="hidden size (default: 128)")
    add("--context", type=positive, default=64, help="bytes per sample (default: 64)")
    add("--vocab_size", type=int, default=BYTE_VALUES, help="embedding rows (default: 256)")
    add("--local_rank", type=int, help=argparse.SUPPRESS)  # the launcher passes it
    options = parser.parse_args(argv)

    if not options.deepspeed_config.is_file():
        parser.error(f"--deepspeed_config: there is no file {options.deepspeed_config}")
    if options.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}, the width of a head")
    if options.vocab_size < BYTE_VALUES:
        parser.error(f"--vocab_size must be at least {BYTE_VALUES}, a row for each byte")
    options.checkpoint_dir = options.checkpoint_dir or Path(
        "checkpoints", options.deepspeed_config.stem
    )
    return options


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def start_engine(options: argparse.Namespace) -> DeepSpeedEngine:
    torch.manual_seed(0)
    model = GPT(
        vocab_size=options.vocab_size,
        context=options.context,
        width=options.width,
        layers=options.layers,
    )
    size = sum(parameter.numel() for parameter in model.parameters())
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=str(options.deepspeed_config)
    )
    say(
        f"Training {size:,} parameters with ZeRO-{engine.zero_optimization_stage()} "
        f"on {dist.get_world_size()} x {engine.device.type}"
    )
    return engine


def resume(engine: DeepSpeedEngine, folder: Path) -> None:
    if not any(folder.glob("latest*")):
        return
    try:
        loaded, _ = engine.load_checkpoint(str(folder))
        if loaded is None:
            raise FileNotFoundError("it lacks the files that this config reads")
    except Exception as error:  # DeepSpeed reports a mismatch with many types, asserts included
        sys.exit(
            f"Cannot resume from {folder}: {error}\nResuming needs the same model, ZeRO stage "
            "and number of ranks. To start afresh, name another --checkpoint_dir."
        )
    say(f"Resumed from {folder} at step {engine.global_steps}")


def train_step(engine: DeepSpeedEngine, corpus: Corpus) -> torch.Tensor:
    """One optimizer step. Returns this rank's loss, still on the device so that nothing waits."""
    batch = corpus.batch(engine.global_steps, engine.train_batch_size())
    own_share = batch.chunk(dist.get_world_size())[dist.get_rank()].to(engine.device)
    losses = []
    for samples in own_share.chunk(engine.gradient_accumulation_steps()):
        loss = next_token_loss(engine(samples[:, :-1]), samples[:, 1:])
        engine.backward(loss)
        engine.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean()


def train(engine: DeepSpeedEngine, corpus: Corpus, options: argparse.Namespace) -> list[float]:
    """Returns the loss of each progress line: the mean over its steps and over the ranks."""
    last_step = engine.global_steps + options.steps
    history = []
    while engine.global_steps < last_step:
        steps = min(options.log_every, last_step - engine.global_steps)
        started = time.perf_counter()
        loss = torch.stack([train_step(engine, corpus) for _ in range(steps)]).mean()
        dist.all_reduce(loss)
        history.append(loss.item() / dist.get_world_size())
        speed = (
            steps * engine.train_batch_size() * options.context / (time.perf_counter() - started)
        )
        say(
            f"step {engine.global_steps}/{last_step}  loss {history[-1]:.4f}  {speed:,.0f} tokens/s"
        )
    return history


def main(argv: list[str] | None = None) -> list[float]:
    options = parse_options(argv)
    try:
        corpus = Corpus(options.data, options.context)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot train on {options.data or 'the default text'}: {error}")
    try:
        options.checkpoint_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"Cannot keep checkpoints in {options.checkpoint_dir}: {error}")

    engine = start_engine(options)
    resume(engine, options.checkpoint_dir)
    history = train(engine, corpus, options)
    engine.save_checkpoint(str(options.checkpoint_dir))
    say(f"Saved step {engine.global_steps} in {options.checkpoint_dir}. Run again to resume.")
    engine.destroy()
    return history


if __name__ == "__main__":
    # Every rank would repeat that DeepSpeed calls collectives by their older names.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
    main()
    dist.destroy_process_group()
