"""A supervisor in DeepSpeed's launcher and in torchrun. Slurm and MPI have their own."""

import atexit
import subprocess
import sys
from functools import wraps
from typing import Any

from ds_xpu import activation, notices
from ds_xpu.patches import Patch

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
        from unittest.mock import patch

        from ds_xpu.launch.supervisor import Supervisor

        supervisor = Supervisor("GROUP_RANK", "GROUP_WORLD_SIZE")
        try:
            with patch.object(sys.modules[_TORCH_RANKS], "Popen", supervisor.popen_class()):
                result = stock_launch(config, *args, **kwargs)
        finally:
            supervisor.finish()
        if not supervisor.has_ranks():
            notices.warn("this torchrun started its ranks in a new way, so none was supervised.")
        return result

    api.launch_agent = launch_agent


DEEPSPEED = Patch(
    name="deepspeed_lost_ranks",
    reason=_REASON,
    replaces=("subprocess:Popen",),  # in the launcher's process alone
    apply=_supervise_deepspeed,
    switch=_SWITCH,
)
TORCHRUN = Patch(
    name="torchrun_lost_ranks",
    reason=_REASON,
    replaces=("torch.distributed.launcher.api:launch_agent", f"{_TORCH_RANKS}:Popen"),
    apply=_supervise_torchrun,
    after="torch.distributed.launcher.api",
    switch=_SWITCH,
)
