import os
from pathlib import Path

import pytest

from ds_xpu.hardware import pci
from ds_xpu.hardware.masks import HIERARCHY, MASK
from ds_xpu.launch import binding
from tests.cluster import sysfs
from tests.rigs.launch import launch

JOB = Path(__file__).parent / "jobs/bound_rank.py"
SOCKETS = [pci.parse_cpu_list("0-3,8-11"), pci.parse_cpu_list("4-7,12-15")]


@pytest.fixture
def shares(tmp_path):
    """On two sockets of four cores, where CPUs n and n + 8 are one core."""
    for cpu in range(16):
        topology = tmp_path / f"devices/system/cpu/cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")

    def divide(sockets, allowed):
        near = [SOCKETS[socket] for socket in sockets]
        cpus = pci.parse_cpu_list(allowed)
        return [sorted(binding.share(near, rank, cpus, tmp_path)) for rank in range(len(near))]

    return divide


def test_ranks_split_the_cores_next_to_their_gpu(shares):
    assert shares([0, 0, 1], "0-15") == [[0, 1, 8, 9], [2, 3, 10, 11], sorted(SOCKETS[1])]


def test_shares_stay_inside_the_schedulers_set(shares):
    assert shares([0, 0, 1, 1], "2-5") == [[2], [3], [4], [5]]
    assert shares([1, 1], "0-1") == [[0], [1]]


def test_more_ranks_than_cores_double_up(shares):
    assert shares([0, 0, 0, 0], "0-1") == [[0], [0], [1], [1]]


@pytest.mark.parametrize(
    ("variables", "sockets"),
    [
        ({}, [0, 0, 1, 1]),
        ({MASK: "1,2"}, [0, 1]),
        ({MASK: "1.0,1.1", HIERARCHY: "COMPOSITE"}, [1]),
    ],
)
def test_devices_are_traced_to_their_cards(tmp_path, environ, variables, sockets):
    sysfs.add_device(tmp_path, "0000:18:00.0", sysfs.MAX_1550, cpus="0-3,8-11")
    sysfs.add_device(tmp_path, "0001:18:00.0", sysfs.MAX_1550, cpus="4-7,12-15")
    environ.update(variables)
    assert binding.cpus_near_xpus(pci.intel_gpus(tmp_path)) == [SOCKETS[n] for n in sockets]


@pytest.mark.slow
def test_each_rank_is_bound_next_to_its_own_card(tmp_path):
    allowed = sorted(os.sched_getaffinity(0))
    crossed = [allowed[-1], allowed[0]]
    for bus, cpu in enumerate(crossed, start=3):
        sysfs.add_device(tmp_path, f"0000:0{bus}:00.0", sysfs.MAX_1100, cpus=cpu)
    run = launch(JOB, tmp_path, device="simulated", env={"DS_XPU_BIND_CPUS": "1"})
    assert run.results == [
        {"cpus": [cpu], "earlier_thread": [cpu], "threads": 1, "oneccl_cpus": f"{cpu},{cpu}"}
        for cpu in crossed
    ]


@pytest.mark.slow
def test_a_rank_whose_card_cannot_be_found_says_so_and_stays_unbound(tmp_path):
    run = launch(JOB, tmp_path, device="simulated", ranks=1, env={"DS_XPU_BIND_CPUS": "1"})
    assert run.results[0]["cpus"] == sorted(os.sched_getaffinity(0))
    assert run.output.count("rank 0 stays unbound") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("tasks_here", "tries"), [(2, True), (1, False)])
def test_a_task_that_may_be_a_launcher_does_not_bind_itself(tmp_path, tasks_here, tries):
    script = tmp_path / "start_xpu.py"
    script.write_text(
        "import torch, ds_xpu.launch.binding as binding\n"
        "binding.reachable_gpus = list\n"
        "torch.xpu.init()\n"
    )
    mpi = {"PMI_RANK": "0", "PMI_SIZE": "4", "MPI_LOCALRANKID": "0"}
    mpi |= {"MPI_LOCALNRANKS": str(tasks_here), "DS_XPU_BIND_CPUS": "1"}
    run = launch(script, device="simulated", launcher="python", env=mpi)
    assert ("stays unbound" in run.output) == tries


@pytest.mark.slow
def test_host_ranks_are_bound_to_shares_of_the_allowed_cpus():
    first, second = (rank["cpus"] for rank in launch(JOB, env={"DS_XPU_BIND_CPUS": "1"}).results)
    assert sorted(first + second) == sorted(os.sched_getaffinity(0))
