"""Holds a kernel to torch's ops before a GPU's first use of it: drivers do miscompile."""

from concurrent.futures import ThreadPoolExecutor

import torch

from ds_xpu.ops.core.cases import cases_of
from ds_xpu.runtime import kernels
from ds_xpu.runtime.errors import KernelError


@kernels.checks_first_use
def check(device: torch.device, stem: str, kernel: kernels.Kernel) -> None:
    # A new thread has none of the caller's autocast, tracers, default device or stream.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_compare, device, stem, kernel).result()


def _compare(device: torch.device, stem: str, kernel: kernels.Kernel) -> None:
    with kernels.unchecked() as launches:
        for case in cases_of(stem):
            if kernel.name in case.kernels:
                results = case.on(device).run()
                try:
                    # On the host, which asks nothing more of a device that is in doubt.
                    case.check([result.cpu() for result in results])
                except ArithmeticError as error:
                    raise _failure(kernel, str(error)) from None
                # Or the next kernel could be handed this memory, and pass by writing nothing.
                for result in results:
                    result.zero_()
    if not launches[kernel.name]:
        raise _failure(kernel, "no case launches it")


def _failure(kernel: kernels.Kernel, reason: str) -> KernelError:
    return KernelError(
        f"the kernel {kernel.name} failed its check on {kernel.queue.gpu}: {reason}. Please "
        "report this to ds_xpu's maintainers, with the output of `ds_xpu_report --selftest`"
    )
