"""Times every kernel beside its peers and a plain copy, after checking its results."""

import argparse
import ctypes
import os
import re
from importlib import import_module, metadata
from pathlib import Path

import cpuinfo
import torch

from benchmarks import output
from benchmarks.measure import measure

# Imported late, as they import DeepSpeed.
_FAMILIES_OF_CASES = ("optimizers", "partition", "quantizer", "fp_quantizer", "bucket")
_FAMILIES_OF_FIGURES = (
    "overheads",
    "jit",
    "example",
    "whole_step",
    "estimate",
    "sharding",
    "slow_link",
    "many_ranks",
    "numerics",
    "offload",
    "mapping",
    "attention",
)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    present = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    parser.add_argument("--device", choices=["xpu", "cpu", "cuda"], default=present.type)
    parser.add_argument(
        "--log2-elements",
        type=int,
        choices=range(16, 32),
        metavar="N",
        help="2^N elements (default: 26 on the CPU, else 28)",
    )
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for cases' names")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument(
        "--fresh-pages",
        action="store_true",
        help="let malloc return freed memory, so that every CPU output pays for its page faults",
    )
    return parser.parse_args()


def prepare(device: torch.device, fresh_pages: bool) -> str:
    """Sets the process up for the device, before DeepSpeed is imported, and names the device."""
    os.environ.setdefault("DS_XPU_REQUIRE_KERNELS", "1")
    if device.type == "cuda":
        import_module("benchmarks.nvidia")
    if device.type != "cpu":
        return str(torch.get_device_module(device).get_device_name())
    os.environ.setdefault("DS_XPU_HOST_DEVICES", "1")
    if not fresh_pages:  # as a GPU's caching allocator does
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
    return f"{cpuinfo.get_cpu_info()['brand_raw']}, {torch.get_num_threads()} cores"


def main() -> None:
    arguments = parse_arguments()
    device = torch.device(arguments.device)
    hardware = prepare(device, arguments.fresh_pages)
    cases = [import_module(f"benchmarks.{name}").cases for name in _FAMILIES_OF_CASES]
    others = [import_module(f"benchmarks.{name}").figures for name in _FAMILIES_OF_FIGURES]

    log2_elements = arguments.log2_elements or (26 if device.type == "cpu" else 28)
    torch.manual_seed(0)
    results = [
        measure(make(name), device)
        for family in cases
        for name, make in family(device, 2**log2_elements)
        if arguments.only.search(name)
    ]
    figures: dict[str, float] = {}
    for family in others:
        for name, figure in family(device).items():
            if arguments.only.search(name):
                figures |= (found := figure())
                output.print_figures(found)  # at once, since some take minutes
    if not results and not figures:
        raise SystemExit(f"--only {arguments.only.pattern!r} matches no case")

    title = f"{hardware}, 2^{log2_elements} elements"
    versions = {package: metadata.version(package) for package in ("torch", "deepspeed")}
    machine = {"hardware": hardware, "elements": 2**log2_elements, **versions}
    arguments.out.mkdir(parents=True, exist_ok=True)
    output.print_table(title, results)
    output.write_json(arguments.out / f"{device.type}.json", machine, results, figures)
    if results:
        output.write_plot(arguments.out / f"{device.type}.png", title, results)


if __name__ == "__main__":
    main()
