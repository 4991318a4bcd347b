"""The backend for collectives on XPUs, and the environment that oneCCL needs beneath it."""

import os

from ds_xpu.cluster.placement import Placement

BACKEND = "DS_XPU_BACKEND"


def choose_backend(*, has_xccl: bool, has_ccl: bool) -> str:
    asked = os.environ.get(BACKEND, "").strip().lower()
    if asked not in ("", "xccl", "ccl"):
        raise ValueError(f"{BACKEND}={os.environ[BACKEND]!r} is neither xccl nor ccl.")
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


def transport_variables(placement: Placement) -> dict[str, str]:
    variables = {}
    # oneCCL's MPI transport is Intel MPI, which only these launchers can start.
    if placement.launcher not in ("hydra", "pals"):
        variables["CCL_ATL_TRANSPORT"] = "ofi"
    if placement.local_size:
        variables["CCL_PROCESS_LAUNCHER"] = "none"
        variables["CCL_LOCAL_RANK"] = str(placement.local_rank)
        variables["CCL_LOCAL_SIZE"] = str(placement.local_size)
    if placement.single_node:
        # Left alone, oneCCL skips loopback and can wait forever on a VPN or a container bridge.
        variables |= dict.fromkeys(("CCL_KVS_IFACE", "FI_TCP_IFACE", "GLOO_SOCKET_IFNAME"), "lo")
    return variables
