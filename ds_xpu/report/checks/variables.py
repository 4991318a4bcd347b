"""Other variables that are known to break training. Only these are ever printed."""

import difflib
import os
import re
import socket
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

from ds_xpu import settings
from ds_xpu.commands.findings import Check, fix
from ds_xpu.hardware.pci import parse_cpu_list
from ds_xpu.launch import hazards
from ds_xpu.launch.collectives import BACKEND, asked_backend
from ds_xpu.patches import registry
from ds_xpu.report.machine import Machine, host_devices

_PREFIX = "DS_XPU_"
_ICD_VARIABLES = ("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES", "OPENCL_VENDOR_PATH")
_INTERFACE_VARIABLES = ("CCL_KVS_IFACE", "FI_TCP_IFACE")
# A socket's path has room for 107 bytes, of which multiprocessing takes 32.
_LONGEST_TMPDIR = 107 - len("/pymp-12345678/listener-12345678")


def own_settings(machine: Machine) -> Check:
    of_patches = (patch.switch for patch in registry.declared().values() if patch.switch)
    switches = dict.fromkeys([*settings.SWITCHES, *of_patches])
    readers: dict[str, Callable[[], object]] = {
        "DS_XPU_HOST_DEVICES": settings.host_devices,
        BACKEND: asked_backend,
        **{name: partial(settings.flag, name) for name in switches},
    }
    for name, read in readers.items():
        try:
            read()
        except ValueError as error:
            return Check("env.settings", "fail", str(error), fix("Or do without:", f"unset {name}"))

    known = [*settings.VALUES, *switches]
    for name in sorted(os.environ.keys() - known):
        if meant := _misspelling_of(name, known):
            summary = f"{name} is set, which ds_xpu does not read. Its variable is {meant}."
            return Check(
                "env.settings", "warn", summary, fix("Set that one, and:", f"unset {name}")
            )
    given = _assignments(*known)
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
    if hazard := hazards.without_mpi(os.environ):  # right for a site whose jobs MPI starts
        return Check("env.oneccl", "ok", f"{hazard.problem} For those: {hazard.command}")
    return Check("env.oneccl", "ok", "No setting is known to break collectives.")


def sysman(machine: Machine) -> Check:
    if os.environ.get("ZES_ENABLE_SYSMAN", "").strip() in ("", "0") or host_devices():
        return Check("env.sysman", "ok", "ZES_ENABLE_SYSMAN plays no part.")
    summary = "ZES_ENABLE_SYSMAN is on. torch and oneCCL call zesInit, which does not support that."
    return Check("env.sysman", "warn", summary, fix("Turn it off:", "unset ZES_ENABLE_SYSMAN"))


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

    if machine.probe("deepspeed").facts.get("count") != 1 and not host_devices():
        for hazard in hazards.of_allocator(os.environ):
            yield hazard.problem, hazard.variables[0]

    if absent := hazards.no_providers(os.environ):
        yield absent.problem, "FI_PROVIDER_PATH"
    elif path := os.environ.get("FI_PROVIDER_PATH"):
        wanted = os.environ.get("FI_PROVIDER", "")
        names = [name.removeprefix("ofi_") for name in re.split("[,;]", wanted.lower())]
        offered = any(f"lib{n}" in file for n in names for file in hazards.providers_in(path))
        if not (offered or wanted.startswith("^")):
            yield f"FI_PROVIDER={wanted} is not among the providers in {path}.", "FI_PROVIDER"

    for variable in _INTERFACE_VARIABLES:
        prefix = os.environ.get(variable)
        if prefix and not any(name.startswith(prefix) for _, name in socket.if_nameindex()):
            yield f"{variable}={prefix} names no network interface of this machine.", variable


def _misspelling_of(name: str, known: list[str]) -> str | None:
    if not name.upper().startswith(_PREFIX):
        return None
    ends = [each.removeprefix(_PREFIX) for each in known]
    close = difflib.get_close_matches(name.upper().removeprefix(_PREFIX), ends, 1, cutoff=0.8)
    return _PREFIX + close[0] if close else None


def _assignments(*names: str) -> str:
    return " ".join(f"{name}={os.environ[name]}" for name in names if name in os.environ)
