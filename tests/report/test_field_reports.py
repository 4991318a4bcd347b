"""Public reports of failures on Intel GPUs that this tool catches.

A log here is the error that the thread quotes, with another version or path where it has one.
"""

import io
import os

import pytest

from ds_xpu.commands.children import Outcome
from ds_xpu.report.explain import explain
from ds_xpu.report.selftest.collectives import check_averages, run_ranks
from tests.report.computer import TORCH, complaints
from tests.rigs.level_zero import A770

IPEX, NEO = "intel/intel-extension-for-pytorch", "intel/compute-runtime"
XPU_OPS, LIGHTNING = "intel/torch-xpu-ops", "Lightning-AI/pytorch-lightning"

# By GitHub thread: the signature that should answer, and the log.
FROM_THE_LOG = {
    f"{IPEX}#707": ("onednn-engine", "RuntimeError: could not create an engine"),
    "deepspeedai/DeepSpeed#5202": (
        "no-gpu-resources",
        "RuntimeError: Unable to proceed, no GPU resources available",
    ),
    f"{IPEX}#545": (
        "ipex-adamw",
        "RuntimeError: parameter in optimizer(Adamw) is not FP32, need check",
    ),
    f"{LIGHTNING}#19766": (
        "lightning-stream",
        "RuntimeError: Tried to instantiate dummy base class Stream",
    ),
    "open-edge-platform/geti-instant-learn#583": (
        "no-xpu",
        "RuntimeError: No XPU devices are available.",
    ),
    f"{NEO}#832": ("level-zero-driver-missing", "Load Library of libze_intel_gpu.so.1 failed"),
    f"{XPU_OPS}#4787": (
        "level-zero-loader-old",
        "adapter.so.0: undefined symbol: zeDeviceSynchronize",
    ),
    f"{NEO}#997": ("resizable-bar", "WARNING: Resizable BAR not detected for device 0000:03:00.0"),
    f"{NEO}#905": ("level-zero-uninitialized", "zeInit returned 0x78000001"),
    "pytorch/pytorch#194576": (
        "free-memory-query",
        "(B580) doesn't support querying the available free memory",
    ),
    f"{IPEX}#850, libraries": (
        "runtime-shadowed",
        "/opt/lib/libur_loader.so.0: version `LIBUR_LOADER_0.13' not found",
    ),
    "intel/ipex-llm#12763": (
        "runtime-generation",
        "OSError: libsycl.so.9: cannot open shared object file",
    ),
    f"{IPEX}#850, versions": (
        "ipex-mismatch",
        "needs to work with PyTorch 2.8.*, but PyTorch 2.13.0+xpu is found",
    ),
    "intel/ipex-llm#12085": ("onednn-engine", "RuntimeError: could not create an engine"),
    "intel/torch-ccl#75": ("onednn-engine", "RuntimeError: could not create an engine"),
    "pytorch/pytorch#143914": ("onednn-engine", "RuntimeError: could not create a primitive"),
    "pytorch/pytorch#188953": ("onednn-engine", "RuntimeError: could not create an engine"),
    f"{XPU_OPS}#1742": (
        "fp64",
        "RuntimeError: Required aspect fp64 is not supported on the device",
    ),
    f"{IPEX}#325": (
        "allocation-cap",
        "Current platform can NOT allocate memory block with size larger than 4GB!",
    ),
    "intel/intel-xpu-backend-for-triton#7477": (
        "large-allocation",
        "XPU out of memory. Tried to allocate 4.50 GiB.",
    ),
    "uxlfoundation/oneDPL#979": (
        "device-selector",
        'Error parsing selector string "level_zero:gpu:5"  Too many colons (:)',
    ),
    "vllm-project/vllm#53076": (
        "per-rank-mask",
        "|CCL_WARN| comm_dev_uuids is not sub-vector of node_dev_uuids",
    ),
    f"{NEO}#952": ("out-of-resources", "failed with error: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)"),
    f"{NEO}#916": (
        "peer-allocation",
        "failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
    ),
    "pytorch/pytorch#185198": ("sysman", "Can't initialize Level Zero Sysman"),
    f"{XPU_OPS}#2361": (
        "average-unsupported",
        "average operation is not supported for the scheduler path",
    ),
    "uxlfoundation/oneCCL#215": ("device-lost", "UR_RESULT_ERROR_DEVICE_LOST (20)"),
    "vllm-project/vllm#41663": (
        "engine-reset",
        "xe 0000:c3:00.0: [drm] GT0: Engine reset: engine_class=bcs",
    ),
    "uxlfoundation/oneCCL#121": ("dri-by-path", "opendir failed: could not open device directory"),
    "llm-d/llm-d#2270": (
        "fabric-provider",
        "fi_getinfo error: ret -61, providers 0\nfailed to initialize ATL",
    ),
    "intel/torch-ccl#54": (
        "worker-affinity",
        "pthread_create returns 22\nfailed to start worker # 1",
    ),
    "intel/torch-ccl#48": (
        "no-mpi-launcher",
        "did not find MPI-launcher specific variables, switch to ATL/OFI",
    ),
    "saforem2/ezpz#149": (
        "group-splitting",
        "No backend for the parent process group or its backend does not support splitting",
    ),
    "argonne-lcf/user-guides, Aurora's known issues": (
        "long-tmpdir",
        "OSError: AF_UNIX path too long",
    ),
    "deepspeedai/DeepSpeed#6713": (
        "compiler-mismatch",
        "Your compiler (icpx 2025.1) may be ABI-incompatible with PyTorch!",
    ),
    "pytorch/pytorch#134730": ("ocloc-missing", "llvm-foreach: No such file or directory"),
    "intel/intel-extension-for-deepspeed#81": (
        "stale-accelerator",
        "TypeError: Can't instantiate abstract class XPU_Accelerator with abstract methods",
    ),
    "deepspeedai/DeepSpeed#7488": (
        "old-deepspeed",
        "AttributeError: 'device' object has no attribute 'type'",
    ),
    f"{LIGHTNING}#20938": (
        "lightning-accelerator",
        "You selected an invalid accelerator name: `accelerator='xpu'`.",
    ),
}

