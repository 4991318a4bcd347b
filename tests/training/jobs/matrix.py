"""Trains the cases of the matrix that the arguments name."""

import sys
from functools import partial
from pathlib import Path

from tests.rigs.worker import run_scenarios
from tests.training.jobs.start import start_distributed
from tests.training.matrix.cases import CASES
from tests.training.matrix.training import train_case

start_distributed()
run_scenarios(
    {
        case.name: partial(train_case, case, Path(f"nvme{number}"))
        for number, case in enumerate(CASES)
        if case.name in sys.argv[1:]
    }
)
