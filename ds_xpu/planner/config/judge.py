"""Every check of a config's values, in the order in which a job would meet the faults."""

from dataclasses import replace

import deepspeed

from ds_xpu.commands.findings import Check, count
from ds_xpu.planner.config.features import check_conflicts, check_idle_features
from ds_xpu.planner.config.job import Job
from ds_xpu.planner.config.keys import check_keys
from ds_xpu.planner.config.memory import Verdict, check_memory
from ds_xpu.planner.config.needs import check_needs
from ds_xpu.planner.config.parser import check_batch, parse, replicas
from ds_xpu.planner.config.source import Config, auto_keys
from ds_xpu.planner.config.trainer import check_for_trainer, fill_auto
from ds_xpu.planner.config.trial import try_config
from ds_xpu.planner.memory import open_model


def judge(config: Config, job: Job) -> Verdict:
    model = open_model(job.model) if job.model else None
    sound, checks = check_keys(config)
    filled = fill_auto(sound, model.hidden_size if model else None)
    parsed, refusals = parse(filled)
    checks += refusals
    if parsed is None:
        return Verdict(checks)

    if not _any_fails(checks):
        stage = int(parsed.zero_config.stage)
        summary = f"DeepSpeed {deepspeed.__version__} reads it as ZeRO stage {stage}"
        if autos := auto_keys(config):
            summary += f', with {count(len(autos), "value")} left "auto" for Trainer or Accelerate'
        checks.append(Check("config.parser", "ok", f"{summary}."))
    data_parallel_size = replicas(sound, parsed, job)
    batch = check_batch(config, data_parallel_size)
    if batch.status == "ok":
        parsed.settle_batch(data_parallel_size or 1)
    checks += [batch, *check_for_trainer(config), *check_conflicts(parsed, job)]
    checks += check_needs(sound, parsed)
    if _any_fails(checks):
        checks.append(Check("config.trial", "skip", "Not tried, as it would stop at that failure."))
    else:
        checks.append(try_config(filled, parsed.gradient_accumulation_steps > 1))
    checks += check_idle_features(parsed, job)
    verdict = check_memory(parsed, job, model, data_parallel_size or 1)
    return replace(verdict, checks=checks + verdict.checks)


def _any_fails(checks: list[Check]) -> bool:
    return any(check.status == "fail" for check in checks)
