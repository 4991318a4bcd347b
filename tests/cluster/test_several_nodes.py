"""ZeRO-3 on two hosts. One job is killed under pdsh; the example scripts resume its checkpoint."""

import json
import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.cluster.nodes import CABLE, wait_until
from tests.cluster.services import NODE2_MASK
from tests.rigs.launch import BIN, environment
from tests.rigs.tools import REPO, require_program

pytestmark = pytest.mark.cluster

JOB = Path(__file__).parent / "jobs/train_until_killed.py"
SMALL = ["--layers=1", "--width=64", "--context=16", "--log_every=1"]
SHARED = {
    "CCL_WORKER_AFFINITY": "0,1",
    "CCL_ATL_TRANSPORT": "mpi",
    "FI_PROVIDER": "tcp;ofi_rxm",
    "I_MPI_DEBUG": "5",
    "DS_XPU_HOST_DEVICES": "4",
    "DS_XPU_FUSED_STEP": "on",
    "ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE",
}
HEAD_ONLY = {"ZE_AFFINITY_MASK": "2,3", "CCL_LOCAL_RANK": "7", "CCL_LOCAL_SIZE": "8"}


@pytest.fixture(scope="module")
def variables(ssh):
    own = environment("host", devices=4)
    return own | {"PATH": f"{ssh}{os.pathsep}{own['PATH']}", "GLOO_SOCKET_IFNAME": CABLE}


def job_processes(nodes):
    return [
        process
        for node in nodes
        for process in node.processes()
        if process.name().startswith(("python", "deepspeed", "pdsh", "pt_"))
    ]


@pytest.fixture(scope="module")
def killed(nodes, variables, tmp_path_factory):
    require_program("pdsh", "pdsh")
    folder = tmp_path_factory.mktemp("job")
    log = folder / "log"
    command = [BIN / "deepspeed", f"--hostfile={REPO}/hostfile.example", "--num_gpus=1", JOB]
    command += [f"--deepspeed_config={REPO}/examples/configs/zero3.json", *SMALL]
    with log.open("w") as output:
        runner = subprocess.Popen(
            nodes[0].command(*command, cwd=folder),
            env=variables | SHARED | HEAD_ONLY,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    wait_until(lambda: runner.poll() is not None or "step 5/1000003" in log.read_text(), 600)
    assert "step 5/1000003" in log.read_text(), log.read_text()[-8000:]

    (victim,) = [each for each in job_processes(nodes[1:]) if "--local_rank=0" in each.cmdline()]
    victim.kill()
    return SimpleNamespace(
        returncode=runner.wait(timeout=60),
        survivors=job_processes(nodes),
        ranks=[json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)],
        checkpoint=folder / "checkpoints/zero3",
    )


def test_pdsh_trains_on_both_hosts(killed):
    assert [rank["host"] for rank in killed.ranks] == ["node1", "node2"]
    first, second = (rank["losses"] for rank in killed.ranks)
    assert first == second
    assert first[-1] < first[0]


def test_shared_variables_arrive(killed):
    for rank in killed.ranks:
        assert {name: rank["environ"].get(name) for name in SHARED} == SHARED


def test_each_node_keeps_its_own_mask_and_ranks(killed):
    environs = [rank["environ"] for rank in killed.ranks]
    assert [environ["ZE_AFFINITY_MASK"] for environ in environs] == ["0", NODE2_MASK[0]]
    for environ in environs:
        assert (environ["CCL_LOCAL_RANK"], environ["CCL_LOCAL_SIZE"]) == ("0", "1")
        assert "CCL_KVS_IFACE" not in environ


def test_a_killed_rank_ends_the_whole_job(killed):
    assert killed.returncode != 0
    assert killed.survivors == []


@pytest.fixture
def resume_options(killed, tmp_path):
    checkpoint = shutil.copytree(killed.checkpoint, tmp_path / "checkpoint")
    return [f"--checkpoint_dir={checkpoint}", "--steps=3", *SMALL]


def assert_resumed_to_the_same_loss(output, killed):
    losses = re.findall(r"step [456]/6  loss (\S+)", output)
    assert losses == [f"{loss:.4f}" for loss in killed.ranks[0]["losses"][3:]], output


def test_the_slurm_example_resumes(nodes, variables, slurm, killed, resume_options, tmp_path):
    log = tmp_path / "log"
    sbatch = ["sbatch", "--wait", "--ntasks-per-node=1", f"--output={log}"]
    script = "examples/cluster/slurm.sh"
    nodes[0].run(*sbatch, script, *resume_options, cwd=REPO, env=variables | slurm)
    assert_resumed_to_the_same_loss(log.read_text(), killed)


def test_the_pbs_example_resumes_under_mpiexec(nodes, variables, killed, resume_options, tmp_path):
    require_program("mpiexec", "mpich")
    nodefile = tmp_path / "nodefile"
    nodefile.write_text("node1\nnode1\nnode2\nnode2\n")
    pbs = {"PBS_O_WORKDIR": str(REPO), "PBS_NODEFILE": str(nodefile), "RANKS_PER_NODE": "1"}
    # Otherwise MPICH starts /usr/bin/ssh, which lacks the test's key.
    pbs["HYDRA_LAUNCHER_EXEC"] = shutil.which("ssh", path=variables["PATH"])
    output = nodes[0].run(REPO / "examples/cluster/pbs.sh", *resume_options, env=variables | pbs)
    assert_resumed_to_the_same_loss(output, killed)


ON_BOTH = [BIN / "deepspeed", f"--hostfile={REPO}/hostfile.example", "--num_gpus=1"]


@pytest.mark.parametrize("status", [0, 3])
def test_mpich_passes_a_ranks_failure_on(nodes, variables, tmp_path, status):
    require_program("mpirun", "mpich")
    (tmp_path / "hosts").write_text("node1 slots=1\nnode2 slots=1\n")
    (tmp_path / "rank.py").write_text(f"import os; exit({status} * int(os.environ['RANK']))")
    command = [BIN / "deepspeed", "--hostfile=hosts", "--launcher=mpich", "rank.py"]
    ssh = {"HYDRA_LAUNCHER_EXEC": shutil.which("ssh", path=variables["PATH"])}
    done = subprocess.run(nodes[0].command(*command, cwd=tmp_path), env=variables | ssh)
    assert bool(done.returncode) == bool(status)


def test_sigterm_under_pdsh_spares_another_job(nodes, variables, tmp_path):
    (tmp_path / "rank.py").write_text("import time; time.sleep(600)")

    def ranks(name):
        found = []
        for process in job_processes(nodes):
            with suppress(psutil.NoSuchProcess):
                found += [process] * (process.cmdline()[-2:] == ["--local_rank=0", name])
        return found

    jobs = [
        psutil.Popen(
            nodes[0].command(*ON_BOTH, f"--master_port={port}", "rank.py", name, cwd=tmp_path),
            env=variables,
            stdin=subprocess.DEVNULL,
        )
        for port, name in ((2950, "ours"), (29501, "theirs"))
    ]

    def stop(job):
        family = (job, *job.children(recursive=True))
        next(each for each in family if each.name() == "deepspeed").terminate()
        job.wait(60)

    try:
        assert wait_until(lambda: len(ranks("ours") + ranks("theirs")) == 4, 300)
        stop(jobs[0])
        assert wait_until(lambda: not ranks("ours"), 60)
        assert len(ranks("theirs")) == 2
    finally:
        stop(jobs[1])
