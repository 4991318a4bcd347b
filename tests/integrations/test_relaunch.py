import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import ds_xpu
from ds_xpu.integrations import relaunch
from tests.rigs.launch import launch

JOB = Path(__file__).parent / "jobs" / "restarted.py"
SLURM_TASK = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}


@pytest.mark.slow
def test_the_script_restarts_on_every_xpu_with_its_arguments(tmp_path):
    # torchrun's own parser would take --n for an abbreviation, and drop the bare --.
    arguments = ["0", "--n", "two words", "", "--", "$HOME; 'é'", "${local_rank}$$"]
    run = launch(JOB, *arguments, device="xpu", devices=3, launcher="python", cwd=tmp_path)
    assert run.results == [{"arguments": arguments, "world_size": "3", "folder": str(tmp_path)}] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("7", 7), ("killed", 128 + signal.SIGKILL)])
def test_a_failed_rank_gives_its_exit_status(ending, status):
    run = launch(JOB, ending, device="host", launcher="python", check=False)
    assert run.returncode == status, run.output


@pytest.fixture
def restarts(monkeypatch):
    """The device counts that the test's own process would have been restarted on."""
    counts = []
    monkeypatch.setenv("DS_XPU_HOST_DEVICES", "4")
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setattr(relaunch, "_run_ranks", counts.append)
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    return counts


@pytest.mark.parametrize(
    "variables",
    [
        {"DS_XPU_HOST_DEVICES": "1"},
        {"ZE_AFFINITY_MASK": "2"},
        {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"},
        {"ACCELERATE_DYNAMO_BACKEND": "NO"},
        {"PMI_RANK": "0", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "2"},
        SLURM_TASK | {"SLURM_STEP_NUM_TASKS": "2"},
    ],
    ids=str,
)
def test_nothing_happens_under_a_launcher_or_with_one_device(restarts, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    ds_xpu.use_all_devices()
    assert restarts == []


@pytest.mark.parametrize("variables", [SLURM_TASK, SLURM_TASK | {"SLURM_STEP_NUM_TASKS": "1"}])
def test_a_batch_script_or_a_lone_slurm_task_restarts(restarts, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit):
        ds_xpu.use_all_devices()
    assert restarts == [4]


@pytest.mark.parametrize("session", ["notebook", "prompt"])
def test_an_interactive_session_is_told_what_to_do(restarts, monkeypatch, session):
    if session == "notebook":
        monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=object))
    else:
        monkeypatch.setattr(sys, "argv", [""])
    with pytest.warns(RuntimeWarning, match="uses 1 of 4 devices.*python train.py"):
        ds_xpu.use_all_devices()
    assert restarts == []
