"""The script's side of `tests.rigs.launch`: sending results back, and running many scenarios."""

import gc
import json
import logging
import os
import sys
import time
import traceback
from contextlib import contextmanager, nullcontext
from logging.handlers import BufferingHandler
from pathlib import Path

from tests.rigs import simulated_xpu

RESULTS_VARIABLE = "TEST_RESULTS_FOLDER"
PATIENCE_SECONDS = 30


def report(result):
    """Make `result` this rank's entry in `Run.results`."""
    path = Path(os.environ[RESULTS_VARIABLE], f"rank{os.environ.get('RANK', 0)}.json")
    unfinished = path.with_suffix(".part")
    unfinished.write_text(json.dumps(result))
    unfinished.rename(path)


def run_scenarios(scenarios, checks_streams=False):
    """Call each function of {name: function} in turn. `Run.scenario(name)` has what it returned.

    A scenario that raises on every rank fails alone, and the next one runs. With
    `checks_streams`, so does one that has a race on the simulated device.
    """
    gc.freeze()  # DeepSpeed collects often, and each pass would walk every imported module
    outcomes = {}
    for name, scenario in scenarios.items():
        started = time.monotonic()
        try:
            with races_refused() if checks_streams else nullcontext():
                outcomes[name] = {"result": scenario()}
        except Exception:
            outcomes[name] = {"error": traceback.format_exc()}
        report(outcomes)
        print(f"scenario {name}: {time.monotonic() - started:.1f} s", flush=True)
        if "error" in outcomes[name] and not _all_ranks_finish(name):
            sys.exit(f"{outcomes[name]['error']}\nThe other ranks are stuck in {name}.")


def races_refused():
    if not simulated_xpu.is_active():
        return nullcontext()
    from tests.rigs.simulated_xpu import races

    return races.refused()


def _all_ranks_finish(name):
    folder = Path(os.environ[RESULTS_VARIABLE])
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        finished = sum(name in json.loads(path.read_text()) for path in folder.glob("rank*.json"))
        if finished == int(os.environ.get("WORLD_SIZE", 1)):
            return True
        time.sleep(0.2)
    return False


@contextmanager
def notices():
    """Yields a list, which afterwards holds what ds_xpu logged meanwhile."""
    handler, lines = BufferingHandler(1000), []
    logging.getLogger("ds_xpu").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("ds_xpu").removeHandler(handler)
        lines += [record.getMessage() for record in handler.buffer]
