"""Plans many runs of examples/train.py for one launch."""

import json
from pathlib import Path

from tests.rigs.launch import launch
from tests.rigs.tools import REPO

JOBS = Path(__file__).parent / "jobs"
CONFIGS = REPO / "examples/configs"
SMALL_MODEL = {"layers": 1, "width": 32, "context": 16}


def shipped_config(name):
    return json.loads((CONFIGS / f"{name}.json").read_text())


def write_config(path, config):
    path.write_text(json.dumps(config))
    return path


def arguments(config, checkpoint_dir, **options):
    options = SMALL_MODEL | {"log_every": 1} | options
    options |= {"deepspeed_config": config, "checkpoint_dir": checkpoint_dir}
    return [f"--{name}={value}" for name, value in options.items()]


def launch_examples(plan, job="example.py", **launch_options):
    return launch(JOBS / job, json.dumps(plan), check=False, **launch_options)


def losses(run, name):
    return run.scenario(name)[0]["losses"]
