"""The report on a machine: its checks, its devices and DeepSpeed's ops."""

from ds_xpu.op_builder.support import OPS, Op
from ds_xpu.report.checks import judge
from ds_xpu.report.devices import device_table
from ds_xpu.report.findings import Report, Table, count
from ds_xpu.report.machine import Machine, host_devices


def overview(machine: Machine) -> Report:
    number = machine.probe("deepspeed").facts.get("count", 0)
    devices = count(number, "host device" if host_devices() else "XPU")
    headline = f"Fit to train on {devices}: deepspeed --num_gpus={number} train.py"
    ops = Table("ops", "DeepSpeed's ops", [_op_row(machine, op) for op in OPS.values()])
    return Report(judge(machine), headline, [device_table(machine), ops])


def _op_row(machine: Machine, op: Op) -> dict[str, str | None]:
    compilers = machine.probe("compilers").facts
    lacks = None
    if op.compiled and op.provider == "ds_xpu" and "sycl" not in compilers:
        lacks = "a SYCL compiler"
    elif op.compiled and "cxx" not in compilers:
        lacks = "g++"
    elif op.name == "async_io" and not compilers.get("libaio"):
        lacks = "libaio-dev"
    return {"op": op.name, "provider": op.provider, "lacks": lacks, "note": op.note}
