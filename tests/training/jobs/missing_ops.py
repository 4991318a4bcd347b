"""Asks DeepSpeed for what cannot be had here, and reports each error."""

import os
import traceback
from functools import partial
from unittest.mock import patch

import deepspeed
import torch

from tests.rigs.worker import run_scenarios
from tests.training.example_runs import shipped_config
from tests.training.jobs.start import start_distributed


def initialize(config, **variables):
    with patch.dict(os.environ, variables):
        deepspeed.initialize(model=torch.nn.Linear(8, 8), config=config)


def deepcompile_traceback():
    config = shipped_config("zero2") | {"compile": {"deepcompile": True}}
    engine, *_ = deepspeed.initialize(model=torch.nn.Linear(8, 8), config=config)
    try:
        engine.compile()
    except Exception:
        return traceback.format_exc()
    return "no error"


def error_of(attempt):
    try:
        attempt()
    except Exception as error:
        return f"{error} {error.__cause__}"
    return "no error"


nvme = shipped_config("zero3_nvme")
ATTEMPTS = {
    "no libaio": lambda: initialize(nvme, CFLAGS="-nostdinc"),
    "no compiler": lambda: initialize(shipped_config("zero2_offload"), CXX="absent-g++"),
    "GPUDirect Storage": lambda: initialize(nvme | {"aio": {"use_gds": True}}),
}

start_distributed()
errors = {name: partial(error_of, attempt) for name, attempt in ATTEMPTS.items()}
run_scenarios(errors | {"DeepCompile": deepcompile_traceback})
