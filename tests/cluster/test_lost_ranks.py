"""Jobs on two hosts, whose ranks are inside the real oneCCL when something befalls one."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.cluster.nodes import ADDRESSES, CABLE, wait_until
from tests.rigs.launch import BIN, environment
from tests.rigs.tools import REPO

pytestmark = pytest.mark.cluster

JOB = Path(__file__).parent / "jobs/stay_in_oneccl.py"
LIMIT = 60
MASTER = f"--master_addr={ADDRESSES['node1']}"
DEEPSPEED = [BIN / "deepspeed", f"--hostfile={REPO}/hostfile.example", "--num_gpus=1", MASTER]
TORCHRUN = [BIN / "torchrun", "--nnodes=2", "--nproc_per_node=1", MASTER]


class Job:
    def __init__(self, nodes, oneccl, folder):
        self.nodes, self.folder, self.launchers = nodes, folder, []
        self.keep_going = folder / "keep_going"
        self.arguments = [JOB, oneccl[0], folder / "meeting", self.keep_going]
        fabric = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": CABLE, "CCL_KVS_IFACE": CABLE}
        self.variables = environment("host") | fabric

    def start(self, *commands, **variables):
        self.keep_going.touch()
        for node, command in zip(self.nodes, commands, strict=False):
            with (self.folder / node.name).open("w") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                words = node.command(*command, *self.arguments)
                self.launchers.append(
                    psutil.Popen(words, env=self.variables | variables, **streams)
                )
        assert wait_until(lambda: "".join(self.logs()).count("sum=3") == 2, 300), self.logs()

    def logs(self):
        return [(self.folder / node.name).read_text() for node in self.nodes[: len(self.launchers)]]

    def ranks(self):
        found = []
        for process in (each for node in self.nodes for each in node.processes()):
            with suppress(psutil.NoSuchProcess):
                found += [process] if process.name() == "all_reduce" else []
        return found

    def statuses(self):
        """Once the whole job has ended, which must be within the limit."""

        def ended():
            return not self.ranks() and None not in [each.poll() for each in self.launchers]

        assert wait_until(ended, LIMIT), self.logs()
        return [each.returncode for each in self.launchers]


@pytest.fixture
def job(nodes, oneccl, tmp_path):
    job = Job(nodes, oneccl, tmp_path)
    yield job
    for launcher in job.launchers:
        with suppress(psutil.NoSuchProcess):
            for process in [*launcher.children(recursive=True), launcher]:
                process.kill()
    for rank in job.ranks():
        rank.kill()


def test_a_killed_rank_ends_even_a_deaf_one_under_pdsh(job, ssh):
    path = f"{ssh}:{job.variables['PATH']}"
    job.start(DEEPSPEED, PATH=path, DS_XPU_TEST_DEAF="1")
    job.ranks()[1].kill()
    assert job.statuses() != [0]
    for host in ADDRESSES:
        assert f"{host}: ds_xpu: rank 1 on node2 is lost: it got signal 9" in job.logs()[0]


def test_slurm_ends_the_job_and_names_the_rank(job, slurm):
    srun = ["srun", "--nodes=2", "--unbuffered", sys.executable]
    job.start(srun, SLURM_KILL_BAD_EXIT="1", **slurm)
    job.ranks()[1].kill()
    assert job.statuses() != [0]
    assert "node2: task 1: Killed" in job.logs()[0]


def test_mpiexec_ends_the_job_and_names_the_host(job, ssh):
    mpiexec = ["mpiexec", "-hosts", "node1,node2", "-n", "2", sys.executable]
    job.start(mpiexec, HYDRA_LAUNCHER_EXEC=str(ssh / "ssh"))
    job.ranks()[1].kill()
    assert job.statuses() != [0]
    assert "RUNNING AT node2" in job.logs()[0]


def test_a_stalled_job_goes_on_and_a_vanished_node_ends_it_under_torchrun(job, nodes):
    job.start(*([*TORCHRUN, f"--node_rank={number}"] for number in (0, 1)))
    launcher = job.ranks()[1].parent()
    for process in [*job.ranks(), launcher]:
        process.send_signal(signal.SIGSTOP)
    time.sleep(35)  # longer than a silent node is given
    assert len(job.ranks()) == 2 and "lost" not in "".join(job.logs())
    for process in launcher, launcher.parent():  # nsenter stops along with its child
        process.send_signal(signal.SIGCONT)

    nodes[1].run("ip", "link", "set", CABLE, "down")
    try:
        assert all(job.statuses())
    finally:
        nodes[1].run("ip", "link", "set", CABLE, "up")
    assert "ds_xpu: rank 1 on node2 is lost" in job.logs()[0]
    assert "ds_xpu: rank 0 on node1 is lost" in job.logs()[1]


def test_oneccl_listens_on_loopback_alone_and_sigterm_ends_a_one_node_job(job):
    job.variables = environment("host")
    job.start([BIN / "deepspeed", "--num_gpus=2"])
    sockets = job.nodes[0].run("ss", "-Hltnp").splitlines()
    addresses = [line.split()[3] for line in sockets if '"all_reduce"' in line]
    assert {address.rpartition(":")[0] for address in addresses} == {"127.0.0.1"}
    job.ranks()[0].parent().parent().terminate()
    assert job.statuses() == [128 + signal.SIGTERM]


def test_sigterm_to_one_runner_leaves_no_rank_on_either_host(job):
    job.start(*([*DEEPSPEED, "--no_ssh", f"--node_rank={number}"] for number in (0, 1)))
    job.ranks()[0].parent().parent().terminate()
    assert job.statuses() == [128 + signal.SIGTERM, 1]
    assert "ds_xpu: rank 0 on node1 is lost" in job.logs()[1]
