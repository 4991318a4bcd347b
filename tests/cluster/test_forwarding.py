import pytest

from ds_xpu import settings
from ds_xpu.hardware.selector import SELECTOR
from ds_xpu.launch.forwarding import forwarded
from ds_xpu.patches import registry


def test_every_variable_of_ours_travels():
    switches = {patch.switch for patch in registry.declared().values() if patch.switch}
    names = [*settings.SWITCHES, *settings.VALUES, *switches]
    assert "DS_XPU_FUSED_STEP" in names
    assert forwarded(dict.fromkeys(names, "0"), []) == names


def test_a_selector_travels_unless_it_numbers_the_head_nodes_devices():
    assert forwarded({SELECTOR: "opencl:gpu;level_zero:gpu"}, []) == [SELECTOR]
    assert forwarded({SELECTOR: "level_zero:0,1"}, []) == []


def test_one_ranks_values_stay_behind():
    names = ["CCL_LOCAL_RANK", "I_MPI_INFO_NUMA_NODE_MAP", "ZE_AFFINITY_MASK", "FILE", "I_MPI_ROOT"]
    assert forwarded(dict.fromkeys(names, "1"), []) == ["I_MPI_ROOT"]


@pytest.mark.parametrize("arguments", [["--launcher", "SLURM", "x.py"], ["--launcher=mpich"]])
def test_launchers_that_copy_the_environment_are_left_to_it(arguments):
    assert forwarded({"CCL_WORKER_AFFINITY": "4,5"}, arguments) == []


def test_a_value_that_the_remote_shell_would_change_is_refused():
    with pytest.raises(ValueError, match=r"DS_XPU_CACHE=.*shell would act on the \$"):
        forwarded({"DS_XPU_CACHE": "/scratch/$USER"}, ["--launcher_args=-k"])
