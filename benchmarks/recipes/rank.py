"""One run in a process of its own: `python -m benchmarks.recipes.rank RUN BASE OUTPUT`."""

import gc
import json
import os
import resource
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from accelerate.state import AcceleratorState
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import fused_adam
from deepspeed.runtime.zero.weight_quantizer import ZeROWeightQuantizer
from transformers import TrainerCallback, trainer

from benchmarks.recipes.runs import CAP_GIB, RECIPES, Run, runs
from ds_xpu.op_builder.catalog import builder_class
from ds_xpu.runtime.kernels import launch_counts

_GIB = 2**30


class _Watch(TrainerCallback):
    figures: dict[str, Any]

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        self.figures.setdefault("loading GiB", get_accelerator().max_memory_allocated() / _GIB)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.figures["between steps GiB"] = get_accelerator().memory_allocated() / _GIB


def _join_group(ranks: int) -> None:
    """One device stands for rank 0 of several: it allocates the same, and receives nothing."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    backend = get_accelerator().communication_backend_name()
    if ranks > 1:
        import_module("torch.testing._internal.distributed.fake_pg")
        backend = "fake"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=ranks)


def _use_ours_on_cuda() -> None:
    import_module("benchmarks.nvidia")
    import_module("benchmarks.engines").apply_patches()
    fused_adam.FusedAdamBuilder = builder_class("FusedAdamBuilder")
    ZeROWeightQuantizer.backend_module = import_module("ds_xpu.op_builder.quantizer")


def _train(run: Run, *arguments: str) -> dict[str, Any]:
    script, *options = run.choice.command
    sys.argv = [script, *options, *run.arguments, "--logging_steps=1", *arguments]
    finished = import_module(script).main()
    weights = (p for name, p in finished.model.named_parameters() if "lora_" not in name)
    history = finished.state.log_history
    figures = {
        "parameters": sum(map(_elements, weights)),
        "losses": [entry["loss"] for entry in history if "loss" in entry],
        "held-out loss": history[-1]["eval_loss"],
    }
    finished.model_wrapped.destroy()
    return figures


def _elements(weight: Any) -> int:
    if hasattr(weight, "quant_state"):
        return weight.quant_state.shape.numel()
    return getattr(weight, "ds_numel", weight.numel())


def main(name: str, base: str, output: str) -> None:
    run, folder, accelerator = dict(runs())[name], Path(output), get_accelerator()
    if accelerator.device_name() == "cuda" and not run.choice.stock:
        _use_ours_on_cuda()
    if run.capped:
        share = CAP_GIB * _GIB / accelerator.total_memory()
        torch.get_device_module(accelerator.device_name()).set_per_process_memory_fraction(share)
    _join_group(run.ranks)
    sys.path.insert(0, str(RECIPES))
    figures = _Watch.figures = {}
    trainer.DEFAULT_CALLBACKS.append(_Watch)  # type: ignore[arg-type]
    (folder / "config.json").write_text(json.dumps(run.choice.config()))
    arguments = [
        f"--model={base}",
        f"--output_dir={folder}/out",
        f"--deepspeed={folder}/config.json",
    ]
    try:
        if run.resumes:
            _train(run, *arguments, "--max_steps=1")
            AcceleratorState._reset_state(reset_partial_state=True)
            gc.collect()
            arguments.append("--resume")
        figures |= _train(run, *arguments, "--save_strategy=no")
        figures["bytes per parameter"] = accelerator.max_memory_allocated() / figures["parameters"]
    except torch.OutOfMemoryError:
        if not run.capped:
            raise
        traceback.print_exc()
        figures["out of memory"] = True
    figures["peak GiB"] = accelerator.max_memory_allocated() / _GIB
    figures["reserved GiB"] = accelerator.max_memory_reserved() / _GIB
    figures["host GiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / _GIB
    figures["kernels"] = sorted(launch_counts())
    (folder / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
