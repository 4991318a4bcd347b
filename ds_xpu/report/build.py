"""`--build`: fill the kernel cache. It needs no GPU and no torch."""

from collections.abc import Iterable

from ds_xpu import settings
from ds_xpu.commands.children import Probe, run_probe
from ds_xpu.commands.findings import Check, Report, Table, count, fix
from ds_xpu.runtime.programs import Program


def build_kernels(programs: Iterable[Program], timeout: float) -> Report:
    names = [program.name for program in programs]
    outcome = run_probe(Probe("build", {"names": names}), timeout * (1 + len(names)))
    built = outcome.facts.get("built", [])
    folder = settings.cache_dir()

    if outcome.problem:
        advice = fix("Check the runtime and the compilers:", "ds_xpu_report")
        check = Check("build.kernels", "fail", outcome.problem, advice)
    elif refusal := outcome.facts["refusal"]:
        advice = fix("Choose a folder that the jobs see too:", 'export DS_XPU_CACHE="$PWD/kernels"')
        summary = f"The cache {folder} cannot be written: {refusal}."
        check = Check("build.kernels", "fail", summary, advice)
    else:
        kernels = count(sum(program["kernels"] for program in built), "kernel")
        check = Check("build.kernels", "ok", f"{kernels} in {folder}")
    return Report([check], "The kernels are built.", [Table("programs", "Programs", built)])
