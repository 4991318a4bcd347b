"""The stock `deepspeed` command on four simulated XPUs. Each worker just prints its mask."""

import subprocess

import pytest

from tests.rigs.launch import BIN, environment

pytestmark = pytest.mark.slow

PRINT_MASK = ["--no_python", "--no_local_rank", "sh", "-c", "echo worker got $ZE_AFFINITY_MASK"]


def deepspeed(*options, mask, **variables):
    done = subprocess.run(
        [BIN / "deepspeed", *options, *PRINT_MASK],
        env=environment("simulated", devices=4) | {"ZE_AFFINITY_MASK": mask, **variables},
        capture_output=True,
        text=True,
    )
    lines = done.stdout.splitlines()
    return done, [line.split()[-1] for line in lines if line.startswith("worker got")]


@pytest.mark.parametrize(
    ("option", "mask", "expected"),
    [
        ("--include=localhost:0,2", "3,1,2", ["1,3", "1,3"]),
        ("--exclude=localhost:1", "0.0,0.1,2.0", ["0.0,0.1"]),
    ],
)
def test_filters_pick_within_the_mask(option, mask, expected):
    done, masks = deepspeed(option, mask=mask, ZE_FLAT_DEVICE_HIERARCHY="COMPOSITE")
    assert (done.returncode, masks) == (0, expected), done.stderr


@pytest.mark.parametrize(
    ("mask", "phrases"),
    [
        ("2,3", ["asks for 3 device(s)", "offers 2 XPU(s) with ZE_AFFINITY_MASK=2,3", "fewer"]),
        ("7", ["ZE_AFFINITY_MASK=7 selects none of the 4 XPU(s)", "from 0 to 3"]),
    ],
)
def test_missing_devices_stop_the_job_before_any_worker(mask, phrases):
    done, masks = deepspeed("--num_gpus=3", mask=mask)
    assert done.returncode != 0
    assert masks == []
    for phrase in phrases:
        assert phrase in done.stderr.splitlines()[-1]


def test_a_hostfile_that_is_named_must_exist():
    done, masks = deepspeed("--hostfile=absent", mask="0")
    assert done.returncode != 0 and masks == []
    assert "there is no file absent" in done.stderr


def test_a_hostfile_as_windows_saves_it(tmp_path):
    (tmp_path / "hosts").write_bytes("localhost slots=1\r\n\r\n".encode("utf-8-sig"))
    options = [f"--hostfile={tmp_path}/hosts", "--no_ssh_check", "--master_addr=127.0.0.1"]
    done, masks = deepspeed(*options, "--include=localhost:0", mask="2")
    assert (done.returncode, masks) == (0, ["2"]), done.stderr


def test_a_launcher_that_is_killed_is_a_failure():
    command = [BIN / "deepspeed", "--num_gpus=1", *PRINT_MASK[:-1], "kill -9 $PPID"]
    assert subprocess.run(command, env=environment("host")).returncode == 128 + 9
