"""Run every kernel against torch's ops, and time it beside a copy."""

from collections.abc import Iterator

import torch

from ds_xpu.commands.child import Facts, describe
from ds_xpu.ops.core.cases import PATTERN_LENGTH, Case, all_cases
from ds_xpu.report.selftest.timing import seconds
from ds_xpu.runtime import kernels, spirv
from ds_xpu.runtime.programs import PROGRAMS, build

# The first outgrows any GPU's cache, and the second spares a slow device minutes.
_LARGE, _SMALL = 1 << 26, 1 << 21
_FAST_COPY_GBPS = 100


def run(device_name: str) -> Iterator[Facts]:
    yield {"step": f"timing a copy on {device_name}"}
    device = torch.device(device_name)
    elements = _LARGE if _copy_gbps(device, _LARGE // 4) > _FAST_COPY_GBPS else _SMALL
    copy = _copy_gbps(device, elements)
    rows = [_row("copy", copy, copy)]
    yield {"elements": elements, "rows": rows}

    for case in all_cases():
        yield {"step": f"running {case.name}"}
        try:
            rows.append(_row(case.name, check_and_time(case, device, elements), copy))
        except Exception as error:
            rows.append(_row(case.name, None, copy) | {"result": describe(error)})
        yield {"rows": rows}

    yield {"step": "counting the kernels"}
    programs = [program for program in PROGRAMS if program.cpu_layout == (device.type == "cpu")]
    names = {name for program in programs for name in spirv.entry_points(build(program))}
    launched = set(kernels.launch_counts())
    yield {"launched": sorted(launched), "not_launched": sorted(names - launched)}


def check_and_time(case: Case, device: torch.device, elements: int) -> float:
    """The bandwidth in GB/s. Raises if a result is wrong."""
    problem = case.on(device, elements // PATTERN_LENGTH)
    results = problem.run()
    case.check(results)
    moved = sum(tensor.nbytes for tensor in (*problem.read, *results))
    return moved / seconds(problem.run, device) / 1e9


def _row(name: str, gbps: float | None, copy_gbps: float) -> Facts:
    return {
        "case": name,
        "result": "ok",
        "bandwidth_gbps": gbps and round(gbps, 1),
        "share_of_copy": gbps and round(gbps / copy_gbps, 2),
    }


def _copy_gbps(device: torch.device, elements: int) -> float:
    source, target = torch.ones(2, elements, device=device)
    return 2 * source.nbytes / seconds(lambda: target.copy_(source), device) / 1e9
