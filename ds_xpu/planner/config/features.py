"""What a trial on one device cannot show: conflicts with the real job, and idle settings."""

from collections.abc import Iterator
from math import inf

from ds_xpu.commands.findings import Check, count
from ds_xpu.planner.config.job import Job
from ds_xpu.planner.config.parser import Parsed
from ds_xpu.zero import offloads_to
from ds_xpu.zero.route import route_of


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
    yield from _idle_compression(parsed, job)
    if stage < 3:
        idle = (
            ["zero_quantized_nontrainable_weights"]
            if zero.zero_quantized_nontrainable_weights
            else []
        )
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

    if (
        job.may_be_on_one_node
        and hierarchical
        and zero.zero_hpz_partition_size >= (job.gpus or inf)
    ):
        advice = "Remove it, or, if the job has several nodes, check with --nodes."
        yield "zero_hpz_partition_size spans the whole job, so it only costs memory.", advice


def _idle_compression(parsed: Parsed, job: Job) -> Iterator[tuple[str, str]]:
    zero = parsed.zero_config
    obstacle = route_of(parsed, max(job.gpus or 2, 2)).why_stock_collectives
    # DeepSpeed's own ZeRO-3 quantizes weights anywhere, and gradients between nodes.
    stock_acts = {
        "zero_quantized_weights": zero.stage == 3,
        "zero_quantized_gradients": zero.stage == 3
        and zero.reduce_scatter
        and not job.may_be_on_one_node,
    }
    for name in (name for name in stock_acts if getattr(zero, name)):
        if not zero.stage:
            yield f"{name} does nothing without ZeRO.", "Set a stage from 1 to 3."
        elif job.gpus == 1:
            yield f"{name} saves no traffic on one device.", "Remove it."
        elif obstacle and not stock_acts[name]:
            yield f"{name} does nothing, since {obstacle}.", "Change that, or remove it."
