"""What building kernels needs: two compilers and a cache."""

import os
import re
import shlex
from contextlib import suppress

from ds_xpu import settings
from ds_xpu.commands.findings import Check, Status, fix
from ds_xpu.report.checks.blame import Symptom
from ds_xpu.report.machine import Machine
from ds_xpu.runtime.cache import folder_distrust
from ds_xpu.runtime.install import find_runtime

_EFFECT = "Kernels that are not yet in the cache cannot be built"
_OWN_CACHE = 'export DS_XPU_CACHE="/tmp/ds_xpu-$USER"'
_ELSEWHERE = "or fill a shared cache from a node that has one (ds_xpu_report --build):"


def cxx(machine: Machine) -> Check:
    outcome = machine.probe("compilers")
    if "cxx" in outcome.facts:
        return Check("compiler.cxx", "ok", outcome.facts["cxx"])
    summary = f"{_EFFECT}: {outcome.facts.get('cxx_error', outcome.problem)}."
    command = "unset CXX" if os.environ.get("CXX") else "sudo apt install g++"
    return Check(
        "compiler.cxx", _without_kernels(), summary, fix(f"Get one, {_ELSEWHERE}", command)
    )


def sycl(machine: Machine) -> Check:
    outcome = machine.probe("compilers")
    if "sycl" not in machine.outcomes:
        return Check("compiler.sycl", "skip", "There is no SYCL runtime to compile for.")
    release = find_runtime().version.rsplit(".", 1)[0]
    install = f"conda install -c conda-forge 'dpcpp_impl_linux-64={release}'"
    if "sycl" not in outcome.facts:
        summary = f"{_EFFECT}: {outcome.facts.get('sycl_error', outcome.problem)}."
        advice = fix(f"Get one, {_ELSEWHERE}", install)
        return Symptom(
            "compiler.sycl", _without_kernels(), summary, advice, causes=("torch.build",)
        )
    icpx = outcome.facts.get("icpx", "")
    year = re.search(r"\b(20\d\d)\.\d", icpx)
    if year and release.startswith("20") and not release.startswith(year[1]):
        summary = f"{icpx} is of another generation than the SYCL runtime, {release}."
        return Check(
            "compiler.sycl", "warn", summary, fix("Install the one that matches:", install)
        )
    return Check("compiler.sycl", "ok", icpx or outcome.facts["sycl"])


def cache(machine: Machine) -> Check:
    folder = settings.cache_dir()
    if reason := folder_distrust():
        summary = f"The kernel cache {folder} is not used, so every run compiles again: {reason}."
        advice = fix(
            "Close it to others, or choose a folder of your own:",
            f"chmod go-w {shlex.quote(str(folder))}",
            _OWN_CACHE,
        )
        return Check("compiler.cache", "warn", summary, advice)
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if _has_kernels() or (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return Check("compiler.cache", "ok", str(folder))
    summary = f"The kernel cache {folder} cannot be written, so every run compiles again."
    advice = fix("Choose another folder:", _OWN_CACHE)
    return Check("compiler.cache", "warn", summary, advice)


def _has_kernels() -> bool:
    folder = settings.cache_dir()
    return os.access(folder, os.R_OK) and not folder_distrust() and any(folder.glob("*.spv"))


def _without_kernels() -> Status:
    """Training goes on, more slowly, unless the user has forbidden that."""
    with suppress(ValueError):
        if settings.flag("DS_XPU_REQUIRE_KERNELS") and not _has_kernels():
            return "fail"
    return "warn"
