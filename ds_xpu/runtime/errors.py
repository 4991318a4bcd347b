"""The runtime's exceptions."""


class KernelError(RuntimeError):
    """A SYCL kernel could not be built, loaded or launched."""


class KernelUnavailable(KernelError):
    """It failed before any launch, so nothing has been written."""
