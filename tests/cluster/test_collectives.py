import os
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest

from ds_xpu.launch import hazards, rank
from ds_xpu.launch.collectives import BACKEND, choose_backend, transport_variables
from ds_xpu.launch.placement import Placement
from tests.cluster.conftest import build_with_oneccl
from tests.rigs.launch import launch
from tests.rigs.tools import REPO, TOOLS

ONE_NODE = Placement("torch", 1, 3, 1, 3)
EVERY_CPU = range(os.cpu_count())


@pytest.mark.parametrize(
    ("asked", "has_xccl", "backend"),
    [("", True, "xccl"), ("", False, "ccl"), (" CCL ", True, "ccl")],
)
def test_ccl_serves_only_when_asked_for_or_needed(environ, asked, has_xccl, backend):
    environ[BACKEND] = asked
    assert choose_backend(has_xccl=has_xccl, has_ccl=True) == backend


@pytest.mark.parametrize(
    ("asked", "has_xccl", "has_ccl", "cause"),
    [
        ("ccl", True, False, "needs the oneccl_bind_pt"),
        ("xccl", False, True, "no xccl"),
        ("", False, False, "no xccl"),
        ("nccl", True, True, "neither"),
    ],
)
def test_a_missing_backend_is_never_swapped_for_another(environ, asked, has_xccl, has_ccl, cause):
    environ[BACKEND] = asked
    with pytest.raises((RuntimeError, ValueError), match=cause):
        choose_backend(has_xccl=has_xccl, has_ccl=has_ccl)


def test_loopback_is_only_for_one_node():
    assert transport_variables(ONE_NODE, {}, EVERY_CPU)["CCL_KVS_IFACE"] == "lo"
    assert "lo" not in transport_variables(Placement("torch", 1, 6, 1, 3), {}, EVERY_CPU).values()


def test_a_site_that_runs_oneccl_over_mpi_keeps_that_transport():
    site = {"CCL_PROCESS_LAUNCHER": "pmix"}
    assert "CCL_ATL_TRANSPORT" not in transport_variables(ONE_NODE, site, EVERY_CPU)


def test_a_sites_own_oneccl_is_not_given_the_wheels_providers(oneccl, monkeypatch):
    monkeypatch.syspath_prepend(oneccl[1])
    assert "FI_PROVIDER_PATH" in transport_variables(ONE_NODE, {}, EVERY_CPU)
    assert "FI_PROVIDER_PATH" not in transport_variables(ONE_NODE, {"CCL_ROOT": "/x"}, EVERY_CPU)


def test_oneccls_threads_stay_inside_a_restricted_cpu_set(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    assert transport_variables(ONE_NODE, {}, {8, 9})["CCL_WORKER_AFFINITY"] == "9,8,9"
    assert "CCL_WORKER_AFFINITY" not in transport_variables(ONE_NODE, {}, range(64))


@pytest.fixture
def all_reduce(oneccl, monkeypatch, tmp_path):
    """The first rank's output from the real oneCCL, given our defaults and then these changes."""
    monkeypatch.syspath_prepend(oneccl[1])

    def run(program=oneccl[0], **changes):
        ranks = []
        for number in 0, 1:
            variables = transport_variables(Placement("torch", number, 2, number, 2), {}, EVERY_CPU)
            variables |= {"RANK": str(number), "WORLD_SIZE": "2", "CCL_YIELD": "sleep", **changes}
            variables = {name: value for name, value in variables.items() if value is not None}
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            command = [program, tmp_path / "meeting"]
            ranks.append(subprocess.Popen(command, env=variables, cwd=tmp_path, **streams))
        try:
            return ranks[0].communicate(timeout=120)[0]
        finally:
            for each in ranks:
                each.kill()
                each.communicate()

    return run


def test_our_defaults_start_the_oneccl_that_torch_pins(all_reduce):
    output = all_reduce(CCL_LOG_LEVEL="debug")
    assert "sum=3" in output
    assert "level-zero lib path: libze_loader.so.1" in output
    assert "could not open the library" not in output
    assert "provider: tcp" in output


def test_left_alone_oneccl_asks_for_the_development_package(all_reduce):
    output = all_reduce(CCL_LOG_LEVEL="debug", CCL_ZE_LIBRARY_PATH=None)
    assert "level-zero lib path: libze_loader.so\n" in output


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("CCL_PROCESS_LAUNCHER", "pmix", "could not initialize PMIX"),
        ("CCL_ATL_TRANSPORT", "mpi", "Fatal error in"),
        ("FI_PROVIDER_PATH", "/lib/libfabric", "fi_getinfo error: ret -61"),
    ],
)
def test_what_we_warn_of_does_break_oneccl(all_reduce, environ, caplog, name, value, error):
    assert error in all_reduce(**{name: value})
    environ.update({name: value, "TORCHELASTIC_RUN_ID": "none"})
    rank.warn_of_hazards()
    rank.warn_of_hazards()
    (warning,) = caplog.messages
    assert f"{name}={value}" in warning and warning.endswith(f"unset {name}")


