"""Readying a worker: its variables, its device and its cores."""

import os
from functools import cache

from ds_xpu import notices, settings
from ds_xpu.launch import binding, defaults, hazards
from ds_xpu.launch.collectives import transport_variables
from ds_xpu.launch.placement import Placement, find_placement, rendezvous_variables

BIND_CPUS = "DS_XPU_BIND_CPUS"
_NOT_STARTED_BY_MPI = {"CROSS_RANK", "TORCHELASTIC_RUN_ID"}  # deepspeed's and torchrun's


def current_placement() -> Placement | None:
    return find_placement(defaults.given())


def may_be_a_launcher(placement: Placement) -> bool:
    """One task on each node is also how srun and mpirun start `deepspeed` itself."""
    import torch

    return (
        placement.launcher != "torch"
        and placement.local_size == 1
        and not torch.distributed.is_initialized()
    )


def warn_once_per_job(topic: str, message: str) -> None:
    """The runner, the launcher and every worker come through here; children inherit the mark."""
    mark = f"_DS_XPU_WARNED_{topic}"
    placement = current_placement()
    if mark not in os.environ and not (placement and placement.local_rank):
        notices.warn(message)
    os.environ[mark] = "1"


def tell(message: str, once: bool = False, is_warning: bool = True) -> None:
    """What rank 0 says of a running job."""
    import torch

    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        warn = notices.warn_once if once else notices.warn
        (warn if is_warning else notices.inform)(message)


def warn_of_hazards() -> None:
    """Call before an XPU's first collective."""
    import torch

    given = defaults.given()
    for name, without in hazards.for_other_allocators(given):
        if not any(hazards.of_allocator(given)):
            torch._C._accelerator_setAllocatorSettings(without)
            problem = f"expandable_segments:True in {name} is not meant for XPUs, and breaks oneCCL"
            warn_once_per_job(name, f"{problem}, so their allocator goes without it.")
    found = list(hazards.under_any_launcher(given))
    if given.keys() & _NOT_STARTED_BY_MPI and (hazard := hazards.without_mpi(given)):
        found.append(hazard)
    for hazard in found:
        warn_once_per_job(hazard.variables[0], f"{hazard.problem} To do without: {hazard.command}")


def export_variables(placement: Placement) -> None:
    variables = rendezvous_variables(placement, os.environ)
    variables |= transport_variables(placement, defaults.given(), binding.allowed_cpus())
    if settings.host_devices():
        # The threads of Intel's OpenCL CPU device, which would otherwise take every core.
        variables["DPCPP_CPU_NUM_CUS"] = str(_share_threads(placement.local_size or 1))
    defaults.provide(variables)


def on_xpu_start() -> None:
    placement = current_placement()  # again, since the script may have set RANK by now
    if placement and placement.world_size > 1:
        warn_of_hazards()
    # A launcher that bound itself would confine all its workers to the first GPU's cores.
    if placement and not may_be_a_launcher(placement):
        take_xpu(placement)


def take_xpu(placement: Placement) -> None:
    """Make this rank's device the current one, unless the script has picked another."""
    import torch

    if torch.xpu.current_device() == 0 and placement.local_rank < torch.xpu.device_count():
        torch.xpu.set_device(placement.local_rank)
    if settings.flag(BIND_CPUS):
        _bind_near_xpu(placement, torch.xpu.device_count())
    export_variables(placement)


@cache  # a second call would divide the rank's share again
def _bind_near_xpu(placement: Placement, count: int) -> None:
    near = binding.cpus_near_xpus(binding.reachable_gpus())
    if len(near) != count:
        notices.warn(
            f"{BIND_CPUS} is set, but rank {placement.rank} stays unbound: torch sees "
            f"{count} XPU(s) and sysfs accounts for {len(near)}."
        )
        return
    ranks = range(placement.local_size or max(count, placement.least_local_size))
    _bind([near[rank % count] for rank in ranks], placement.local_rank)


def take_host_device(placement: Placement) -> None:
    if settings.flag(BIND_CPUS):
        _bind_host_share(placement)
    export_variables(placement)


@cache
def _bind_host_share(placement: Placement) -> None:
    _bind([binding.allowed_cpus()] * placement.least_local_size, placement.local_rank)


def _bind(near: list[binding.Cpus], index: int) -> None:
    if binding.pinned_by_launcher(len(near)):
        near, index = [near[index]], 0
    cpus = binding.share(near, index, binding.allowed_cpus())
    if near[index] and not cpus & near[index]:
        notices.warn(
            "the CPUs that this rank was given are all far from its GPU. To let ds_xpu "
            "choose, give the job whole nodes and turn the launcher's own binding off."
        )
    binding.bind(cpus)
    _limit_threads(len(cpus))


@cache  # a script may change torch's thread count later, and that must stand
def _share_threads(local_size: int) -> int:
    return _limit_threads(binding.fair_thread_count(local_size))


def _limit_threads(limit: int) -> int:
    import torch

    if "OMP_NUM_THREADS" not in os.environ and limit < torch.get_num_threads():
        torch.set_num_threads(limit)
    return torch.get_num_threads()
