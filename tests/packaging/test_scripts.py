"""scripts/quickstart.sh for real, and what scripts/install.sh asks of pip on other machines."""

import re

import pytest

from tests.rigs.launch import free_port, real_xpus

# Found before the real pip, since `python -m` looks in the current folder first.
RECORDING_PIP = """
import os, sys
if sys.argv[1] == "install":
    print("pip", *sys.argv[3:])
    sys.exit(sys.argv[-1].startswith("torch") and "--index-url" not in sys.argv
             and "ONLY_ON_PYTORCH_INDEX" in os.environ)
"""
GPUS = {
    "Arc A770": ("03:00.0", "0x56a0"),
    "Lunar Lake": ("00:02.0", "0x64a0"),
    "UHD 630": ("00:02.0", "0x3e92"),
}


def quickstart(fresh, checkout, *arguments, **options):
    script = checkout / "scripts/quickstart.sh"
    return fresh.run(
        script, *arguments, MASTER_PORT=free_port(), DS_XPU_HOST_DEVICES=None, **options
    )


@pytest.mark.slow
@pytest.mark.skipif(real_xpus() > 0, reason="this machine has an Intel GPU")
def test_without_a_gpu_the_quickstart_says_so_and_trains_on_four_host_ranks(fresh, checkout):
    output = quickstart(fresh, checkout, "--steps=20")

    assert "torch sees no Intel GPU" in output
    assert "with ZeRO-2 on 4 x cpu" in output
    first, second = map(float, re.findall(r"loss (\S+) .* tokens/s", output))
    assert second < first - 0.5
    assert (fresh.path / "checkpoints/zero2/latest").read_text() == "global_step20"


def test_the_quickstart_uses_as_many_gpus_as_there_are(fresh, checkout):
    output = quickstart(fresh, checkout, "--steps=1", "--width=16", device="simulated", devices=1)
    assert "with ZeRO-2 on 1 x xpu" in output


@pytest.fixture
def pip_calls(fresh, checkout):
    """Runs install.sh on a made-up machine, and returns what it told pip to install."""
    (fresh.packages / "borrowed.pth").unlink()
    (checkout / "pip.py").write_text(RECORDING_PIP)
    pci = checkout / "ds_xpu/hardware/pci.py"
    assert 'Path("/sys")' in pci.read_text()
    pci.write_text(pci.read_text().replace('Path("/sys")', 'Path("sys")'))

    def install(*arguments, gpu=None, torch=None, **variables):
        if gpu:
            address, pci_id = GPUS[gpu]
            device = checkout / f"sys/bus/pci/devices/0000:{address}"
            device.mkdir(parents=True)
            for name, value in {"vendor": "0x8086", "class": "0x030000", "device": pci_id}.items():
                (device / name).write_text(value)
        if torch:
            metadata = fresh.packages / f"torch-{torch}.dist-info/METADATA"
            metadata.parent.mkdir()
            metadata.write_text(f"Name: torch\nVersion: {torch}\n")
        output = fresh.run(checkout / "scripts/install.sh", *arguments, **variables)
        return re.findall(r"^pip (\S.*)", output, re.MULTILINE)

    return install


FOR_CPU = ["torch==2.13.0+cpu", "--editable .[host]"]
FOR_XPU = ["torch==2.13.0+xpu", "--editable ."]


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({}, FOR_CPU),
        ({"gpu": "Arc A770"}, FOR_XPU),
        ({"gpu": "Lunar Lake"}, FOR_XPU),
        ({"gpu": "UHD 630"}, FOR_CPU),
        ({"TORCH_BUILD": "xpu"}, FOR_XPU),
        ({"gpu": "Arc A770", "TORCH_BUILD": "cpu"}, FOR_CPU),
        ({"gpu": "Arc A770", "torch": "2.13.0+cpu"}, FOR_XPU),
        ({"torch": "2.14.0+xpu"}, ["--editable ."]),
    ],
    ids=str,
)
def test_the_torch_build_suits_the_machine(pip_calls, machine, expected):
    assert pip_calls(**machine) == expected


def test_extras_are_passed_on(pip_calls):
    assert pip_calls("dev,lightning")[-1] == "--editable .[host,dev,lightning]"


def test_pytorchs_index_is_the_second_choice(pip_calls):
    assert pip_calls(ONLY_ON_PYTORCH_INDEX=1)[:2] == [
        "torch==2.13.0+cpu",
        "--index-url https://download.pytorch.org/whl/cpu torch==2.13.0+cpu",
    ]


def test_an_unknown_torch_build_is_refused(fresh, checkout):
    output = fresh.run(checkout / "scripts/install.sh", TORCH_BUILD="cuda", check=False)
    assert "TORCH_BUILD must be xpu or cpu, not 'cuda'" in output
