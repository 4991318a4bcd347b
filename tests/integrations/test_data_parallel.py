from pathlib import Path

import pytest

from tests.rigs.launch import launch

JOB = Path(__file__).parent / "jobs" / "data_parallel.py"


@pytest.fixture(scope="module")
def run():
    return launch(JOB, device="xpu", devices=3, launcher="python", check=False)


@pytest.mark.parametrize(
    "scenario",
    [
        "bert_with_an_uneven_batch",
        "gpt2_with_tied_weights_and_a_cache",
        "recurrent_layer_along_dimension_one",
        "forward_replaced_on_the_instance",
        "each_device_gets_a_share",
        "nested_arguments_and_results",
        "autocast_and_no_grad_reach_the_replicas",
        "the_first_replica_updates_the_buffers",
        "replicas_are_freed_without_the_collector",
        "mistakes_are_named",
    ],
)
def test_data_parallel(run, scenario):
    assert len(run.scenario(scenario)) == 1  # the job holds the assertions, and this raises them
