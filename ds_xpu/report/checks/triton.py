"""Triton, which training can do without, but Muon, torch.compile and Liger-Kernel cannot."""

from ds_xpu.commands.findings import Check, fix
from ds_xpu.report.machine import Machine, host_devices

EFFECT = "Muon, torch.compile and Liger-Kernel will fail"


def toolchain(machine: Machine) -> Check:
    has_xpus = machine.all_devices and machine.torch_devices and not host_devices()
    if not has_xpus or "triton" not in machine.outcomes:
        return Check("compiler.triton", "skip", "Concerns only an Intel GPU that torch sees.")
    outcome = machine.probe("triton")
    if outcome.problem:
        return Check("compiler.triton", "warn", outcome.problem)
    if lack := outcome.facts["lack"]:
        problem, commands = lack
        advice = fix("If you use any of them:", *commands)
        return Check("compiler.triton", "warn", f"{problem}, so {EFFECT}.", advice)
    return Check("compiler.triton", "ok", "Triton has its XPU backend, a compiler and its headers.")
