import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rigs.launch import BIN, LOOPBACK, environment, free_port
from tests.rigs.worker import RESULTS_VARIABLE

JOB = Path(__file__).parent / "jobs/listening.py"
STORES = """
import json, os, sys, psutil, torch.distributed as dist

def address(variables):
    before = dict(os.environ)
    os.environ.update(variables)
    store, _, _ = next(dist.rendezvous("env://"))
    again, _, _ = next(dist.rendezvous("env://"))  # shares the server, as in stock torch
    store.set("key", "value")
    assert again.get("key") == b"value"
    sockets = psutil.Process().net_connections("tcp")
    (found,) = [s.laddr.ip for s in sockets if s.status == "LISTEN" and s.laddr.port == store.port]
    os.environ.clear()
    os.environ.update(before)
    return found

print(json.dumps([address(variables) for variables in json.loads(sys.argv[1])]))
"""


def test_a_store_is_confined_only_when_the_whole_job_is_here():
    job = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": LOOPBACK}
    cases = [{}, {"MASTER_ADDR": "localhost"}, {"MASTER_ADDR": "a-name-of-this-host.invalid"}]
    cases = [job | case | {"MASTER_PORT": str(free_port())} for case in cases]
    command = [sys.executable, "-c", STORES, json.dumps(cases)]
    assert json.loads(subprocess.check_output(command, env=environment("host"))) == [LOOPBACK] * 3


@pytest.mark.parametrize(
    ("local_size", "host", "world_size", "confined"),
    [
        (4, LOOPBACK, 4, True),
        (2, "localhost", 4, False),
        (4, "other", 4, False),
        (4, LOOPBACK, 5, False),
    ],
)
def test_a_store_that_other_nodes_may_need_stays_open(
    environ, local_size, host, world_size, confined
):
    from ds_xpu.patches.loopback import _is_on_this_node

    environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="4", LOCAL_SIZE=str(local_size))
    assert _is_on_this_node(host, world_size) == confined


@pytest.mark.slow
@pytest.mark.parametrize(
    "option", ["--standalone", f"--master_port={free_port()}"], ids=["c10d", "static"]
)
def test_torchrun_and_its_ranks_listen_on_loopback_alone(option, tmp_path):
    variables = environment("host") | {RESULTS_VARIABLE: str(tmp_path)}
    subprocess.run([BIN / "torchrun", "--nproc_per_node=2", option, JOB], env=variables, check=True)
    for rank in 0, 1:
        listening = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert len(listening) >= 2  # a store and gloo
        assert set(listening.values()) == {LOOPBACK}


def test_a_torch_that_makes_its_store_in_another_way_is_refused():
    # As if `_create_c10d_store` no longer looked TCPStore up in its own module.
    script = (
        "import sys, torch.distributed as dist;"
        "sys.modules['torch.distributed.rendezvous'].TCPStore = dist.TCPStore;"
        "next(dist.rendezvous('env://'))"
    )
    job = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": LOOPBACK}
    variables = environment("host") | job | {"MASTER_PORT": str(free_port())}
    run = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True)
    assert run.returncode and b"is open to the network" in run.stderr
