"""Runs a case through the product's own launch plans, onto a queue that counts."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.xe.compiler import LANES, Chip, compile_for
from benchmarks.xe.thread import Thread
from ds_xpu.ops.core.cases import PATTERN_LENGTH, Case
from ds_xpu.runtime import kernels, spirv
from ds_xpu.runtime.programs import Program, build
from ds_xpu.runtime.queues import OPENERS, Geometry

ELEMENTS = 1 << 22


class UsesScratch(Exception):
    """Such a kernel's speed hangs on traffic that is not counted here."""


@dataclass
class Cost:
    """For each element. Instructions are a work-item's, and clocks a vector engine's."""

    instructions: float = 0
    clocks: float = 0
    loaded: Counter[int] = field(default_factory=Counter)  # as in a thread's Tally
    stored: Counter[int] = field(default_factory=Counter)
    executed: list[str] = field(default_factory=list)  # by the first thread of each launch


class CountingQueue:
    gpu = None
    geometry = Geometry(cpu_layout=False, compute_units=512, max_items=1024)

    def __init__(self, chips: list[Chip]) -> None:
        self.costs = {chip: Cost() for chip in chips}

    def load(self, program: Program, name: str) -> Any:
        module = spirv.only_kernel(build(program), name)
        codes = {chip: compile_for(chip, module) for chip in self.costs}
        for chip, code in codes.items():
            if "per_thread_memory_buffers" in code.info:
                raise UsesScratch(f"{name} spills or uses scratch memory on {chip.name}")
        return codes

    def launch(self, kernel: Any, arguments: bytes, work_groups: int, items: int) -> None:
        threads_per_element = work_groups * items / LANES / ELEMENTS
        for chip, cost in self.costs.items():
            tally = Thread(kernel[chip], arguments, work_groups, items).run()
            cost.instructions += len(tally.executed) * LANES * threads_per_element
            cost.executed += tally.executed
            cost.clocks += tally.clocks * threads_per_element
            for total, own in ((cost.loaded, tally.loaded), (cost.stored, tally.stored)):
                total.update({width: size * threads_per_element for width, size in own.items()})


def count(case: Case, chips: list[Chip]) -> tuple[float, dict[Chip, Cost], list[torch.Tensor]]:
    """The bytes that must move for each element, the costs, and what the counted threads left."""
    queue, problem = CountingQueue(chips), case.on("cpu", ELEMENTS // PATTERN_LENGTH)
    with patch.dict(OPENERS, cpu=lambda _: queue), patch.object(kernels, "_outcomes", {}):
        results = list(problem.run())
    moved = sum(tensor.nbytes for tensor in (*problem.read, *results))
    return moved / ELEMENTS, queue.costs, results
