"""How fast this machine computes and moves data. `plan` reads the result."""

from ds_xpu.commands.children import Outcome, Probe, run_probe
from ds_xpu.commands.findings import Check
from ds_xpu.hardware import measured
from ds_xpu.report.machine import host_devices

_WORDS = {
    "matmul": "bf16 products run at {:.3g} TFLOPS",
    "host": "copies from the host at {:.3g} GB/s",
    "link": "collectives at {:.3g} GB/s",
    "mirrored": "and a GiB on a card takes {:.1f} GiB of RAM",
}


def measure_rates(ranks: list[Outcome], timeout: float) -> Check:
    device = "cpu" if host_devices() else "xpu:0"
    outcome = run_probe(Probe("rates", {"device_name": device}), timeout)
    if outcome.problem:
        return Check(
            "selftest.rates", "warn", outcome.problem, "`plan` will use published figures."
        )
    facts = outcome.facts | (ranks[0].facts if ranks else {})
    rates = {name: facts[name] for name in _WORDS if name in facts}
    if not host_devices():
        measured.save(rates)
    summary = ", ".join(_WORDS[name].format(rate) for name, rate in rates.items())
    return Check("selftest.rates", "ok", f"{summary}.")
