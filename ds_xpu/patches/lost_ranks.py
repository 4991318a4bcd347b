"""A supervisor in DeepSpeed's launcher and in torchrun. Slurm and MPI have their own."""

import atexit
import subprocess
import sys
from functools import wraps
from typing import Any

from ds_xpu import activation
from ds_xpu.patches import TESTED_DEEPSPEED, Patch, swapped

_REASON = "When a rank dies, those on other nodes wait in oneCCL for ever."
_SWITCH = "DS_XPU_WATCH_RANKS"
_TORCH_RANKS = "torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler"


def _supervise_deepspeed() -> None:
    # The launcher runs as `python -m`, so it is not yet loaded, and never is under its own name.
    if sys.argv[0] != "-m" or sys.orig_argv[-len(sys.argv)] != "deepspeed.launcher.launch":
        return
    from ds_xpu.launch.supervisor import Supervisor

    supervisor = Supervisor("CROSS_RANK", "CROSS_SIZE")
    subprocess.Popen = supervisor.popen_class()  # type: ignore[misc, assignment]
    atexit.register(supervisor.finish)


def _supervise_torchrun() -> None:
    api: Any = sys.modules["torch.distributed.launcher.api"]
    stock_launch = api.launch_agent

    @wraps(stock_launch)
    def launch_agent(config: Any, *args: Any, **kwargs: Any) -> Any:
        elastic = config.max_restarts or config.min_nodes != config.max_nodes
        if elastic or not activation.choose().kind:  # an elastic job outlives its ranks
            return stock_launch(config, *args, **kwargs)
        from ds_xpu.launch.supervisor import Supervisor

        supervisor = Supervisor("GROUP_RANK", "GROUP_WORLD_SIZE")
        try:
            with swapped(sys.modules[_TORCH_RANKS], "Popen", supervisor.popen_class()):
                return stock_launch(config, *args, **kwargs)
        finally:
            supervisor.finish()

    api.launch_agent = launch_agent


DEEPSPEED = Patch(
    name="deepspeed_lost_ranks",
    reason=_REASON,
    tested=TESTED_DEEPSPEED,
    replaces={"deepspeed.launcher.launch:main": "7c7302852b6a"},  # the Popen in it
    apply=_supervise_deepspeed,
    switch=_SWITCH,
)
TORCHRUN = Patch(
    name="torchrun_lost_ranks",
    reason=_REASON,
    tested="torch 2.13.0",
    replaces={"torch.distributed.launcher.api:launch_agent": "83749f3bdf88"},
    relies_on={
        f"{_TORCH_RANKS}:SubprocessHandler": "f6bc40f7ee6e",
        "torch.distributed.elastic.multiprocessing.api:SubprocessContext._poll": "bfd723226a48",
    },
    apply=_supervise_torchrun,
    after="torch.distributed.launcher.api",
    switch=_SWITCH,
)
