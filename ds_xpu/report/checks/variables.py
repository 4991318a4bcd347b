"""Other variables that are known to break training. Only these are ever printed."""

import os
import re
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ds_xpu import settings
from ds_xpu.cluster.pci import parse_cpu_list
from ds_xpu.report.findings import Check, fix
from ds_xpu.report.machine import Machine, host_devices

_SWITCHES = ("DS_XPU_DISABLE", "DS_XPU_REQUIRE_KERNELS", "DS_XPU_BIND_CPUS")
_ICD_VARIABLES = ("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES", "OPENCL_VENDOR_PATH")
_INTERFACE_VARIABLES = ("CCL_KVS_IFACE", "FI_TCP_IFACE")
# A socket's path has room for 107 bytes, of which multiprocessing takes 32.
_LONGEST_TMPDIR = 107 - len("/pymp-12345678/listener-12345678")


def own_settings(machine: Machine) -> Check:
    name = "DS_XPU_HOST_DEVICES"
    try:
        settings.host_devices()
        for name in _SWITCHES:
            settings.flag(name)
    except ValueError as error:
        return Check("env.settings", "fail", str(error), fix("Or do without:", f"unset {name}"))
    given = _assignments("DS_XPU_HOST_DEVICES", *_SWITCHES)
    return Check("env.settings", "ok", given or "ds_xpu's variables are at their defaults.")


def opencl_icd(machine: Machine) -> Check:
    given = _assignments(*_ICD_VARIABLES)
    if not given:
        return Check("env.opencl-icd", "ok", "OpenCL looks for drivers in the usual place.")
    kind = "CPU" if host_devices() else "GPU"
    if machine.probe("opencl").facts.get("devices") != 0 or not (
        host_devices() or machine.all_devices
    ):
        return Check("env.opencl-icd", "ok", given)
    names = " ".join(name for name in _ICD_VARIABLES if name in os.environ)
    advice = fix("setvars.sh and conda set these. Do without:", f"unset {names}")
    return Check("env.opencl-icd", "warn", f"With {given}, OpenCL finds no {kind} driver.", advice)


def sycl_cache(machine: Machine) -> Check:
    if os.environ.get("SYCL_CACHE_PERSISTENT", "").strip() in ("", "0"):
        return Check("env.sycl-cache", "ok", "SYCL's own disk cache is off.")
    summary = "SYCL_CACHE_PERSISTENT is on, which crashes torch's XPU build on some ops."
    advice = fix("ds_xpu keeps its own cache, so turn it off:", "unset SYCL_CACHE_PERSISTENT")
    return Check("env.sycl-cache", "warn", summary, advice)


def oneccl(machine: Machine) -> Check:
    for summary, variable in _oneccl_faults(machine):
        return Check("env.oneccl", "warn", summary, fix("Correct it, or:", f"unset {variable}"))
    return Check(
        "env.oneccl", "ok", "No setting names a CPU, provider or interface that is absent."
    )


def tmpdir(machine: Machine) -> Check:
    folder = tempfile.gettempdir()
    if len(os.fsencode(folder)) <= _LONGEST_TMPDIR:
        return Check("env.tmpdir", "ok", folder)
    summary = f"TMPDIR={folder} is too long for the sockets of data loaders' workers."
    return Check("env.tmpdir", "warn", summary, fix("Use a short one:", "export TMPDIR=/tmp"))


def _oneccl_faults(machine: Machine) -> Iterator[tuple[str, str]]:
    affinity = os.environ.get("CCL_WORKER_AFFINITY", "")
    cpu_set = machine.probe("cpu").facts.get("cpu_set")
    is_list = re.fullmatch(r"\d{1,5}([,-]\d{1,5})*", affinity)
    if cpu_set and is_list and (outside := parse_cpu_list(affinity) - set(cpu_set)):
        summary = f"CCL_WORKER_AFFINITY names CPU {min(outside)}, which this job may not use."
        yield summary, "CCL_WORKER_AFFINITY"

    if path := os.environ.get("FI_PROVIDER_PATH"):
        libraries = [
            file.name for folder in path.split(":") for file in Path(folder).glob("*-fi.so")
        ]
        wanted = os.environ.get("FI_PROVIDER", "")
        names = [name.removeprefix("ofi_") for name in re.split("[,;]", wanted.lower())]
        if not libraries:
            yield f"FI_PROVIDER_PATH={path} holds no libfabric provider.", "FI_PROVIDER_PATH"
        elif not wanted.startswith("^") and not any(
            f"lib{n}" in f for n in names for f in libraries
        ):
            yield f"FI_PROVIDER={wanted} is not among the providers in {path}.", "FI_PROVIDER"

    for variable in _INTERFACE_VARIABLES:
        prefix = os.environ.get(variable)
        if prefix and not any(name.startswith(prefix) for _, name in socket.if_nameindex()):
            yield f"{variable}={prefix} names no network interface of this machine.", variable


def _assignments(*names: str) -> str:
    return " ".join(f"{name}={os.environ[name]}" for name in names if name in os.environ)
