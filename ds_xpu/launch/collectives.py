"""The backend for collectives on XPUs, and the environment that oneCCL needs beneath it."""

import os
from collections.abc import Collection, Mapping
from importlib import metadata
from itertools import cycle, islice
from pathlib import Path

from ds_xpu.launch.placement import Placement

BACKEND = "DS_XPU_BACKEND"


def asked_backend() -> str:
    """Empty if the user leaves the choice to us."""
    asked = os.environ.get(BACKEND, "").strip().lower()
    if asked not in ("", "xccl", "ccl"):
        raise ValueError(f"{BACKEND}={os.environ[BACKEND]!r} is neither xccl nor ccl.")
    return asked


def choose_backend(*, has_xccl: bool, has_ccl: bool) -> str:
    asked = asked_backend()
    if has_xccl and asked != "ccl":
        return "xccl"
    if has_ccl and asked != "xccl":
        return "ccl"
    if asked == "ccl":
        raise RuntimeError(
            f"{BACKEND}=ccl needs the oneccl_bind_pt release that matches torch (the last is for "
            f"torch 2.8). Install ds_xpu[legacy], or unset {BACKEND}."
        )
    raise RuntimeError(
        "This torch has no xccl backend. Install an XPU build of torch 2.8 or later, or the "
        f"oneccl_bind_pt release that matches this one and leave {BACKEND} unset."
    )


def transport_variables(
    placement: Placement, given: Mapping[str, str], cpus: Collection[int]
) -> dict[str, str]:
    """Defaults for a rank that may run on `cpus`, where the site has set `given`."""
    variables = library_variables(given)
    # oneCCL prefers Intel MPI, which aborts under other launchers. Sites that want it set these.
    if not given.keys() & {"CCL_PROCESS_LAUNCHER", "CCL_KVS_MODE"}:
        variables["CCL_ATL_TRANSPORT"] = "ofi"
    if placement.local_size:
        variables["CCL_PROCESS_LAUNCHER"] = "none"
        variables["CCL_LOCAL_RANK"] = str(placement.local_rank)
        variables["CCL_LOCAL_SIZE"] = str(placement.local_size)
        # oneCCL pins each rank's thread to one of the machine's last CPUs, allowed or not.
        if len(cpus) < (os.cpu_count() or 0) and "CCL_WORKER_COUNT" not in given:
            last_first = islice(cycle(sorted(cpus, reverse=True)), placement.local_size)
            variables["CCL_WORKER_AFFINITY"] = ",".join(map(str, last_first))
    if placement.single_node:
        # Left alone, oneCCL skips loopback and can wait forever on a VPN or a container bridge.
        variables |= dict.fromkeys(("CCL_KVS_IFACE", "FI_TCP_IFACE", "GLOO_SOCKET_IFNAME"), "lo")
        if "FI_PROVIDER_PATH" in variables:
            variables["FI_PROVIDER"] = "tcp"
    return variables


def library_variables(given: Mapping[str, str]) -> dict[str, str]:
    """Where oneCCL's own libraries are, whatever the job's shape."""
    # oneCCL would ask for libze_loader.so, which only the loader's development package has.
    variables = {"CCL_ZE_LIBRARY_PATH": "libze_loader.so.1"}
    # A site's oneCCL brings its own libfabric. The one from pip cannot find its providers.
    if not given.keys() & {"CCL_ROOT", "FI_PROVIDER_PATH"} and (providers := _wheel_providers()):
        variables["FI_PROVIDER_PATH"] = str(providers)
    return variables


def _wheel_providers() -> Path | None:
    """The wheel's own list is asked, as the folder has moved between releases."""
    try:
        files = metadata.files("impi-rt") or []
    except metadata.PackageNotFoundError:
        return None
    found = (Path(str(file.locate())).resolve() for file in files if file.name == "libtcp-fi.so")
    return next((file.parent for file in found if file.exists()), None)
