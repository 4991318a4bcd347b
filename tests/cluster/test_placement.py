"""Launchers that do not run here, by their documented variables, and launchers inside launchers."""

import pytest

from ds_xpu.launch.placement import Placement, find_placement, rendezvous_variables


def variables(text):
    return dict(pair.split("=") for pair in text.split())


SRUN = variables(
    "SLURM_PROCID=7 SLURM_STEP_NUM_TASKS=9 SLURM_LOCALID=1 SLURM_NODEID=3 SLURM_JOB_ID=5 "
    "SLURM_STEP_ID=0 SLURM_STEP_TASKS_PER_NODE=2(x3),3 SLURM_STEP_NODELIST=gpu[07-09,12]"
)
OPEN_MPI = variables(
    "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=4"
)
PALS = variables("PALS_RANKID=13 WORLD_SIZE=24 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=12")
RANK_1_OF_4 = variables("RANK=1 WORLD_SIZE=4 LOCAL_RANK=1")


@pytest.mark.parametrize(
    ("environ", "placement"),
    [
        ({}, None),
        (variables("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_NTASKS=8"), None),
        (RANK_1_OF_4 | {"LOCAL_RANK": "-1"}, None),
        (SRUN, Placement("slurm", 7, 9, 1, 3, 3)),
        (SRUN | OPEN_MPI, Placement("openmpi", 5, 8, 1, 4, 1)),
        (PALS, Placement("pals", 13, 24, 1, 12, 1)),
        (SRUN | RANK_1_OF_4, Placement("torch", 1, 4, 1, None)),
        (
            SRUN | RANK_1_OF_4 | variables("LOCAL_SIZE=2 LOCAL_WORLD_SIZE=8"),
            Placement("torch", 1, 4, 1, 2),
        ),
        (
            RANK_1_OF_4 | variables("LOCAL_SIZE=8 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=x"),
            Placement("torch", 1, 4, 1, 2),
        ),
    ],
)
def test_the_innermost_launcher_places_the_rank(environ, placement):
    assert find_placement(environ) == placement


@pytest.mark.parametrize(
    ("nodelist", "host"),
    [("gpu[07-09,12]", "gpu07"), ("a,b[1-2]", "a"), ("r[2,4]n[01-16]-ib,x", "r2n01-ib")],
)
def test_slurm_ranks_meet_on_the_first_node(nodelist, host):
    environ = SRUN | {"SLURM_STEP_NODELIST": nodelist}
    assert rendezvous_variables(find_placement(environ), environ)["MASTER_ADDR"] == host


def test_steps_that_share_a_node_get_different_ports():
    others = [{}, {"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "6"}]
    ports = {rendezvous_variables(find_placement(SRUN), SRUN | o)["MASTER_PORT"] for o in others}
    assert len(ports) == len(others)


def test_an_inner_launcher_keeps_its_meeting_place_and_names_its_node():
    environ = SRUN | RANK_1_OF_4 | variables("MASTER_ADDR=gpu07 MASTER_PORT=29500 CROSS_RANK=1")
    expected = variables("MASTER_ADDR=gpu07 MASTER_PORT=29500 GROUP_RANK=1")
    assert expected.items() <= rendezvous_variables(find_placement(environ), environ).items()


def test_a_task_that_declares_itself_a_job_of_one_meets_nobody():
    environ = SRUN | variables("RANK=0 WORLD_SIZE=1")
    expected = variables("WORLD_SIZE=1 LOCAL_RANK=1 MASTER_ADDR=127.0.0.1")
    assert expected.items() <= rendezvous_variables(find_placement(environ), environ).items()


def test_no_address_is_guessed_for_mpi_across_nodes():
    assert "MASTER_ADDR" not in rendezvous_variables(find_placement(OPEN_MPI), OPEN_MPI)


def test_a_malformed_number_is_named():
    with pytest.raises(ValueError, match="WORLD_SIZE='four'"):
        find_placement(RANK_1_OF_4 | {"WORLD_SIZE": "four"})
