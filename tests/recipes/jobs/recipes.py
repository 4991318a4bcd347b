"""Runs scripts of examples/recipes. The last argument is a JSON {name: [script, argument, ...]}."""

import gc
import io
import json
import os
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import deepspeed
import torch
from accelerate.state import AcceleratorState
from transformers import TrainerCallback, trainer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from ds_xpu.runtime.kernels import launch_counts
from tests.recipes.jobs import linear
from tests.rigs.tools import REPO
from tests.rigs.worker import run_scenarios

sys.path.insert(0, str(REPO / "examples" / "recipes"))
seen = {}


class Watch(TrainerCallback):
    def on_init_end(self, args, *_, **__):
        seen.update(steps_taken=0, device=args.device.type)
        if args.device.type == "xpu":
            seen["loading_peak"] = torch.xpu.max_memory_allocated()

    def on_step_end(self, *_, **__):
        seen["steps_taken"] += 1


def forget_the_last_job():
    AcceleratorState._reset_state(reset_partial_state=True)
    unset_hf_deepspeed_config()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    gc.collect()


def summary(finished, launches_before):
    history = finished.state.log_history
    frozen = [p for p in finished.model.parameters() if not p.requires_grad]
    result = seen | {
        "losses": [entry["loss"] for entry in history if "loss" in entry],
        "held_out": history[-1].get("eval_loss"),
        "before": history[0].get("eval_loss"),
        "attention": finished.model.config._attn_implementation,
        "rows": len(finished.train_dataset),
        "wrapper": type(finished.model_wrapped.optimizer).__name__,
        "kernels": launch_counts() - launches_before,
        "frozen_bytes": sum(getattr(p, "ds_tensor", p).nbytes for p in frozen),
    }
    finished.model_wrapped.destroy()
    return result


def run(script, *arguments):
    """A training's summary, what another script printed, or the line that refuses the command."""
    forget_the_last_job()
    torch.distributed.barrier()
    if script == "linear":
        return linear.train(*arguments) if arguments else linear.move()
    if script == "full disk":
        with patch("shutil.disk_usage", lambda _: SimpleNamespace(free=100_000)):
            return run(*arguments)
    if torch.distributed.get_rank() and script not in ("full", "lora"):
        return None
    if script == "remove":
        return shutil.rmtree(*arguments)
    sys.argv, launches_before = [script, *arguments], launch_counts()
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()) as errors:
        try:
            finished = import_module(script).main()
        except SystemExit:
            return errors.getvalue().splitlines()[-1]
    text = printed.getvalue()
    return summary(finished, launches_before) | {"printed": text} if finished else text


if __name__ == "__main__":
    plan = json.loads(sys.argv[-1])
    trainer.DEFAULT_CALLBACKS.append(Watch)
    deepspeed.init_distributed()
    import_module("ds_xpu.zero.offload.streaming").CHUNK = 1 << 14  # in scale with these models
    import_module("ds_xpu.zero.offload.activations").LEAST_BYTES = 1 << 10
    import_module("trl.trainer.utils")._CHUNKED_LOGPROB_CHUNK_SIZE = 64
    import_module("ds_xpu.planner.memory.stand_ins")._TRL_TILE = 4096, 64
    for name in ("choices", "option", "search"):
        import_module(f"ds_xpu.planner.plan.{name}").MLP_TILE_TOKENS = 64
    # DeepSpeed collects garbage often, and each pass would walk everything imported so far.
    run_scenarios({name: partial(run, *words) for name, words in plan.items()})