def test_a_sites_settings_for_mpi_get_no_warning_under_mpi(environ, caplog):
    environ.update(CCL_PROCESS_LAUNCHER="pmix", CCL_ATL_TRANSPORT="mpi", PALS_RANKID="0")
    rank.warn_of_hazards()
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("name", "value", "breaks"),
    [
        ("PYTORCH_ALLOC_CONF", "expandable_segments:True", True),
        ("PYTORCH_ALLOC_CONF", "max_split_size_mb:64, expandable_segments : true", True),
        ("PYTORCH_ALLOC_CONF", "expandable_segments:False", False),
    ],
)
def test_expandable_segments_are_found(name, value, breaks):
    found = [hazard.variables for hazard in hazards.under_any_launcher({name: value})]
    assert found == [[name]] * breaks


@pytest.mark.parametrize("name", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"])
def test_cudas_expandable_segments_are_kept_from_the_xpu(environ, caplog, name):
    environ[name] = value = "max_split_size_mb:64,expandable_segments:True"
    with patch("torch._C._accelerator_setAllocatorSettings") as settings:
        rank.warn_of_hazards()
    settings.assert_called_once_with("max_split_size_mb:64,expandable_segments:False")
    assert environ[name] == value and "goes without it" in caplog.text


@pytest.mark.parametrize("sums_are_right", [True, False])
def test_the_general_form_is_refused_unless_collectives_work(sums_are_right):
    variables = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    job = Path(__file__).parent / "jobs/expandable.py"
    run = launch(job, int(sums_are_right), device="simulated", env=variables, check=False)
    assert (run.returncode == 0) == sums_are_right
    assert ("all-reduce of 8 float32 values is wrong" in run.output) != sums_are_right


def test_our_defaults_serve_the_c_api_that_torch_2_14_uses(all_reduce, tmp_path):
    program = build_with_oneccl("c_api.cpp", "libccl.so.2", tmp_path)
    # The plugin's own search path hides the program's. Under torch these are loaded already.
    found = f"{TOOLS / 'oneccl-2022/lib'}:{TOOLS / 'sycl-2026.0/lib'}"
    output = all_reduce(program, CCL_PLUGIN="ONECCL_LEGACY_CPU", LD_LIBRARY_PATH=found)
    assert "sum=3 gathered=1,2 scattered=3" in output


@pytest.mark.parametrize("folders", [["venv", "site"], ["venv"]])
def test_the_pbs_example_prefers_the_sites_mpiexec_to_the_one_that_came_with_torch(
    tmp_path, folders
):
    path = tmp_path / "system"
    path.mkdir()
    for tool in "bash", "uniq", "dirname", "grep":
        (path / tool).symlink_to(f"/usr/bin/{tool}")
    for program in ["venv/python", *(f"{folder}/mpiexec" for folder in folders)]:
        (tmp_path / program).parent.mkdir(exist_ok=True)
        (tmp_path / program).write_text('#!/bin/sh\necho "$0"\n')
        (tmp_path / program).chmod(0o755)
    (tmp_path / "nodes").write_text("node1\n")
    variables = {"PBS_O_WORKDIR": tmp_path, "PBS_NODEFILE": tmp_path / "nodes"}
    variables["PATH"] = ":".join(str(tmp_path / folder) for folder in [*folders, "system"])
    ran = subprocess.check_output(REPO / "examples/cluster/pbs.sh", env=variables, text=True)
    assert Path(ran.strip()).parent.name == folders[-1]
