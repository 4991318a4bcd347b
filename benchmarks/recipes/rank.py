"""One run in a process of its own: `python -m benchmarks.recipes.rank RUN BASE OUTPUT`."""

import json
import os
import re
import sys
import threading
import time
from collections import ChainMap
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import fused_adam
from deepspeed.runtime.zero.weight_quantizer import ZeROWeightQuantizer
from transformers import TrainerCallback, trainer

from benchmarks import engines
from benchmarks.attention import hold_to_xpu
from benchmarks.recipes.runs import CAP_GIB, RAM_GIB, RUNS, Run
from ds_xpu.op_builder.catalog import builder_class
from ds_xpu.planner.config.job import Device, device
from ds_xpu.report.probes import rates

_GIB = 2**30
_RECIPES = Path(__file__).parents[2] / "examples" / "recipes"


class _Trained(Exception):
    pass


class _Watch(TrainerCallback):
    def __init__(self, run: Run) -> None:
        self._run, self._start, self._most_ram = run, time.perf_counter(), 0
        self._times: list[float] = []
        threading.Thread(target=self._follow_ram, daemon=True).start()

    def _follow_ram(self) -> None:
        """What the kernel cannot take back, so not the mapped files."""
        while True:
            sizes = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path("/proc/self/status").read_text())
            self._most_ram = max(self._most_ram, 1024 * sum(map(int, sizes)))
            time.sleep(0.2)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._loading = time.perf_counter() - self._start
        print(f"Loaded: {self.figures()}", flush=True)

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._start, self._seen = time.perf_counter(), state.num_input_tokens_seen

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        torch.accelerator.synchronize()
        seconds, tokens = (
            time.perf_counter() - self._start,
            state.num_input_tokens_seen - self._seen,
        )
        if tokens == self._run.tokens * self._run.accumulation:  # packing leaves some short rows
            self._times.append(seconds)
        print(f"{tokens} tokens took {seconds:.3f} s: {self.figures()}", flush=True)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if not self._run.saves:
            raise _Trained

    def figures(self) -> dict[str, float]:
        return {
            "seconds": round(min(self._times, default=0), 3),
            "loading seconds": round(self._loading),
            "card GiB": round(get_accelerator().max_memory_allocated() / _GIB, 2),
            "RAM GiB": round(self._most_ram / _GIB, 2),
        }


def _use_ours_on_cuda() -> None:
    import_module("benchmarks.nvidia")
    engines.apply_patches()
    fused_adam.FusedAdamBuilder = builder_class("FusedAdamBuilder")
    ZeROWeightQuantizer.backend_module = import_module("ds_xpu.op_builder.quantizer")
    hold_to_xpu()


def _card(kind: str) -> Device:
    """A B580's memory and rules, with the rates that the self-test would measure here."""
    card, facts = device("b580"), dict(ChainMap(*rates.run(kind)))
    get_accelerator().reset_peak_memory_stats()
    print(f"{facts['matmul']:.0f} TFLOPS, and {facts['host']:.0f} GB/s from the host", flush=True)
    return card._replace(rates=card.rates._replace(matmul=facts["matmul"], host=facts["host"]))


def main(name: str, base: str, output: str) -> None:
    run, accelerator = RUNS[name], get_accelerator()
    if accelerator.device_name() == "cuda":
        _use_ours_on_cuda()
    share = CAP_GIB * _GIB / accelerator.total_memory()
    torch.get_device_module(accelerator.device_name()).set_per_process_memory_fraction(share)
    os.environ.update(MASTER_ADDR="127.0.0.1")
    engines.join_alone()
    sys.path.insert(0, str(_RECIPES))
    trainer.DEFAULT_CALLBACKS.append(watch := _Watch(run))  # type: ignore[arg-type]
    sys.argv = [run.script, f"--model={base}", f"--output_dir={output}/out"]
    sys.argv += [f"--max_length={run.tokens}", f"--gradient_accumulation_steps={run.accumulation}"]
    sys.argv += [f"--max_steps={run.steps}", "--held_out=0.005", "--save_strategy=no"]
    with (
        patch("planning.this_card", lambda: _card(accelerator.device_name())),
        patch("ds_xpu.hardware.ram.total", lambda: int(RAM_GIB * _GIB)),
        suppress(_Trained),
    ):
        import_module(run.script).main()
    Path(output, "figures.json").write_text(json.dumps(watch.figures()))
    os._exit(0)  # unpinning this much memory takes long


if __name__ == "__main__":
    main(*sys.argv[1:])
