"""One function through torch.compile, which on an XPU goes through Triton."""

from ds_xpu.commands.children import Outcome, Probe, run_probe
from ds_xpu.commands.findings import Check
from ds_xpu.report.checks import triton
from ds_xpu.report.checks.blame import known_fix
from ds_xpu.report.machine import Machine


def try_triton(machine: Machine, timeout: float) -> Check:
    toolchain = triton.toolchain(machine)
    if toolchain.status != "ok":
        why = toolchain.summary if toolchain.status == "skip" else f"Waits on {toolchain.id}."
        return Check("selftest.triton", "skip", why)
    return check_compiled(run_probe(Probe("triton", {"device_name": "xpu:0"}), timeout))


def check_compiled(outcome: Outcome) -> Check:
    advice = "Update Intel's GPU driver, and keep to the Triton that torch pins."
    if outcome.problem:
        summary = f"{triton.EFFECT}: {outcome.problem}"
        return Check("selftest.triton", "warn", summary, known_fix(outcome, advice))
    if not outcome.facts["right"]:
        return Check("selftest.triton", "fail", "A compiled function gave wrong sums.", advice)
    return Check("selftest.triton", "ok", "A function from torch.compile gave the right sums.")
