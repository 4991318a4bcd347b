"""`histories.py EXAMPLES SEED` runs the property. Every rank draws the same examples."""

import itertools
import sys
import traceback

import torch.distributed as dist
from hypothesis import HealthCheck, given, seed, settings

from tests.rigs.worker import races_refused, run_scenarios
from tests.training.jobs.start import start_distributed
from tests.truth import draws
from tests.truth.job import Job

EXAMPLES, SEED = map(int, sys.argv[1:3])
numbers = itertools.count()


@seed(SEED)
@settings(
    max_examples=EXAMPLES,
    deadline=None,
    database=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
@given(draws.MODELS, draws.CONFIGS, draws.histories(with_universal=EXAMPLES > 100))
def training_equals_plain_torch(model, config, history):
    failure, failures = None, [None] * dist.get_world_size()
    try:
        with races_refused():
            Job(model, config, f"checkpoints{next(numbers)}").live(history)
    except Exception:
        failure = traceback.format_exc()
    # So that the ranks shrink a failure in step with each other.
    dist.all_gather_object(failures, failure)
    assert not any(failures), next(filter(None, failures))


def run():
    training_equals_plain_torch()
    return next(numbers)


start_distributed()
run_scenarios({"histories": run})