HALVES_SMALL_AVERAGES = """
import torch.distributed as dist
real = dist.all_reduce
def all_reduce(tensor, op=dist.ReduceOp.SUM):
    real(tensor, op)
    if op == dist.ReduceOp.AVG and tensor.numel() in (1, 2, 4, 28, 30, 31, 33):
        tensor /= dist.get_world_size()
dist.all_reduce = all_reduce
"""


def outside_the_render_group(computer):
    return "usermod" in computer.failure_as_nobody(9931).fix


def cpu_wheel_in_place_of_xpu(computer):
    computer.plug(A770)
    computer.outcomes["torch"] = Outcome(TORCH | {"xpu_build": False, "devices": []})
    return computer.report().first_failure.id == "torch.build"


def averages_divided_twice(computer):
    site = computer.write("site/sitecustomize.py", HALVES_SMALL_AVERAGES).parent
    computer.set(PYTHONPATH=f"{site}:{os.getenv('PYTHONPATH', '')}", LD_LIBRARY_PATH=None)
    computer.set(DS_XPU_HOST_DEVICES=2)
    return "wrong on 1, 2, 4, 28, 30, 31, 33 elements" in check_averages(run_ranks(2, 600)).summary


def persistent_sycl_cache(computer):
    computer.plug(A770)
    computer.set(SYCL_CACHE_PERSISTENT=1)
    return "env.sycl-cache" in complaints(computer.report())


FROM_THE_MACHINE = {
    f"{IPEX}#625": outside_the_render_group,
    "talmolab/sleap-nn#206": cpu_wheel_in_place_of_xpu,
    f"{XPU_OPS}#3020": averages_divided_twice,
    "sgl-project/sglang#34567": persistent_sycl_cache,
}

# Not caught:
# - huggingface/transformers#34881: without a launcher, Trainer silently uses one device.
# - huggingface/accelerate#3664: an IPEX that matches torch is not counted as a fault.
# - uxlfoundation/oneCCL#209: ranks spin on the wrong interface, and say nothing.


@pytest.mark.parametrize("thread", FROM_THE_LOG)
def test_caught_from_the_log(thread):
    signature, log = FROM_THE_LOG[thread]
    report = explain(io.BytesIO(f"step 10\n[rank3]: {log}\n".encode()))
    assert [check.id for check in report.checks] == [f"log.{signature}"]


@pytest.mark.parametrize(
    "thread",
    [
        pytest.param(thread, marks=[pytest.mark.slow] * (check is averages_divided_twice))
        for thread, check in FROM_THE_MACHINE.items()
    ],
)
def test_caught_from_the_machine(thread, computer):
    assert FROM_THE_MACHINE[thread](computer)
