"""A kernel's machine code for one chip, from the compiler that the GPU driver uses."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ds_xpu.runtime.cache import fetch
from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.processes import run_tool
from ds_xpu.runtime.queues import GPU_BUILD_OPTIONS

LANES = 16  # work-items in a hardware thread: see kernel.hpp
_DRIVER = Path(__file__).resolve().parents[2] / ".tools/gpu-driver/usr"


class Chip(NamedTuple):
    name: str  # ocloc's
    register_bytes: int


class MachineCode(NamedTuple):
    chip: Chip
    text: str
    info: dict[str, Any]  # what the compiler tells the driver: the kernel's part of .ze_info

    def payload(self, arguments: bytes, work_groups: int, items: int) -> tuple[bytes, bytes]:
        """What the first thread finds in a register as it starts, and what it has to fetch."""
        sizes = {"local_size": items, "enqueued_local_size": items, "group_count": work_groups}
        sizes["global_size"] = items * work_groups
        shared = bytearray()
        for part in self.info["payload_arguments"]:
            source = bytes(part["size"])
            if part["arg_type"] == "arg_byvalue":
                source = arguments[part.get("source_offset", 0) :]
            elif part["arg_type"] in sizes:
                source = struct.pack("3I", sizes[part["arg_type"]], 1, 1)
            end = part["offset"] + part["size"]
            shared = shared.ljust(end, b"\0")
            shared[part["offset"] : end] = source[: part["size"]]
        inline = self.info["execution_env"].get("inline_data_payload_size", 0)
        fetched = shared[inline:] + bytes(-len(shared) % (inline or self.chip.register_bytes))
        return bytes(shared[:inline]), bytes(fetched) + struct.pack(f"{LANES}H", *range(LANES))


def compile_for(chip: Chip, module: bytes) -> MachineCode:
    """`module` is SPIR-V with one entry point."""
    options = " ".join(GPU_BUILD_OPTIONS)

    def build(output: Path) -> None:
        folder = output.parent
        (folder / "k.spv").write_bytes(module)
        build = ["-file", "k.spv", "-spirv_input", "-output", "k", "-output_no_suffix"]
        _ocloc(folder, "compile", *build, "-device", chip.name, "-options", options)
        _ocloc(folder, "disasm", "-file", "k.bin", "-device", chip.name, "-dump", "parts")
        (text,) = folder.glob("parts/.text.__sycl_kernel_*.asm")
        output.write_bytes(text.read_bytes() + b"\0" + (folder / "parts/.ze_info").read_bytes())

    compilers = [path.name for path in sorted(_DRIVER.glob("lib/*/libigc.so.*"))]
    listing = fetch(f"{chip.name}.asm", [module.hex(), options, *compilers], build)
    text, _, info = listing.decode().partition("\0")
    return MachineCode(chip, text, yaml.load(info.strip("\0"), yaml.CSafeLoader)["kernels"][0])


def _ocloc(folder: Path, *arguments: str) -> None:
    program = next(_DRIVER.glob("bin/ocloc-*"), None)
    if not program:
        raise KernelError("Intel's GPU compiler is missing: run .ci/install-gpu-driver.sh")
    libraries = _DRIVER / "lib/x86_64-linux-gnu"
    on_its_own_libc: list[str | Path] = [libraries / "ld-linux-x86-64.so.2", "--library-path"]
    run_tool("ocloc", [*on_its_own_libc, libraries, program, *arguments], cwd=folder)
