"""Whether a job may use Triton on its XPU, found by running a kernel."""

from functools import cache

from ds_xpu import triton_support
from ds_xpu.launch.rank import warn_once_per_job


@cache
def triton_can_compile() -> bool:
    lack = triton_support.first_lack()
    return _is_none(lack.problem if lack else None)


@cache
def triton_works() -> bool:
    return triton_can_compile() and _is_none(_launch_problem())


def _is_none(problem: str | None) -> bool:
    if problem:
        warn_once_per_job("TRITON", f"{problem}, so torch's ops run. ds_xpu_report has the fix.")
    return problem is None


def _launch_problem() -> str | None:
    try:
        from ds_xpu.launch.triton_kernel import writes_rightly

        return None if writes_rightly("xpu") else "A Triton kernel gives wrong results"
    except Exception as error:  # whatever Triton, its compiler or the driver raises
        return f"Triton cannot launch a kernel ({type(error).__name__})"
