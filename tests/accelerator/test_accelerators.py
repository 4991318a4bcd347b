import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.rigs.launch import environment, launch

JOBS = Path(__file__).parent / "jobs"
# Graphs, doubles and Level Zero's page tables need hardware. All are DeepSpeed's own code.
NOT_CALLED = [
    "DoubleTensor",
    "capture_to_graph",
    "create_graph",
    "register_host_memory",
    "replay_graph",
    "supports_nvtx_domain",
    "unregister_host_memory",
]
both = pytest.mark.parametrize("device", ["host", "simulated"])


@cache
def run(device):
    return launch(JOBS / "use_accelerator.py", device=device, ranks=2, devices=4)


@both
def test_the_whole_interface_returns_what_deepspeed_expects(device):
    assert run(device).scenario("return_types") == [{"wrong": [], "not_called": NOT_CALLED}] * 2


@pytest.mark.parametrize(
    ("device", "names", "backend"),
    [("host", ["cpu", "cpu"], "gloo"), ("simulated", ["xpu:0", "xpu:1"], "xccl")],
)
def test_a_rank_counts_its_nodes_ranks_and_is_unbound_by_default(device, names, backend):
    cpus = len(os.sched_getaffinity(0))
    assert run(device).scenario("identity") == [
        {"device": name, "index": index, "count": 2, "backend": backend, "cpus": cpus}
        for index, name in enumerate(names)
    ]


@both
def test_ranges_reach_torchs_profiler(device):
    outer = "profiler_ranges.<locals>.outer"
    assert run(device).scenario("profiler_ranges")[0] == {outer: None, "inner": outer}


@both
def test_the_generator_can_be_forked(device):
    for inside, after in run(device).scenario("forked_rng"):
        assert inside == after


@both
def test_fp16_trains(device):
    for first, second in run(device).scenario("fp16_step"):
        assert second < first


def test_precisions_follow_the_device():
    expected = [[False, True], False, ["torch.float32", "torch.bfloat16"]]
    assert run("simulated").scenario("precisions")[0] == expected


def test_peaks_can_be_reset():
    assert run("simulated").scenario("memory")[0] == [64, 64]


def test_free_memory_is_the_drivers_or_an_announced_estimate():
    assert run("simulated").scenario("free_memory") == [[12345, True]] * 2
    assert run("simulated").output.count("cannot report free memory") == 2


def test_the_default_stream_is_not_the_current_one():
    assert run("simulated").scenario("default_stream") == [[True, False]] * 2


def test_pinning_raises_no_warning():
    assert run("simulated").scenario("pinning")[0] == [False, True]


@pytest.mark.slow
def test_more_ranks_than_devices_are_refused_under_any_launcher():
    refused = launch(JOBS / "use_accelerator.py", ranks=2, devices=1, check=False)
    assert refused.returncode != 0
    assert "has 2 ranks here" in refused.output
    assert "offers 1 host device(s)" in refused.output


@pytest.mark.slow
@pytest.mark.parametrize("asked", [None, 2])
def test_host_ranks_share_the_cores_unless_told_otherwise(asked):
    cpus = len(os.sched_getaffinity(0))
    variables = environment("host") | {"RANK": "0", "LOCAL_RANK": "0"}
    variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE"), str(cpus))
    del variables["OMP_NUM_THREADS"]
    if asked:
        variables |= {"OMP_NUM_THREADS": str(asked), "MKL_DYNAMIC": "FALSE"}
    script = "import os, torch; print(torch.get_num_threads(), os.environ['DPCPP_CPU_NUM_CUS'])"
    output = subprocess.check_output([sys.executable, "-c", script], env=variables)
    assert list(map(int, output.split())) == [asked or 1] * 2
