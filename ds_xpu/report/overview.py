"""The report on a machine: its checks, its devices, DeepSpeed's ops and our patches."""

from ds_xpu.commands.findings import Report, Table, count
from ds_xpu.op_builder.support import OPS, Op
from ds_xpu.report.checks import judge
from ds_xpu.report.devices import device_table
from ds_xpu.report.machine import Machine, host_devices


def overview(machine: Machine) -> Report:
    number = machine.probe("deepspeed").facts.get("count", 0)
    devices = count(number, "host device" if host_devices() else "XPU")
    headline = f"Fit to train on {devices}: deepspeed --num_gpus={number} train.py"
    ops = Table("ops", "DeepSpeed's ops", [_op_row(machine, op) for op in OPS.values()])
    surveyed = machine.probe("deepspeed").facts.get("patches", [])
    rows = [{key: row[key] for key in ("patch", "applied", "why")} for row in surveyed]
    tables = [device_table(machine), ops, Table("patches", "ds_xpu's patches", rows)]
    return Report(judge(machine), headline, tables)


def _op_row(machine: Machine, op: Op) -> dict[str, str | None]:
    compilers = machine.probe("compilers").facts
    lacks = None
    if op.runs_on == "sycl" and "sycl" not in compilers:
        lacks = "a SYCL compiler"
    elif op.compiled and "cxx" not in compilers:
        lacks = "g++"
    elif op.needs_libaio and not compilers.get("libaio"):
        lacks = "libaio-dev"
    return {
        "op": op.name,
        "provider": op.provider,
        "lacks": lacks,
        "note": op.note,
        "runs_on": op.runs_on,
    }
