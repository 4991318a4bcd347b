"""Two hosts on one machine, each with its own network, host name and processes.

They are joined by a cable and to nothing else, and share the file system as a cluster's nodes do.
"""

import os
import subprocess
import time
from contextlib import ExitStack, contextmanager

import psutil

from tests.rigs.tools import missing, require_program

ADDRESSES = {"node1": "10.77.0.1", "node2": "10.77.0.2"}
CABLE = "cable"

# Process 1 of the node. When its input closes it exits, and the kernel ends all the others.
_INIT = """
hostname "$1"; mount --bind "$2" /etc/hosts; mount -t tmpfs none /run; mkdir /run/sshd
ip link set lo up; echo ready; read -r
"""


class Node:
    def __init__(self, name, init):
        self.name = name
        self.init = init

    def command(self, *words, cwd="/"):
        namespaces = ["--net", "--uts", "--mount", "--pid"]
        return ["nsenter", f"--target={self.init.pid}", *namespaces, f"--wdns={cwd}"] + [
            str(word) for word in words
        ]

    def run(self, *words, cwd="/", timeout=600, **options):
        """Returns the output of a command that must succeed."""
        done = subprocess.run(
            self.command(*words, cwd=cwd),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
            **options,
        )
        assert done.returncode == 0, done.stdout[-8000:]
        return done.stdout

    def processes(self):
        network = os.readlink(f"/proc/{self.init.pid}/ns/net")
        return [process for process in psutil.process_iter() if _network_of(process) == network]


def _network_of(process):
    try:
        return os.readlink(f"/proc/{process.pid}/ns/net")
    except OSError:
        return None


@contextmanager
def _node(name, hosts):
    namespaces = ["--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc"]
    command = ["unshare", *namespaces, "bash", "-ec", _INIT, "init", name, hosts]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            missing("this machine does not allow namespaces")
        yield Node(name, psutil.Process(holder.pid).children()[0])


@contextmanager
def two_nodes(folder):
    if os.geteuid():
        missing("making network namespaces needs root")
    require_program("ip", "iproute2")
    hosts = folder / "hosts"
    lines = [f"{address} {name}\n" for name, address in ADDRESSES.items()]
    hosts.write_text("".join(["127.0.0.1 localhost\n", *lines]))
    with ExitStack() as stack:
        nodes = [stack.enter_context(_node(name, hosts)) for name in ADDRESSES]
        near, far = (["name", CABLE, "netns", str(node.init.pid)] for node in nodes)
        subprocess.run(["ip", "link", "add", *near, "type", "veth", "peer", *far], check=True)
        for node in nodes:
            node.run("ip", "address", "add", f"{ADDRESSES[node.name]}/24", "dev", CABLE)
            node.run("ip", "link", "set", CABLE, "up")
        yield nodes


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()) and time.monotonic() < deadline:
        time.sleep(0.25)
    return outcome
