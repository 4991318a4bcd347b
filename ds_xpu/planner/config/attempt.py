"""Two optimizer steps of a tiny model under DeepSpeed, in a fork that can spoil nothing."""

import gc
import multiprocessing
import os
import signal
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from numbers import Real
from typing import Any, NamedTuple, NoReturn

import cpuinfo
import deepspeed
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam

from ds_xpu.commands.child import describe
from ds_xpu.op_builder.builder import HostBuilder
from ds_xpu.planner.config.parser import Parsed
from ds_xpu.planner.config.source import Config, edited
from ds_xpu.runtime.errors import KernelUnavailable
from ds_xpu.runtime.queues import OPENERS
from ds_xpu.zero import offloads_to

INITIALIZE = "deepspeed.initialize()"
_WIDTH = 32
_LARGEST_BUCKET = 100_000
_SECONDS_TO_HANG = 30
_ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_SIZE": "1"}


class Failure(NamedTuple):
    during: str
    error: str
    place: tuple[str, int | None] | None = None  # the file and line that raised it


def attempt(config: Config, accumulates: bool) -> Failure | None:
    # torch.optim would import this in every fork, and DeepSpeed would sweep every import's garbage.
    import torch._dynamo  # noqa: F401

    gc.freeze()
    forks = multiprocessing.get_context("fork")
    answers, answer = forks.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="ds_xpu-") as folder:
        child = forks.Process(target=_run, args=(config, accumulates, folder, answer))
        child.start()
        answer.close()
        try:
            return answers.recv()
        except EOFError:
            child.join()
            status = child.exitcode or 0
            ending = signal.strsignal(-status) if status < 0 else f"an exit with status {status}"
            return Failure("the process", str(ending))
        finally:
            child.kill()
            child.join()


def _run(config: Config, accumulates: bool, folder: str, answer: Connection) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SECONDS_TO_HANG)
    _isolate(folder)
    during, failure = INITIALIZE, None
    try:
        engine = _initialize(config, accumulates)
        during = "a training step"
        _train(engine)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        failure = Failure(during, describe(error), (frame.filename, frame.lineno))
    answer.send(failure)


def _isolate(folder: str) -> None:
    """One rank, which writes only to the folder, talks to no one and compiles nothing."""
    os.chdir(folder)
    os.environ.update(
        _ONE_RANK, HOME=folder, TORCHINDUCTOR_CACHE_DIR=folder, GLOO_SOCKET_IFNAME="lo"
    )
    os.environ.update(DS_XPU_REQUIRE_KERNELS="0", TORCHDYNAMO_DISABLE="1")  # Muon would compile
    torch.set_num_threads(1)
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    OPENERS["cpu"] = _no_queue  # so our ops run their fallbacks
    HostBuilder.load = lambda *_, **__: _IdleHostOp()
    HostBuilder.is_compatible = lambda *_, **__: True
    cpuinfo.get_cpu_info = dict  # DeepSpeed's host optimizers would spend a second on it


def _no_queue(device: torch.device) -> NoReturn:
    raise KernelUnavailable("a trial builds no kernel")


class _IdleHostOp:
    """In place of DeepSpeed's C++ optimizers. It moves no weight, but is as strict about types."""

    def __getattr__(self, name: str) -> Callable[..., bool]:
        def call(*arguments: Any) -> bool:
            for argument in arguments:
                if not isinstance(argument, Real | torch.Tensor):
                    raise TypeError(f"{name}() takes numbers, not {argument!r}")
            return False  # which is also "no" to every optional feature

        return call


def _initialize(config: Config, accumulates: bool) -> Any:
    batch = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1 + accumulates}
    parsed = Parsed(edited(config, batch))
    zero = parsed.zero_config
    # DeepSpeed allocates the whole bucket, however small the model.
    bucket = {"zero_optimization.reduce_bucket_size": min(zero.reduce_bucket_size, _LARGEST_BUCKET)}
    config = edited(config, batch | bucket)
    model = torch.nn.Sequential(
        torch.nn.Embedding(_WIDTH, _WIDTH),
        torch.nn.LayerNorm(_WIDTH),
        torch.nn.Linear(_WIDTH, _WIDTH),
    )
    optimizer = None
    if parsed.optimizer_name is None:  # the script's own, as Trainer would pass it
        on_host = offloads_to(zero.offload_optimizer) and parsed.zero_force_ds_cpu_optimizer
        optimizer = (DeepSpeedCPUAdam if on_host else torch.optim.AdamW)(model.parameters())
    return deepspeed.initialize(
        model=model, model_parameters=list(model.parameters()), optimizer=optimizer, config=config
    )[0]


def _train(engine: Any) -> None:
    tokens = torch.arange(2 * _WIDTH).reshape(2, _WIDTH) % _WIDTH
    # fp16 would overflow at its first scale, and skip the very steps that are on trial.
    scale = (engine.loss_scale() or engine.initial_dynamic_scale()) if engine.fp16_enabled() else 1
    for _ in range(2 * engine.gradient_accumulation_steps()):
        engine.backward(engine(tokens).float().square().mean() / scale)
        engine.step()
