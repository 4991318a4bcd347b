"""`--selftest`: the report on a machine, then its kernels and collectives put to work."""

from ds_xpu.commands.children import Outcome, Probe, run_probe
from ds_xpu.commands.findings import Check, Report, Table, count
from ds_xpu.report.build import build_kernels
from ds_xpu.report.checks.blame import known_fix
from ds_xpu.report.machine import Machine, host_devices
from ds_xpu.report.overview import overview
from ds_xpu.report.selftest.collectives import check_averages, check_sharding, check_sums, run_ranks
from ds_xpu.report.selftest.rates import measure_rates
from ds_xpu.report.selftest.triton import try_triton
from ds_xpu.runtime.programs import PROGRAMS

# Multiples of the limit on one probe. The driver compiles each kernel, and ranks share the cores.
_KERNEL_PATIENCE, _RANK_PATIENCE = 10, 3
_COLLECTIVE_IDS = ("selftest.all-reduce", "selftest.sharding", "selftest.average")


def selftest(machine: Machine, timeout: float) -> Report:
    report = overview(machine)
    kernels, ranks = Outcome({}), []
    if broken := report.first_failure:
        ids = (
            "build.kernels",
            "selftest.kernels",
            *_COLLECTIVE_IDS,
            "selftest.rates",
            "selftest.triton",
        )
        checks = [Check(check_id, "skip", f"Waits on {broken.id}.") for check_id in ids]
    else:
        checks, kernels = _test_kernels(timeout)
        if (devices := machine.probe("deepspeed").facts["count"]) > 1:
            ranks = run_ranks(devices, timeout * _RANK_PATIENCE)
            checks += [check_sums(ranks), check_sharding(ranks), check_averages(ranks)]
        else:
            checks += [Check(each, "skip", "There is only one device.") for each in _COLLECTIVE_IDS]
        checks.append(measure_rates(ranks, timeout * _RANK_PATIENCE))
        checks.append(try_triton(machine, timeout * _KERNEL_PATIENCE))

    title = f"Kernels on device 0, on {kernels.facts.get('elements')} elements"
    tables = [
        Table("kernels", title, kernels.facts.get("rows", [])),
        Table("all_reduce", "All-reduce", ranks[0].facts.get("rows", []) if ranks else []),
    ]
    return Report([*report.checks, *checks], "The self-test passed.", [*report.tables, *tables])


def check_kernels(outcome: Outcome) -> Check:
    wrong = [row for row in outcome.facts.get("rows", []) if row["result"] != "ok"]
    if wrong or outcome.problem:
        summary = outcome.problem
        if wrong:
            summary = f"{count(len(wrong), 'case')} failed, first {wrong[0]['case']}: "
            summary += wrong[0]["result"]
        advice = "Please send this whole output to ds_xpu's maintainers."
        return Check("selftest.kernels", "fail", summary, known_fix(Outcome({}, summary), advice))
    summary = f"{count(len(outcome.facts['launched']), 'kernel')} gave the known answers."
    if unused := outcome.facts["not_launched"]:
        summary += f" Not used on this device: {', '.join(unused)}."
    return Check("selftest.kernels", "ok", summary)


def _test_kernels(timeout: float) -> tuple[list[Check], Outcome]:
    on_host = host_devices() > 0
    built = build_kernels(
        (program for program in PROGRAMS if program.cpu_layout == on_host), timeout
    )
    if built.first_failure:
        skipped = Check("selftest.kernels", "skip", "Waits on build.kernels.")
        return [*built.checks, skipped], Outcome({})
    arguments = {"device_name": "cpu" if on_host else "xpu:0"}
    probe = Probe("kernels", arguments, {"DS_XPU_REQUIRE_KERNELS": "1"})
    outcome = run_probe(probe, timeout * _KERNEL_PATIENCE)
    return [*built.checks, check_kernels(outcome)], outcome
