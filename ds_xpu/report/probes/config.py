"""Judge a config with DeepSpeed's own parser."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ds_xpu.report.config.job import Job
from ds_xpu.report.probes import Facts


def run(config: dict[str, Any], job: dict[str, Any]) -> Iterator[Facts]:
    yield {"step": "import deepspeed"}
    from ds_xpu.report.config.judge import judge

    yield {"step": "parsing the config"}
    checks, memory = judge(config, Job(**job))
    yield {"checks": [asdict(check) for check in checks], "memory": memory}
