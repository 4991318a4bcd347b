"""Under each real launcher, ranks get their own device and oneCCL's real library comes up."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.cluster.nodes import CABLE
from tests.rigs.launch import BIN, environment, launch
from tests.rigs.tools import require_program
from tests.rigs.worker import RESULTS_VARIABLE

JOB = Path(__file__).parent / "jobs/join_group.py"


@pytest.fixture
def variables(oneccl):
    own = environment("simulated", devices=4)
    own["PYTHONPATH"] += f"{os.pathsep}{oneccl[1]}"
    return own | {"ZE_AFFINITY_MASK": "2,3"}


@pytest.fixture
def join(nodes, oneccl, variables, tmp_path):
    """Runs the job from the first node, and returns each rank's result."""

    def run(*launcher, env):
        environ = variables | {RESULTS_VARIABLE: str(tmp_path)} | env
        nodes[0].run(*launcher, JOB, oneccl[0], env=environ)
        return [json.loads(path.read_text()) for path in sorted(tmp_path.glob("rank*.json"))]

    return run


def assert_two_ranks_on_one_node(results):
    assert [result["card"] for result in results] == [2, 3]
    for local_rank, result in enumerate(results):
        assert (result["backend"], result["sum"]) == ("xccl", 3)
        assert f"local_proc_idx: {local_rank}, local_proc_count: 2" in result["oneccl"]
        assert "sum=3" in result["oneccl"]


@pytest.mark.slow
def test_deepspeed_stays_inside_the_mask_and_sets_the_device_first(oneccl, variables):
    run = launch(
        JOB, "--deepspeed", oneccl[0], device="simulated", launcher="deepspeed", env=variables
    )
    assert_two_ranks_on_one_node(run.results)
    assert [result["device_before_group"] for result in run.results] == [0, 1]
    assert [result["device_count"] for result in run.results] == [2, 2]


def test_torchrun_without_deepspeed(oneccl, variables):
    variables["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    run = launch(JOB, oneccl[0], device="simulated", launcher="torchrun", env=variables)
    assert run.output.count("ds_xpu: expandable_segments:True in PYTORCH_ALLOC_CONF") == 1
    assert_two_ranks_on_one_node(run.results)
    assert not any(result["imported_deepspeed"] for result in run.results)


@pytest.mark.cluster
def test_mpirun_without_deepspeed(join):
    mpirun = require_program("mpirun", "mpich")
    assert_two_ranks_on_one_node(join(mpirun, "-n", 2, sys.executable, env={}))


@pytest.mark.cluster
def test_srun_without_deepspeed(join, slurm):
    assert_two_ranks_on_one_node(join("srun", "--nodes=1", "--ntasks=2", sys.executable, env=slurm))


@pytest.mark.cluster
def test_torchrun_under_srun_is_not_mistaken_for_a_rank(join, slurm):
    torchrun = [BIN / "torchrun", "--nnodes=2", "--nproc_per_node=2", "--rdzv_backend=c10d"]
    site = {"GLOO_SOCKET_IFNAME": CABLE, "FI_PROVIDER": "tcp"}
    results = join("srun", "--nodes=2", *torchrun, "--rdzv_endpoint=node1", env=slurm | site)

    assert [(result["host"], result["card"]) for result in results] == [
        ("node1", 2),
        ("node1", 3),
        ("node2", 2),
        ("node2", 3),
    ]
    for rank, result in enumerate(results):
        assert f"local_proc_idx: {rank % 2}, local_proc_count: 2" in result["oneccl"]
        assert "sum=10" in result["oneccl"]
