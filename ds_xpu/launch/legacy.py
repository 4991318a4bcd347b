"""IPEX and oneCCL's bindings, which work only with the torch release that they were built for.

They are judged from metadata: importing one that does not match can end the process.
"""

import sys
from dataclasses import dataclass
from importlib import import_module, metadata

from packaging.version import Version

IPEX = "intel_extension_for_pytorch"
BINDINGS = "oneccl_bindings_for_pytorch"
# In the order in which they must load.
_DISTRIBUTIONS = {IPEX: "intel-extension-for-pytorch", BINDINGS: "oneccl_bind_pt"}


@dataclass(frozen=True)
class Package:
    distribution: str
    module: str
    version: str
    mismatch: str | None  # why it cannot load beside the installed torch


def installed() -> list[Package]:
    return [
        Package(distribution, module, version, mismatch(version, _version("torch")))
        for module, distribution in _DISTRIBUTIONS.items()
        if (version := _version(distribution))
    ]


def mismatch(version: str, torch_version: str | None) -> str | None:
    if torch_version is None:
        return "torch is not installed"
    ours, torch = Version(version), Version(torch_version)
    if ours.release[:2] != torch.release[:2]:
        return f"it was built for torch {ours.major}.{ours.minor}, not {torch_version}"
    # Builds from source carry a commit in place of a device, and get the benefit of the doubt.
    if (_is_for_xpu(ours), _is_for_xpu(torch)) in ((True, False), (False, True)):
        return f"only one of it and torch {torch_version} is an XPU build"
    return None


def removal_advice(packages: list[Package]) -> str:
    causes = (
        f"{each.distribution} {each.version} cannot load: {each.mismatch}." for each in packages
    )
    names = " ".join(each.distribution for each in packages)
    return f"{' '.join(causes)} To remove: pip uninstall {names}"


def block_mismatched() -> list[Package]:
    """Make importing them raise ImportError, which DeepSpeed takes to mean that they are absent."""
    blocked = [package for package in installed() if package.mismatch]
    for package in blocked:
        sys.modules.setdefault(package.module, None)  # type: ignore[arg-type]
    return blocked


def load_matching() -> None:
    for package in installed():
        if package.mismatch:
            continue
        try:
            import_module(package.module)
        except Exception as error:
            raise RuntimeError(
                f"{package.distribution} {package.version} matches torch but failed to load "
                f"({error}). Repair it, or remove it: pip uninstall {package.distribution}"
            ) from error


def _is_for_xpu(version: Version) -> bool | None:
    local = version.local or "cpu"
    if "xpu" in local or "cxx11" in local:  # Intel's own torch builds were tagged cxx11.abi
        return True
    return False if local.startswith(("cpu", "cu", "rocm")) else None


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
