"""Runs the scenarios of tests/zero whose names match the argument, a pattern."""

import re
import sys
from functools import partial

from deepspeed.utils import groups

from tests.rigs.worker import run_scenarios
from tests.training.jobs.start import start_distributed
from tests.zero import costs, features, low_memory, sameness

SCENARIOS = costs.SCENARIOS | features.SCENARIOS | low_memory.SCENARIOS | sameness.SCENARIOS


def run(name):
    groups.mpu = None  # an earlier engine's would otherwise serve the next
    return SCENARIOS[name]()


start_distributed()
chosen = {name: partial(run, name) for name in SCENARIOS if re.match(sys.argv[1], name)}
run_scenarios(chosen, checks_streams=True)
