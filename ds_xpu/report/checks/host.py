"""The CPU and its memory, on which offload and the GPU driver draw."""

import os

import psutil

from ds_xpu.commands.findings import Check, count, fix, gib
from ds_xpu.report.checks.pci import NO_PEER_ACCESS, peer_access_is_off, visible_arc_cards
from ds_xpu.report.machine import Machine

_VECTOR_UNITS = {"avx2": "AVX2", "avx512f": "AVX-512", "amx_bf16": "AMX"}


def cpu(machine: Machine) -> Check:
    outcome = machine.probe("cpu")
    if outcome.problem:
        advice = fix(
            "DeepSpeed's offload ops ask py-cpuinfo too. Try it alone:", "python -m cpuinfo"
        )
        return Check("host.cpu", "warn", outcome.problem, advice)
    numa_nodes = len(list(machine.root.glob("sys/devices/system/node/node[0-9]*"))) or 1
    details = [
        f"{len(os.sched_getaffinity(0))} of {count(psutil.cpu_count() or 1, 'thread')} allowed",
        count(numa_nodes, "NUMA node"),
        *(name for flag, name in _VECTOR_UNITS.items() if flag in outcome.facts["flags"]),
    ]
    return Check("host.cpu", "ok", f"{outcome.facts['name']}: {', '.join(details)}")


def memory(machine: Machine) -> Check:
    addresses = {gpu.address for gpu in visible_arc_cards(machine)}
    vram = sum(d["memory"] for d in machine.masked_devices if d["address"] in addresses)
    if len(addresses) < 2 or machine.ram > vram or peer_access_is_off():
        return Check("host.memory", "ok", f"{gib(machine.ram)} of RAM")
    return Check(
        "host.memory",
        "warn",
        f"{gib(machine.ram)} of RAM is less than the cards' {gib(vram)}. With several cards "
        "visible, the driver can take as much RAM as they have in use.",
        fix("If you meet OUT_OF_RESOURCES, add RAM, avoid offload, or:", NO_PEER_ACCESS),
    )


def pidfd(machine: Machine) -> Check:
    if len(machine.usable(machine.masked_devices)) < 2:
        return Check("host.pidfd", "skip", "Needed only for collectives between devices.")
    outcome = machine.probe("pidfd")
    number = outcome.facts.get("errno")
    if number == 0:
        return Check("host.pidfd", "ok", "Ranks can pass each other GPU memory by pidfd.")
    if machine.in_container:
        advice = fix("Add this to docker run:", "--cap-add SYS_PTRACE")
    else:
        advice = "It needs Linux 5.6 or later, and no seccomp filter against pidfd_getfd."
    reason = os.strerror(number) if number else outcome.problem
    summary = f"pidfd_getfd does not work ({reason}), and oneCCL's fallback for it can hang."
    return Check("host.pidfd", "warn", summary, advice)
