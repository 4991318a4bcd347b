"""What DeepSpeed asks of an op builder, for each of the three providers."""

import os
import shlex
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from filelock import FileLock

from ds_xpu.op_builder.cpu_adam import LazyCpuAdam
from ds_xpu.op_builder.support import OPS, Op, unavailable
from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.launcher import host_compiler


class OpUnavailable(NotImplementedError, ValueError):
    """DeepSpeed's own XPU builders raise ValueError, and DeepSpeed forgives no other kind."""


class Builder(ABC):
    op: Op
    NAME: str

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.NAME

    def absolute_name(self) -> str:
        return f"ds_xpu.op_builder.{self.NAME}"

    def is_compatible(self, verbose: bool = False) -> bool:
        """init_distributed asks every builder, so this starts no runtime and builds nothing."""
        return True

    @abstractmethod
    def load(self, verbose: bool = False) -> Any: ...

    def jit_load(self, verbose: bool = False) -> Any:
        """Scripts call this to build an op ahead of a job. No op here is ever prebuilt."""
        return self.load(verbose)


class OwnBuilder(Builder):
    def load(self, verbose: bool = False) -> Any:
        """This package's module of the op's name. Kernels are built at their first call."""
        return import_module(self.absolute_name())


class FloatFormatsBuilder(OwnBuilder):
    @classmethod
    def get_default_quant_dtype(cls) -> Any:
        return cls().load().get_default_quant_dtype()

    @classmethod
    def get_quant_range(cls, q_bits: int | None = None) -> float:
        return cls().load().get_quant_range(q_bits)


class FlashAttentionAdapter(Builder):
    def load(self, verbose: bool = False) -> Any:
        """The stock builder's load() takes no `verbose`, which DeepSpeed's callers pass."""
        return import_module("deepspeed.ops.op_builder.xpu").FlashAttentionBuilder().load()


class HostBuilder(Builder):
    """DeepSpeed's own g++ builder, behind checks that name what is missing."""

    def is_compatible(self, verbose: bool = False) -> bool:
        return self._missing_tool() is None

    def load(self, verbose: bool = False) -> Any:
        if missing := self._missing_tool():
            raise RuntimeError(f"DeepSpeed's {self.NAME} op cannot be built: {missing}.")
        package = "utils" if self.NAME == "utils" else "cpu"
        builder = getattr(import_module(f"deepspeed.ops.op_builder.{package}"), self.op.builder)

        def build() -> Any:
            with _ninja_on_path(), _sole_builder(builder().name):
                return builder().load(verbose=verbose)

        return LazyCpuAdam(build) if self.NAME == "cpu_adam" else build()

    def _missing_tool(self) -> str | None:
        try:
            compiler = host_compiler()
        except KernelError as error:
            return str(error)
        if self.op.needs_libaio and not _finds_header(compiler, "libaio.h"):
            return (
                "NVMe offload needs libaio's headers. Install libaio-dev (libaio-devel on RHEL "
                "and SUSE), or point CFLAGS and LDFLAGS at your own copy"
            )
        return None


class NotImplementedBuilder(Builder):
    NAME = "deepspeed_not_implemented"
    op = unavailable("", NAME, "use torch's own ops; ds_xpu_report lists the ops there are")

    def is_compatible(self, verbose: bool = False) -> bool:
        return False

    def load(self, verbose: bool = False) -> Any:
        raise OpUnavailable(
            f"DeepSpeed's {self.NAME} op is not available on Intel GPUs. Instead: {self.op.note}."
        )


def make_builder_class(class_name: str) -> type[Builder]:
    op = OPS.get(class_name) or NotImplementedBuilder.op._replace(name=class_name)
    bases = {"ds_xpu": OwnBuilder, "deepspeed": HostBuilder, "unavailable": NotImplementedBuilder}
    special = {"flash_attn": FlashAttentionAdapter, "fp_quantizer": FloatFormatsBuilder}
    base = special.get(op.name, bases[op.provider])
    return type(class_name, (base,), {"op": op, "NAME": op.name, "__module__": __name__})


def _finds_header(compiler: list[str], header: str) -> bool:
    flags = shlex.split(os.environ.get("CFLAGS", ""))
    command = [*compiler, *flags, "-E", "-xc", "-include", header, os.devnull]
    return subprocess.run(command, capture_output=True).returncode == 0


@contextmanager
def _ninja_on_path() -> Iterator[None]:
    """torch looks for ninja on PATH, where it is not when ssh starts a rank outside its venv."""
    if shutil.which("ninja"):
        yield
        return
    path = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = f"{path}{os.pathsep}{import_module('ninja').BIN_DIR}"
    try:
        yield
    finally:
        os.environ["PATH"] = path


@contextmanager
def _sole_builder(name: str) -> Iterator[None]:
    """torch's lock is a file that a killed build leaves behind. Ours ends with its process."""
    from torch.utils.cpp_extension import _get_build_directory

    folder = Path(_get_build_directory(name, False))
    with FileLock(folder.with_name(f"{name}.ds_xpu.lock")):
        (folder / "lock").unlink(missing_ok=True)
        yield
