"""The recipes resume the folders that those of release 0.3, commit 9b2bb1d, wrote."""

import json
import shutil
from pathlib import Path

import pytest

from tests.recipes.test_recipes import ENVIRONMENT, JOB
from tests.rigs.launch import launch

RELEASED = Path(__file__).parent / "data/release-0.3"
# Each job's command, and the losses of its four steps. Its checkpoint is of the second.
JOBS = json.loads((RELEASED / "jobs.json").read_text())


@pytest.mark.slow
def test_each_recipe_goes_on_as_it_would_have(tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    plan = {name: [*job["command"], "--resume"] for name, job in JOBS.items()}
    run = launch(JOB, json.dumps(plan), ranks=1, cwd=tmp_path, env=ENVIRONMENT)
    for name, job in JOBS.items():
        (found,) = run.scenario(name)
        assert found["steps_taken"] == 2
        assert found["losses"] == pytest.approx(job["losses"], rel=0.01), name
