"""Judge a config with DeepSpeed itself."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ds_xpu.commands.child import Facts
from ds_xpu.commands.findings import UsageError
from ds_xpu.planner.config.job import Job


def run(config: dict[str, Any], job: dict[str, Any]) -> Iterator[Facts]:
    yield {"step": "import deepspeed"}
    from ds_xpu.planner.config.judge import judge

    yield {"step": "trying the config"}
    try:
        yield asdict(judge(config, Job.from_json(job)))
    except UsageError as error:
        yield {"refusal": str(error)}
