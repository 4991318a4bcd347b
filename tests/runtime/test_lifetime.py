from pathlib import Path

import pytest

from tests.rigs.launch import launch

STEPS = 10_000


@pytest.fixture(scope="module", params=["host", pytest.param("xpu", marks=pytest.mark.slow)])
def run(request):
    job = Path(__file__).parent / "jobs" / "lifetime.py"
    return launch(job, STEPS, device=request.param, ranks=1, launcher="python", check=False)


def test_long_runs_leak_nothing(run):
    for op, (memory, files, threads, launches) in run.scenario("long runs")[0].items():
        assert launches >= STEPS, op
        assert memory < 64 * STEPS, op  # less than the smallest thing a launch allocates
        assert max(files, threads) <= 0, op


def test_two_threads_keep_their_own_arguments(run):
    assert run.scenario("two threads") == [[[0.5], [-1.0]]]


def test_a_child_forked_after_import_runs_kernels(run):
    assert run.scenario("fork after import") == [0]


def test_a_child_forked_after_a_launch_is_refused_rather_than_hung(run):
    assert run.scenario("fork after launch") == [3]


def test_exit_with_work_queued_is_clean(run):
    assert run.returncode == 0, run.output
