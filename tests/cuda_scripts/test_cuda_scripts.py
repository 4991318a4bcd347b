"""DS_XPU_MAP_CUDA, and what a script for CUDA is told without it."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch

JOBS = Path(__file__).with_name("jobs")
MAPPED = {"device": "xpu", "env": {"DS_XPU_MAP_CUDA": "1"}}
IDIOMS = [
    *("spellings", "questions", "libraries_get_the_truth", "memory_streams_and_seeds"),
    *("mixed_precision", "files", "compilers", "profiler", "what_cannot_be_mapped"),
    *("transformers_settings", "visible_devices", "defaults", "loaders", "data_parallel"),
    *("optimizers", "lightning"),
]


@pytest.fixture(scope="module")
def idioms():
    return launch(JOBS / "idioms.py", ranks=1, devices=2, launcher="python", **MAPPED)


@pytest.mark.parametrize("name", IDIOMS)
def test_the_checks_of_each_idiom_hold(idioms, name):
    assert idioms.scenario(name) == [None]


@pytest.mark.parametrize(
    ("launcher", "nodes"),
    [
        ("deepspeed", 1),
        pytest.param("torchrun", 1, marks=pytest.mark.slow),
        pytest.param("accelerate", 1, marks=pytest.mark.slow),
        pytest.param("deepspeed", 2, marks=pytest.mark.slow),
    ],
)
def test_a_script_for_cuda_trains_on_our_zero(launcher, nodes):
    run = launch(JOBS / "train.py", launcher=launcher, nodes=nodes, ranks=2 // nodes, **MAPPED)
    for rank, found in enumerate(run.results):
        assert found["backend"] == "nccl"
        assert found["output"] == [True, rank % (2 // nodes), "torch.bfloat16"]
        assert found["wrapper"].startswith("ds_xpu.zero")
        assert found["losses"][-1] < found["losses"][0]
    first, second = run.results
    assert first["gradient"] == second["gradient"]
    (listed,) = (line for line in run.output.splitlines() if "mapped these" in line)
    assert "nccl" in listed and "torch.cuda.set_device" in listed


def test_without_the_switch_each_error_names_it():
    (found,) = launch(JOBS / "unmapped.py", device="xpu", ranks=1, launcher="python").results
    assert found["seen"] == [False, "cuda"]
    assert [error for error in found["errors"] if "Set DS_XPU_MAP_CUDA=1" not in error] == []
    assert "peft asks for CUDA" in found["library"] and "DS_XPU_MAP_CUDA" not in found["library"]
