"""Three nodes over loopback, each a bare launcher of shell commands with the real supervisor."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from ds_xpu.launch.lifeline import Node
from tests.cluster.nodes import wait_until
from tests.rigs.launch import LOOPBACK, free_port

LAUNCHER = """
import atexit, json, os, signal, sys, time
from ds_xpu.launch import supervisor

def stop(*_):
    for rank in ranks:
        rank.terminate()
    sys.exit(any([rank.wait() for rank in ranks]))

supervisor.GRACE_SECONDS = 3
watcher = supervisor.Supervisor("NODE", "NODES")
atexit.register(watcher.finish)
Popen, first = watcher.popen_class(), 2 * int(os.environ["NODE"])
ranks = [
    Popen(["sh", "-c", command], env=os.environ | {"RANK": str(rank)})
    for rank, command in enumerate(json.loads(sys.argv[1]), first)
]
signal.signal(signal.SIGTERM, stop)
while (statuses := [rank.poll() for rank in ranks]) != [0, 0]:
    if any(statuses):
        stop()
    time.sleep(0.05)
"""
WAITS = "exec sleep 100"
DEAF = "trap '' TERM; exec sleep 100"


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def start(port):
    def start(number, *commands, nodes=3):
        variables = {"NODE": number, "NODES": nodes, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": port}
        launcher = subprocess.Popen(
            [sys.executable, "-c", LAUNCHER, json.dumps(commands)],
            env={name: str(value) for name, value in variables.items()},
            stderr=subprocess.PIPE,
            text=True,
        )
        cleanup.enter_context(launcher)
        cleanup.callback(launcher.terminate)
        return launcher

    with ExitStack() as cleanup:
        yield start


def ending(launcher):
    output = launcher.communicate(timeout=60)[1]
    return launcher.returncode, output


def lifeline_address(port):
    return LOOPBACK, Node(0, 3, "", LOOPBACK, port).port


def knock(port):
    with socket.socket() as stranger:
        return stranger.connect_ex(lifeline_address(port)) == 0 and stranger.send(b"GET /\n")


@pytest.mark.parametrize("unlucky", [0, 2])
def test_every_node_names_the_rank_that_failed_and_ends(start, unlucky):
    launchers = [start(n, DEAF, "sleep 1; exit 7" if n == unlucky else WAITS) for n in range(3)]
    for status, output in map(ending, launchers):
        assert status == 1
        assert output.startswith(
            f"ds_xpu: rank {2 * unlucky + 1} on {socket.gethostname()} is lost"
        )
        assert output.endswith("it exited with status 7. Ending the job.\n")


def test_a_node_that_starts_after_the_loss_still_hears_of_it(start):
    first = start(0, WAITS, "exit 7", nodes=2)
    assert "rank 1" in first.stderr.readline()
    status, output = ending(start(1, WAITS, WAITS, nodes=2))
    assert status == 1 and "rank 1" in output


def test_neither_nodes_that_finish_first_nor_a_stranger_end_the_others(start, port, tmp_path):
    late = [f"until [ -e {tmp_path}/{name} ]; do sleep 0.1; done" for name in ("a", "b")]
    hub, last = start(0, late[0], "true"), start(2, late[1], "true")
    assert wait_until(lambda: knock(port), 60)
    assert ending(start(1, "sleep 1", "true")) == (0, "")
    for name, launcher in ("a", hub), ("b", last):
        (tmp_path / name).touch()
        assert ending(launcher) == (0, "")


def test_a_port_in_use_is_a_warning_and_the_job_runs(start, port):
    with socket.create_server(lifeline_address(port)):
        status, output = ending(start(0, "sleep 0.5", "true"))
    assert status == 0 and "a dead rank will not end the other nodes" in output
