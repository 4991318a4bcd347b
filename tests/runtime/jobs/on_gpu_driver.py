"""The product's ops on Intel's GPU driver. With `--faults`, also the faults planted to be found."""

import os
import sys
from contextlib import suppress
from functools import partial

import torch

from ds_xpu import ops
from ds_xpu.ops.core.cases import all_cases
from ds_xpu.optim import AdamW
from ds_xpu.runtime import kernels, spirv
from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.install import active_runtime
from ds_xpu.runtime.programs import PROGRAMS, build
from tests.rigs.gpu_driver import lending, trace
from tests.rigs.gpu_driver.native import library
from tests.rigs.worker import notices, run_scenarios
from tests.runtime.faulty_kernels import FAULTY

DEVICE = torch.device("xpu", 0)
QUEUE = lending.lend()
STEMS = {
    name: program.stem
    for program in PROGRAMS
    if not program.cpu_layout
    for name in spirv.entry_points(build(program))
}


def traced(step):
    with kernels.unchecked() as launches, trace.recording() as calls:
        step()
    return {"launches": launches, "calls": calls}


def every_case():
    traces = {}
    for case in all_cases():
        run = case.on(DEVICE).run
        traces[case.name] = {"declared": case.kernels, "first": traced(run), "later": traced(run)}
    return traces


def every_kernel():
    with kernels.unchecked():
        return {
            name: lending.describe(kernels.load(DEVICE, stem, name).handle)
            for name, stem in STEMS.items()
        }


def optimizer_steps():
    """Gradients are new at each step, and lie elsewhere, as after `zero_grad`."""
    shapes = [
        (size, dtype) for size in (5, 4096, 99_999) for dtype in (torch.float, torch.bfloat16)
    ]
    params = [torch.ones(size, dtype=dtype, device=DEVICE) for size, dtype in shapes]
    optimizer, old_grads = AdamW(params), []

    def step():
        for param in params:
            old_grads.append(param.grad)
            param.grad = torch.ones_like(param)
        optimizer.step()

    return [traced(step) for _ in range(3)]


def first_use():
    def step():
        param, grad, exp_avg = (torch.ones(3, device=DEVICE) for _ in range(3))
        ops.lion_step([param], [grad], [exp_avg], lr=0.5, betas=(0.9, 0.9))
        return param.tolist()

    outcome = {}
    try:
        step()
    except KernelError as error:
        outcome["required"] = str(error)
    os.environ["DS_XPU_REQUIRE_KERNELS"] = "0"
    with notices() as lines:
        outcome["results"] = [step(), step()]
    os.environ["DS_XPU_REQUIRE_KERNELS"] = "1"
    return outcome | {"warnings": lines}


def every_first_use():
    passed = []
    for name, stem in STEMS.items():
        with suppress(KernelError):
            kernels.load(DEVICE, stem, name)
            passed.append(name)
    return passed


def faults():
    with kernels.unchecked():
        queue = kernels.load(DEVICE, "lion", "lion_fp32").queue
    names = ("scratch", "spills", "no_pointers")
    found = {name: lending.describe(queue.load(FAULTY, name)) for name in names}
    idle, tensor = queue.load(FAULTY, "no_pointers"), torch.ones(3, device=DEVICE)

    def after_a_launch(action):
        queue.launch(idle, bytes(8), 1, 16)
        action()

    def too_many_items():
        with suppress(KernelError):
            queue.launch(idle, bytes(8), 1, 1 << 20)

    actions = {
        "item": tensor.sum().item,
        "copy to the host": tensor.cpu,
        "copy from pageable memory": partial(torch.ones(3).to, DEVICE, non_blocking=True),
        "synchronize": torch.xpu.synchronize,
        "build": partial(queue.load, FAULTY, "no_pointers"),
        "refused call": too_many_items,
    }
    return found | {name: traced(partial(after_a_launch, each)) for name, each in actions.items()}


def surroundings():
    return {
        "v2": library.uses_v2_adapter(QUEUE),
        "runtime": active_runtime().version,
        "address": torch.ones(1, device=DEVICE).data_ptr(),
    }


scenarios = [surroundings, every_case, every_kernel, optimizer_steps, first_use]
scenarios += [every_first_use, faults] if "--faults" in sys.argv else []
run_scenarios({scenario.__name__: scenario for scenario in scenarios})
