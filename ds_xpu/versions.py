"""The releases that ds_xpu is tested on. pyproject.toml states DeepSpeed's."""

from functools import cache
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

TESTED_TORCH = "2.13.0"


@cache
def deepspeed_requirement() -> Requirement:
    requirements = map(Requirement, metadata.requires("ds_xpu") or [])
    return next(each for each in requirements if each.name == "deepspeed")


def supports_deepspeed(version: str) -> bool:
    # A build from source adds its commit to the version.
    return Version(version).base_version in deepspeed_requirement().specifier


def install_command() -> str:
    return f"pip install '{deepspeed_requirement()}'"
