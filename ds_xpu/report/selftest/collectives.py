"""An all-reduce across this machine's devices, with a process for each.

The ranks keep every variable that those of `deepspeed` would, so that they fail when those would.
"""

import os
import socket

from ds_xpu.commands.children import Outcome, Probe, run_probes
from ds_xpu.commands.findings import Check, count, fix
from ds_xpu.launch import hazards
from ds_xpu.report.checks.blame import known_fix
from ds_xpu.report.machine import host_devices

_LOOPBACK = "127.0.0.1"


def run_ranks(ranks: int, timeout: float) -> list[Outcome]:
    with socket.socket() as listener:
        listener.bind((_LOOPBACK, 0))
        port = listener.getsockname()[1]
    shared = {
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo"),
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
    }
    probes = {
        rank: Probe("all_reduce", variables={**shared, "RANK": rank, "LOCAL_RANK": rank})
        for rank in map(str, range(ranks))
    }
    return list(run_probes(probes, timeout, interdependent=True).values())


def check_sums(ranks: list[Outcome]) -> Check:
    ring = fix("Try oneCCL's ring algorithm, which is slower:", "export CCL_ALLREDUCE=ring")
    if unfinished := next((rank for rank in ranks if "rows" not in rank.facts), None):
        started = "backend" in unfinished.facts and not host_devices()
        loopback = fix(
            "Keep the ranks on loopback:", "export CCL_KVS_IFACE=lo GLOO_SOCKET_IFNAME=lo"
        )
        advice = _blame_a_setting() or known_fix(unfinished, ring if started else loopback)
        return Check("selftest.all-reduce", "fail", unfinished.problem, advice)
    if wrong := _sizes(ranks, "wrong_sums"):
        return Check("selftest.all-reduce", "fail", f"Sums of {wrong} elements are wrong.", ring)
    summary = (
        f"Sums are right across {count(len(ranks), 'device')}, over {ranks[0].facts['backend']}."
    )
    return Check("selftest.all-reduce", "ok", summary)


def check_sharding(ranks: list[Outcome]) -> Check:
    if any("rows" not in rank.facts for rank in ranks):
        return Check("selftest.sharding", "skip", "Waits on selftest.all-reduce.")
    if wrong := [each for rank in ranks for each in rank.facts["wrong_others"]]:
        advice = _blame_a_setting() or fix(
            "ZeRO needs both. Try oneCCL's plainer algorithms:",
            "export CCL_ENABLE_SYCL_KERNELS=0 CCL_ALLGATHER=ring CCL_REDUCE_SCATTER=ring",
        )
        return Check("selftest.sharding", "fail", f"The {wrong[0]} is wrong.", advice)
    return Check("selftest.sharding", "ok", "All-gather and reduce-scatter are right too.")


def check_averages(ranks: list[Outcome]) -> Check:
    if any("rows" not in rank.facts for rank in ranks):
        return Check("selftest.average", "skip", "Waits on selftest.all-reduce.")
    advice = "DeepSpeed does not use it. In your own code, reduce with SUM and divide."
    if error := next(filter(None, (r.facts.get("average_error", r.problem) for r in ranks)), None):
        return Check("selftest.average", "warn", f"ReduceOp.AVG does not work: {error}", advice)
    if wrong := _sizes(ranks, "wrong_averages"):
        summary = f"ReduceOp.AVG is silently wrong on {wrong} elements."
        return Check("selftest.average", "warn", summary, advice)
    return Check("selftest.average", "ok", "ReduceOp.AVG is right too.")


def _blame_a_setting() -> str | None:
    hazard = hazards.without_mpi(os.environ) or next(hazards.under_any_launcher(os.environ), None)
    if hazard is None or host_devices():
        return None
    return fix(f"{hazard.problem} To do without:", hazard.command)


def _sizes(ranks: list[Outcome], key: str) -> str:
    return ", ".join(map(str, sorted({size for rank in ranks for size in rank.facts[key]})))
