"""`ds_xpu_report config`. Most modules here import DeepSpeed, and so run in a probe."""

from dataclasses import asdict

from ds_xpu.commands.children import Probe, run_probe
from ds_xpu.commands.findings import Check, Report, Table, UsageError, fix
from ds_xpu.hardware.masks import MASK
from ds_xpu.launch.placement import RANK_VARIABLES
from ds_xpu.planner import probes
from ds_xpu.planner.config.job import Job
from ds_xpu.planner.config.source import read_config

# One host device has ds_xpu's optimizers and patches, and leaves this machine's GPUs alone.
ON_A_HOST_DEVICE = {
    "DS_XPU_HOST_DEVICES": "1",
    "OMP_NUM_THREADS": "1",
    "USE_HUB_KERNELS": "0",  # Transformers would fetch code for some models
    **dict.fromkeys(["DS_ACCELERATOR", "DS_XPU_DISABLE", "DS_XPU_BIND_CPUS", MASK]),
    # Inside a job's step, this must not pass for one of its ranks.
    **dict.fromkeys(RANK_VARIABLES),
}


def check_config(content: bytes, path: str, job: Job, timeout: float) -> Report:
    config, checks = read_config(content, path)
    facts = {}
    if config is not None:
        probe = Probe(
            "config", {"config": config, "job": asdict(job)}, ON_A_HOST_DEVICE, probes.__name__
        )
        outcome = run_probe(probe, timeout)
        facts = outcome.facts
        if "refusal" in facts:
            raise UsageError(facts["refusal"])
        checks += [Check(**check) for check in facts.get("checks", [])]
        if outcome.problem:
            advice = fix("DeepSpeed could not be asked. To see why:", "ds_xpu_report")
            checks.append(Check("config.parser", "fail", outcome.problem, advice))

    headline = "DeepSpeed can train with this config."
    if facts.get("peak_bytes") and not job.device:
        headline = "DeepSpeed accepts this config. Give --device to see whether the job fits."
    tables = [
        Table("memory", "Model state for each device", facts.get("memory", [])),
        Table("peak", "Each device at its peak", facts.get("peak", [])),
    ]
    totals = {key: facts.get(key) for key in ("peak_bytes", "host_bytes")}
    return Report(checks, headline, tables, totals)
