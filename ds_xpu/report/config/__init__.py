"""`ds_xpu_report config`. All but `source` and `job` import DeepSpeed, and so run in a probe."""

from dataclasses import asdict

from ds_xpu.report.children import Probe, run_probe
from ds_xpu.report.config.job import Job
from ds_xpu.report.config.source import read_config
from ds_xpu.report.findings import Check, Report, Table, fix

_HEADLINE = "DeepSpeed can train with this config."


def check_config(content: bytes, path: str, job: Job, timeout: float) -> Report:
    config, checks = read_config(content, path)
    memory = []
    if config is not None:
        # The answer is for the job's machine, so this one's devices are left alone.
        variables = {"DS_ACCELERATOR": "cpu", "DS_XPU_DISABLE": "1"}
        probe = Probe("config", {"config": config, "job": asdict(job)}, variables)
        outcome = run_probe(probe, timeout)
        checks += [Check(**check) for check in outcome.facts.get("checks", [])]
        memory = outcome.facts.get("memory", [])
        if outcome.problem:
            advice = fix("DeepSpeed's parser could not be asked. To see why:", "ds_xpu_report")
            checks.append(Check("config.parser", "fail", outcome.problem, advice))
    return Report(checks, _HEADLINE, [Table("memory", "Model state for each device", memory)])
