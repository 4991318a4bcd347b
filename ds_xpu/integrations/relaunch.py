"""Restarts a plain `python train.py` with one process for each device."""

import os
import sys
import uuid
import warnings

from ds_xpu.integrations.devices import device_count
from ds_xpu.launch.rank import current_placement

# Neither Lightning's own launcher nor `accelerate launch` with one process sets RANK.
_LAUNCHER_VARIABLES = ("LOCAL_RANK", "ACCELERATE_DYNAMO_BACKEND")


def use_all_devices() -> None:
    """Run this script again under torchrun, once for each device, and exit with its status.

    Returns at once under a launcher, or with fewer than two devices.
    """
    if _under_a_launcher() or (devices := device_count()) < 2:
        return
    if _is_interactive():
        warnings.warn(
            "ds_xpu.use_all_devices() cannot restart a notebook or an interactive session, so "
            f"this one uses 1 of {devices} devices. Save the code as train.py and run "
            "`python train.py`, or `!python train.py` in a cell.",
            RuntimeWarning,
            stacklevel=2,
        )
        return
    print(f"ds_xpu: restarting {sys.argv[0]} on {devices} devices", file=sys.stderr, flush=True)
    sys.exit(_run_ranks(devices))


def _under_a_launcher() -> bool:
    # A scheduler's only task has all of the job's devices, and nothing else would use them.
    placement = current_placement()
    one_of_many = placement is not None and placement.world_size > 1
    return one_of_many or any(name in os.environ for name in _LAUNCHER_VARIABLES)


def _is_interactive() -> bool:
    ipython = sys.modules.get("IPython")
    in_ipython = ipython is not None and ipython.get_ipython() is not None
    reads_stdin = sys.argv[0] in ("", "-")
    return in_ipython or reads_stdin or bool(sys.flags.interactive)


def _run_ranks(count: int) -> int:
    """Calls torchrun's API, as its command turns every failure into status 1."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // count)))
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=count,
        max_restarts=0,
        run_id=str(uuid.uuid4()),
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
    )
    # torchrun reads each argument as a string.Template.
    arguments = [argument.replace("$", "$$") for argument in sys.orig_argv[1:]]
    try:
        elastic_launch(config, sys.executable)(*arguments)
    except ChildFailedError as error:
        status = error.get_first_failure()[1].exitcode
        return status if status > 0 else 128 - status
    except SignalException as error:
        return 128 + error.sigval
    return 0
