"""Where this process stands in its job, from whichever launcher started it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

_DEFAULT_PORT = 29500
_LOOPBACK = "127.0.0.1"

# Rank, world size, local rank, local size. MPI comes before Slurm, whose variables describe only
# mpirun's helper on each node when both are present.
_MPI_VARIABLES = {
    "openmpi": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    "hydra": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "pals": ("PALS_RANKID", "WORLD_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
}
# A batch script has SLURM_PROCID too, but only srun's tasks have a step.
_SLURM_VARIABLES = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NODEID")
_TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
# Any one of these makes a process a rank of some job.
RANK_VARIABLES = [
    names[0] for names in (_TORCH_VARIABLES, _SLURM_VARIABLES, *_MPI_VARIABLES.values())
]
_MEETING_PLACE = ("MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Placement:
    launcher: str  # "torch" for deepspeed, torchrun and whatever else sets RANK
    rank: int
    world_size: int
    local_rank: int
    local_size: int | None
    node_rank: int | None = None

    @property
    def least_local_size(self) -> int:
        return self.local_size or self.local_rank + 1

    @property
    def single_node(self) -> bool:
        return self.world_size in (1, self.local_size)


def find_placement(environ: Mapping[str, str]) -> Placement | None:
    """None outside a launcher."""
    task = _mpi_task(environ) or _slurm_task(environ)
    of_task = (task.rank, task.world_size, task.local_rank) if task else (None, None, None)
    rank, world_size, local_rank = (
        _number(environ, name, fallback)
        for name, fallback in zip(_TORCH_VARIABLES, of_task, strict=True)
    )
    if task and (rank, world_size, local_rank) == of_task:
        return task
    if rank is None or world_size is None or local_rank is None or local_rank < 0:
        return None

    # Each launcher's own name goes first, since a job script may have exported the other.
    own, other = "LOCAL_SIZE", "LOCAL_WORLD_SIZE"
    if "TORCHELASTIC_RUN_ID" in environ:
        own, other = other, own
    local_size = _number(environ, own) or _number(environ, other)
    if local_size and local_size <= local_rank:  # left over from an outer launcher
        local_size = None
    return Placement("torch", rank, world_size, local_rank, local_size)


def rendezvous_variables(placement: Placement, environ: Mapping[str, str]) -> dict[str, str]:
    """What torchrun and deepspeed would have set, which is all that the frameworks read."""
    values: dict[str, object] = {
        "RANK": placement.rank,
        "WORLD_SIZE": placement.world_size,
        "LOCAL_RANK": placement.local_rank,
        "LOCAL_SIZE": placement.local_size,
        "LOCAL_WORLD_SIZE": placement.local_size,
        "GROUP_RANK": placement.node_rank,
        "MASTER_ADDR": _LOOPBACK if placement.single_node else None,
        "MASTER_PORT": _DEFAULT_PORT,
    }
    if "SLURM_STEP_NODELIST" in environ:
        # Jobs and steps share nodes, so each gets its own port, below the ephemeral range.
        job, step = (_number(environ, name) or 0 for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        values["MASTER_PORT"] = 20000 + (job * 97 + step) % 9000
        if placement.launcher == "slurm" and not placement.single_node:
            values["MASTER_ADDR"] = _first_host(environ["SLURM_STEP_NODELIST"])
    if placement.launcher == "torch":
        # torchrun under srun may set the very value derived for it, which then passes for ours.
        values |= {name: environ[name] for name in _MEETING_PLACE if name in environ}
        values["GROUP_RANK"] = environ.get("CROSS_RANK", environ.get("GROUP_RANK"))
    return {name: str(value) for name, value in values.items() if value is not None}


def _mpi_task(environ: Mapping[str, str]) -> Placement | None:
    for launcher, names in _MPI_VARIABLES.items():
        if numbers := _numbers(environ, names):
            rank, world_size, local_rank, local_size = numbers
            task = Placement(launcher, rank, world_size, local_rank, local_size)
            # MPI does not number the nodes, but the usual filling of one node after another does.
            node_rank, remainder = divmod(rank - local_rank, local_size)
            return task if remainder else replace(task, node_rank=node_rank)
    return None


def _slurm_task(environ: Mapping[str, str]) -> Placement | None:
    numbers = _numbers(environ, _SLURM_VARIABLES)
    if not numbers:
        return None
    rank, world_size, local_rank, node = numbers
    # "2(x3),1" is three nodes with two tasks each, then a node with one.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    local_size = tasks[node] if node < len(tasks) else None
    return Placement("slurm", rank, world_size, local_rank, local_size, node)


def _first_host(nodelist: str) -> str:
    """`gpu[07-09,12],login1` gives `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).partition(",")[0]


def _numbers(environ: Mapping[str, str], names: tuple[str, ...]) -> list[int] | None:
    if not all(environ.get(name) for name in names):
        return None
    return [_number(environ, name) or 0 for name in names]


def _number(environ: Mapping[str, str], name: str, fallback: int | None = None) -> int | None:
    try:
        return int(environ[name]) if environ.get(name) else fallback
    except ValueError:
        raise ValueError(f"{name}={environ[name]!r} is not a whole number.") from None
