"""sshd and Slurm, with keys and settings of their own. They end when their nodes do."""

import os
import shlex
import subprocess

from tests.cluster.nodes import wait_until
from tests.rigs.tools import require_program

NODE2_MASK = "1,3"


def start_ssh(nodes, folder):
    """Returns a folder for PATH, whose `ssh` reaches these nodes and leaves ~/.ssh alone."""
    sshd = require_program("sshd", "openssh-server")
    ssh = require_program("ssh", "openssh-client")
    key = folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    for node in nodes:
        # As a site's profile would.
        mask = f"ZE_AFFINITY_MASK={NODE2_MASK}" if node.name == "node2" else ""
        settings = folder / f"sshd_{node.name}"
        settings.write_text(
            f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\n"
            f"PasswordAuthentication no\nSetEnv OMP_NUM_THREADS=1 HOME={folder} {mask}\n"
        )
        node.run(sshd, "-f", settings)

    (folder / "known_hosts").write_text(f"* {key.with_suffix('.pub').read_text()}")
    client = folder / "ssh_config"
    client.write_text(f"IdentityFile {key}\nUserKnownHostsFile {folder}/known_hosts\n")
    wrapper = folder / "bin/ssh"
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join([ssh, "-F", str(client)])} "$@"\n')
    wrapper.chmod(0o755)
    return wrapper.parent


def start_slurm(nodes, folder):
    """Returns the variables that point Slurm's commands at this cluster."""
    for program, package in ("munged", "munge"), ("slurmd", "slurmd"), ("srun", "slurm-client"):
        require_program(program, package)
    require_program("slurmctld", "slurmctld")
    key = folder / "munge.key"
    key.write_bytes(os.urandom(64))
    key.chmod(0o600)
    settings = folder / "slurm.conf"
    settings.write_text(f"""
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
NodeName=node[1-2] CPUs=2
PartitionName=all Nodes=ALL Default=YES
""")
    variables = {"SLURM_CONF": str(settings)}
    environ = os.environ | variables
    files = [f"--{name}=/run/munge.{name}" for name in ("socket", "pid-file", "seed-file")]
    for node in nodes:
        node.run("munged", "--force", f"--key-file={key}", "--log-file=/run/munge.log", *files)
    nodes[0].run("slurmctld", env=environ)
    for node in nodes:
        node.run("slurmd", env=environ)

    def all_idle():
        return nodes[0].run("sinfo", "--noheader", "--format=%D %t", env=environ) == "2 idle\n"

    assert wait_until(all_idle, 60), [log.read_text() for log in folder.glob("*.log")]
    return variables
