"""Every kernel, loaded and submitted by the product's ops on Intel's real GPU driver."""

import os
import re
import subprocess
import sys
from functools import cache
from itertools import product
from pathlib import Path

import pytest

from tests.rigs import gpu_driver
from tests.rigs.gpu_driver import trace
from tests.rigs.launch import environment, launch
from tests.rigs.tools import REPO

pytestmark = pytest.mark.slow

JOB = Path(__file__).parent / "jobs" / "on_gpu_driver.py"
BUILD = """
from ds_xpu.runtime.programs import PROGRAMS, build
from tests.runtime.faulty_kernels import FAULTY
for program in (*PROGRAMS, FAULTY):
    program.cpu_layout or build(program)
"""
WITH_FAULTS = [("Max", "V1"), ("Battlemage", "V2")]
DEVICE_MEMORY = 2  # ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE
WAITS = re.compile(r"Synchronize")
BUILDS = re.compile(r"zeModule|zeKernelCreate")
LAUNCHES = re.compile(r"AppendLaunchKernel")


@pytest.fixture(scope="module")
def run_on():
    paths = f"{environment('simulated')['PYTHONPATH']}{os.pathsep}{gpu_driver.pinned_runtime()}"
    # Ahead of time, as the compiler's own process would start on the system's libc.
    variables = os.environ | {"PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", BUILD], env=variables, cwd=REPO, check=True)

    @cache
    def run(gpu, adapter):
        variables = {"PYTHONPATH": paths, "SYCL_UR_USE_LEVEL_ZERO_V2": f"{adapter == 'V2':d}"}
        variables["MALLOC_PERTURB_"] = "85"  # so that no output starts out with a right answer
        flags = ["--faults"] * ((gpu, adapter) in WITH_FAULTS)
        options = {"device": "simulated", "ranks": 1, "launcher": "python"}
        with gpu_driver.driver(gpu) as rig:
            finished = launch(JOB, *flags, env=rig | trace.VARIABLES | variables, **options)
        assert finished.scenario("surroundings")[0]["v2"] == (adapter == "V2")
        return lambda name: finished.scenario(name)[0]

    return run


@pytest.fixture(params=list(product(gpu_driver.GPUS, ["V1", "V2"])), ids=" ".join)
def result(request, run_on):
    return run_on(*request.param)


@pytest.fixture(params=WITH_FAULTS, ids=" ".join)
def result_with_faults(request, run_on):
    return run_on(*request.param)


def calls(step, pattern):
    return [arguments for _, name, arguments in step["calls"] if pattern.search(name)]


def step_faults(step):
    found = {
        "waits": calls(step, WAITS),
        "builds": calls(step, BUILDS),
        "is refused": [call for call in step["calls"] if call[0] not in ("SUCCESS", "NOT_READY")],
    }
    return {fault for fault, evidence in found.items() if evidence}


def kernel_faults(facts):
    # Our kernels get addresses as integers. The driver makes tensors resident only if SYCL has
    # allowed that, and the compiler has seen that an integer is used as an address.
    seen = re.search(r"indirect_stateless_count: +[1-9]|is_ptr: +true", facts["info"])
    found = {
        "spills": facts["spilled"],
        "scratch": facts["private"] or "per_thread_memory_buffers" in facts["info"],
        "not resident": not (seen and facts["indirect_access"] & DEVICE_MEMORY),
        "sub-group": facts["sub_group_size"] != 16,
        "arguments": facts["arguments"] != 1,
        "company": len(re.findall(r"- name: +__sycl_kernel_\w+\n +user_attr", facts["info"])) != 1,
    }
    return {fault for fault, evidence in found.items() if evidence}


def test_the_runtime_is_torchs_and_addresses_are_a_gpus(result, request):
    assert result("surroundings")["runtime"] == "2026.0.0"
    # An integrated GPU has the host's addresses.
    assert (result("surroundings")["address"] > 2**63) == ("Panther Lake" not in request.node.name)


def test_every_kernel_is_submitted_by_its_op(result):
    submitted = set()
    for name, case in result("every_case").items():
        for step in (case["first"], case["later"]):
            assert set(step["launches"]) == set(case["declared"]), name
            assert len(calls(step, LAUNCHES)) == sum(step["launches"].values()), name
        assert "is refused" not in step_faults(case["first"]), name
        submitted.update(case["first"]["launches"])
    assert submitted == set(result("every_kernel"))


def test_kernels_are_built_for_large_tensors_and_to_round_as_torchs_do(result):
    steps = [case["first"] for case in result("every_case").values()]
    builds = [each for step in steps for each in calls(step, re.compile("zeModuleCreate"))]
    assert len(builds) == len(result("every_kernel"))
    for option in ("greater-than-4GB-buffer-required", "fp32-correctly-rounded-divide-sqrt"):
        assert all(option in each for each in builds)


def test_no_kernel_spills_uses_scratch_or_misses_its_tensors(result):
    faults = {name: kernel_faults(facts) for name, facts in result("every_kernel").items()}
    assert {name: found for name, found in faults.items() if found} == {}


def test_later_steps_neither_wait_nor_build(result):
    steps = {name: case["later"] for name, case in result("every_case").items()}
    steps |= dict(enumerate(result("optimizer_steps")[1:]))
    assert {name: step_faults(step) for name, step in steps.items() if step_faults(step)} == {}
    assert all(calls(step, LAUNCHES) for step in steps.values())


def test_a_driver_that_computes_nothing_trips_the_check_at_first_use(result):
    outcome = result("first_use")
    assert re.search(
        r"REQUIRE_KERNELS is set, but the kernel lion_fp32 failed its check on Intel.*, id \w+, "
        r"driver \d.*values are wrong. Please report",
        outcome["required"],
    )
    (warning,) = outcome["warnings"]
    assert "slower torch ops" in warning and "Please report" in warning
    assert outcome["results"] == [[0.5] * 3] * 2


def test_no_kernel_passes_its_check_without_computing(result_with_faults):
    assert result_with_faults("every_first_use") == []


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [("scratch", "scratch"), ("spills", "spills"), ("no_pointers", "not resident")],
)
def test_a_faulty_kernel_is_noticed(result_with_faults, kernel, fault):
    assert fault in kernel_faults(result_with_faults("faults")[kernel])


@pytest.mark.parametrize(
    ("action", "fault"),
    [
        ("item", "waits"),
        ("copy to the host", "waits"),
        ("copy from pageable memory", "waits"),
        ("synchronize", "waits"),
        ("build", "builds"),
        ("refused call", "is refused"),
    ],
)
def test_a_faulty_step_is_noticed(result_with_faults, action, fault):
    assert step_faults(result_with_faults("faults")[action]) == {fault}
