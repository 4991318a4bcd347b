"""For each {name: variables} in argv, imports DeepSpeed in a fork and reports what it chose.

The sysfs tree in argv stands in for the machine's, and "CUDA" for another vendor's GPU.
"""

import io
import json
import logging
import os
import sys
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
import torch._dynamo  # DeepSpeed needs it, and this way it is imported once

from ds_xpu.hardware import pci
from tests.rigs.worker import report


def zero_takes_adamw():
    """Before the program has imported ours, and after."""
    from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS

    before = "adamw8bit" in DEEPSPEED_OPTIMIZERS
    import ds_xpu.optim  # noqa: F401

    return [before, "adamw8bit" in DEEPSPEED_OPTIMIZERS]


def outcome(variables):
    os.environ.update(variables)
    if "CUDA" in variables:
        torch.accelerator.is_available = lambda: True
    warnings = io.StringIO()
    logging.getLogger("ds_xpu").addHandler(logging.StreamHandler(warnings))
    try:
        from deepspeed import get_accelerator
        from deepspeed.ops.op_builder import FusedAdamBuilder
    except ValueError as error:
        return {"error": str(error)}
    return {
        "accelerator": type(get_accelerator()).__name__,
        "adam_from": FusedAdamBuilder.__module__.partition(".")[0],
        "started_xpu": torch.xpu.is_initialized(),
        "zero_takes_adamw": zero_takes_adamw(),
        "warnings": warnings.getvalue().splitlines(),
        "marks": {name: text for name, text in os.environ.items() if name.startswith("_DS_XPU")},
    }


pci.intel_gpus = partial(pci.intel_gpus, Path(sys.argv[2]))
cases = json.loads(sys.argv[1])
with get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    report({name: pool.apply(outcome, [variables]) for name, variables in cases.items()})
