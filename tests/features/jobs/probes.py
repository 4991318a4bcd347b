"""Goes through each place where DeepSpeed asks whether an op or a capability is there."""

import inspect
import os
from functools import partial
from tempfile import TemporaryDirectory
from unittest.mock import patch

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.checkpoint import aio_io
from deepspeed.comm import ccl
from deepspeed.comm.torch import build_shm_op
from deepspeed.env_report import op_report
from deepspeed.io import zip_plan
from deepspeed.module_inject import segment_ki
from deepspeed.ops import op_builder
from deepspeed.ops.transformer.inference.op_binding.workspace import WorkspaceOp
from deepspeed.utils.nvtx import instrument_w_nvtx

from tests.rigs.worker import run_scenarios

accelerator = get_accelerator()
QUESTIONS = ("is_", "supported_", "prefer_", "use_", "resolves_", "handles_")


def capabilities():
    methods = inspect.getmembers(type(accelerator), inspect.isfunction)
    asked = [
        name
        for name, method in methods
        if name.startswith(QUESTIONS) and len(inspect.signature(method).parameters) == 1
    ]
    return {name: str(getattr(accelerator, name)()) for name in asked}


def builders():
    """The stock class calls every builder compatible, so a real one is known by its name."""
    names = [name for name in dir(op_builder) if name.endswith("Builder")]
    made = [accelerator.create_op_builder(name) for name in names]
    return sorted({b.NAME for b in made if b.is_compatible()} - {"deepspeed_not_implemented"})


def missing_op():
    try:
        accelerator.create_op_builder("NextYearsBuilder").load()
    except ValueError:
        return "forgiven"


def without_a_compiler(probe):
    # A build that fails must not disturb those of the other tests.
    with TemporaryDirectory() as own, patch.dict(os.environ, CXX="false", TORCH_EXTENSIONS_DIR=own):
        return probe()


def hybrid_engine():
    torch.manual_seed(0)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "SGD", "params": {"lr": 0.5}},
        "hybrid_engine": {"enabled": True, "enable_graph_capture": True},
    }
    engine, *_ = deepspeed.initialize(model=torch.nn.Linear(2, 1), config=config)
    x = torch.ones(1, 2, device=engine.device)
    engine.eval()
    engine.train()
    engine.backward(engine(x).sum())
    engine.step()
    return engine(x).item()


def custom_collective():
    x = torch.ones(2, device=accelerator.current_device_name())
    deepspeed.comm.inference_all_reduce(x)
    return x.tolist()


def flash_attention():
    q = torch.arange(16.0, device=accelerator.current_device_name()).view(1, 1, 4, 4) / 8
    attention = accelerator.create_op_builder("FlashAttentionBuilder").load().flash_attn_func_v2
    return attention(q, q, q, 0.0, 0.5, True).tolist()


deepspeed.init_distributed()
accelerator.set_device(int(os.environ["LOCAL_RANK"]))
run_scenarios(
    {
        "class": lambda: type(accelerator).__name__,
        "capabilities": capabilities,
        "builders": builders,
        "a missing op": missing_op,
        "workspace": lambda: WorkspaceOp().retake_workspace(),
        "hybrid engine": hybrid_engine,
        "fused_glu": lambda: segment_ki.apply_segment_ki(torch.nn.Linear(2, 2))["backend"],
        "custom collective": custom_collective,
        "converter's aio": partial(without_a_compiler, aio_io.available),
        "fast checksum": partial(without_a_compiler, zip_plan._fast_crc),
        "ccl": ccl.build_ccl_op,
        "shared memory": build_shm_op,
        "flash attention": flash_attention,
        "profiler ranges": partial(instrument_w_nvtx(sum), [1, 2]),
        "ds_report": op_report,
    }
)
