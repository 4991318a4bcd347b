"""Every check of a config's values, in the order in which a job would meet the faults."""

from typing import Any

import deepspeed

from ds_xpu.report.config.features import check_conflicts, check_idle_features
from ds_xpu.report.config.job import Job
from ds_xpu.report.config.keys import check_keys
from ds_xpu.report.config.memory import check_memory
from ds_xpu.report.config.needs import check_needs
from ds_xpu.report.config.parser import check_batch, parse, replicas
from ds_xpu.report.config.source import Config, auto_keys
from ds_xpu.report.findings import Check, count


def judge(config: Config, job: Job) -> tuple[list[Check], list[dict[str, Any]]]:
    """The checks, and the rows of the memory estimate."""
    sound, checks = check_keys(config)
    parsed, refusals = parse(sound)
    checks += refusals
    if parsed is None:
        return checks, []

    if not any(check.status == "fail" for check in checks):
        stage = int(parsed.zero_config.stage)
        summary = f"DeepSpeed {deepspeed.__version__} reads it as ZeRO stage {stage}"
        if autos := auto_keys(config):
            summary += f', with {count(len(autos), "value")} left "auto" for Trainer or Accelerate'
        checks.append(Check("config.parser", "ok", f"{summary}."))
    data_parallel_size = replicas(sound, parsed, job)
    memory_checks, rows = check_memory(parsed, job, data_parallel_size or 1)
    return [
        *checks,
        check_batch(config, data_parallel_size),
        *check_conflicts(parsed, job),
        *check_needs(sound, parsed),
        *check_idle_features(parsed, job),
        *memory_checks,
    ], rows
