"""What a trial on one device cannot show: conflicts with the real job, and idle settings."""

from collections.abc import Iterator

from ds_xpu.commands.findings import Check, count
from ds_xpu.planner.config.job import Job
from ds_xpu.planner.config.parser import Parsed
from ds_xpu.zero import offloads_to

_STAGE_3_SWITCHES = (
    "zero_quantized_weights",
    "zero_quantized_nontrainable_weights",
    "zero_quantized_gradients",
)


def check_conflicts(parsed: Parsed, job: Job) -> Iterator[Check]:
    for summary, advice in _conflicts(parsed, job):
        yield Check("config.conflict", "fail", summary, advice)


def check_idle_features(parsed: Parsed, job: Job) -> Iterator[Check]:
    for summary, advice in _idle_features(parsed, job):
        yield Check("config.no-effect", "warn", summary, advice)


def _conflicts(parsed: Parsed, job: Job) -> Iterator[tuple[str, str]]:
    zero = parsed.zero_config
    for name in ("offload_optimizer", "offload_param"):
        offload = getattr(zero, name)
        if zero.stage == 3 and offloads_to(offload) == "nvme" and not offload.nvme_path:
            advice = f"Set zero_optimization.{name}.nvme_path to a folder on a local drive."
            yield f"{name} goes to NVMe but names no folder.", advice

    group = zero.zero_hpz_partition_size
    if zero.stage == 3 and job.gpus and 1 < group < job.gpus and job.gpus % group:
        summary = f"zero_hpz_partition_size {group} does not divide {count(job.gpus, 'device')}."
        yield summary, "Set it to the number of devices on a node."


def _idle_features(parsed: Parsed, job: Job) -> Iterator[tuple[str, str]]:
    zero = parsed.zero_config
    stage, hierarchical = int(zero.stage), zero.zero_hpz_partition_size > 1
    if stage < 3:
        idle = [name for name in _STAGE_3_SWITCHES if getattr(zero, name)]
        idle += ["zero_hpz_partition_size"] if hierarchical else []
        idle += ["offload_param"] if offloads_to(zero.offload_param) else []
        for name in idle:
            yield f"{name} does nothing at ZeRO stage {stage}.", "Use stage 3, or remove it."
        if stage == 0 and offloads_to(zero.offload_optimizer):
            yield "offload_optimizer moves nothing without ZeRO.", "Set a stage from 1 to 3."
        elif offloads_to(zero.offload_optimizer) == "nvme":
            summary = (
                f"At ZeRO stage {stage}, offload_optimizer keeps its state in RAM, not on NVMe."
            )
            yield summary, 'Use stage 3, or set its device to "cpu".'
        return

    if zero.zero_quantized_gradients and not zero.reduce_scatter:
        yield "zero_quantized_gradients does nothing without reduce_scatter.", "Turn that on."
    if job.may_be_on_one_node:
        advice = "Remove it, or, if the job has several nodes, check with --nodes."
        if zero.zero_quantized_gradients:
            yield "zero_quantized_gradients does nothing on one node.", advice
        if hierarchical and job.gpus and zero.zero_hpz_partition_size >= job.gpus:
            yield "zero_hpz_partition_size spans the whole job, so it only costs memory.", advice
    if zero.zero_quantized_weights and job.gpus == 1:
        yield "zero_quantized_weights saves no traffic on one device.", "Remove it."
