"""Whether a config's job fits the device and the host."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ds_xpu.commands.findings import GIB, Check, Status, count, gib
from ds_xpu.planner.config.job import Device, Job
from ds_xpu.planner.config.parser import Parsed
from ds_xpu.planner.memory.estimate import USABLE_HOST_SHARE, USABLE_SHARE, Estimate, estimate
from ds_xpu.zero.footprint.settings import Settings, settings_of
from ds_xpu.zero.footprint.timeline import Timeline, Workload, without_a_model
from ds_xpu.zero.section import section_of

if TYPE_CHECKING:
    from ds_xpu.planner.memory.trace import Model


@dataclass(frozen=True)
class Verdict:
    checks: list[Check]
    memory: list[dict[str, Any]] = field(default_factory=list)
    peak: list[dict[str, Any]] = field(default_factory=list)
    peak_bytes: int | None = None
    host_bytes: int | None = None  # on each node


def check_memory(parsed: Parsed, job: Job, model: "Model | None", replicas: int) -> Verdict:
    settings = settings_of(parsed, replicas)

    def estimated(timeline: Timeline) -> Estimate:
        # A model that is split over several devices has that much less on each.
        if (split := (job.gpus or 1) // replicas) > 1:
            timeline = replace(timeline, sizes=[-(-size // split) for size in timeline.sizes])
        return estimate(timeline, settings, job.device.memory if job.device else None)

    devices = count(job.gpus or 1, "device")
    if model:
        work = _workload(parsed, job, model, settings)
        result = estimated(model.trace(work))
        setting = f"{devices} and {work.micro_batch} x {work.seq_len} tokens on each"
    elif job.params:
        result = estimated(without_a_model(job.params))
        setting = f"{devices}, before activations (--model adds those)"
    else:
        return Verdict([])

    summary = f"The peak is {gib(result.peak)}, in {result.phase}, with {setting}"
    if job.device:
        checks = [_check_device(summary, result, job.device, _ways_to_shrink(settings))]
        checks += _check_allocations(settings, result, job.device)
    else:
        checks = [Check("config.memory", "ok", f"{summary}.")]
    host = result.host(job.gpus_on_a_node) + job.mirrored(result.peak)
    if job.host_ram:
        checks.append(_check_host(host, job.host_ram, job))
    state = [
        {"part": p.name, "size_gib": round(p.size / GIB, 1), "where": p.offloaded_to or "device"}
        for p in result.state
    ]
    peak = [
        {"part": name, "size_gib": round(size / GIB, 2)}
        for name, size in result.parts._asdict().items()
    ]
    return Verdict(checks, state, peak, result.peak, host)


def _workload(parsed: Parsed, job: Job, model: "Model", settings: Settings) -> Workload:
    return Workload(
        seq_len=job.seq_len or model.usual_length,
        micro_batch=parsed.train_micro_batch_size_per_gpu,
        checkpointing=job.checkpointing,
        liger=job.liger,
        lora_rank=job.lora_rank,
        dtype=settings.passes.dtype,
        has_flash=job.device.has_flash if job.device else True,
        mlp_tile_tokens=section_of(parsed).mlp_tile_tokens,
    )


def _status(needed: float, available: int, share: float = USABLE_SHARE) -> Status:
    return "fail" if needed > available else "warn" if needed > share * available else "ok"


def _check_device(summary: str, result: Estimate, device: Device, advice: str) -> Check:
    status = _status(result.peak, device.memory)
    summary += f"; the {device.name} has {gib(device.memory)}"
    summary += "." if status == "fail" else f", which leaves {gib(device.memory - result.peak)}."
    return Check("config.memory", status, summary, "" if status == "ok" else advice)


def _check_host(needed: int, available: int, job: Job) -> Check:
    status = _status(needed, available, USABLE_HOST_SHARE)
    summary = (
        f"A node with {count(job.gpus_on_a_node, 'device')} needs {gib(needed)} of host memory "
        f"to load, offload and save the model, and has {gib(available)}."
    )
    advice = (
        "Use more nodes, or stage 3 with NVMe offload or with pin_memory off. "
        "If the job is for another machine, give its --host-ram."
    )
    return Check("config.host-memory", status, summary, "" if status == "ok" else advice)


def _ways_to_shrink(settings: Settings) -> str:
    passes = settings.passes
    ways = {
        "turn bf16 on": passes.weight == 4,
        "raise the ZeRO stage": passes.stage < 3,
        "add offload_optimizer": not passes.optimizer_offload,
        "add offload_param": passes.stage == 3 and not passes.weight_offload,
    }
    advice = ", or ".join(["Use more devices", *(way for way, is_open in ways.items() if is_open)])
    return f"{advice}. `ds_xpu_report plan` finds a config that fits."


def _check_allocations(settings: Settings, result: Estimate, device: Device) -> Iterator[Check]:
    if device.allocation_cap is None:
        return
    passes = settings.passes
    tensors = {
        f"The {part.name}": (part.largest_tensor, _how_to_cut(part.name, passes.stage))
        for part in result.state
        if not part.offloaded_to
    }
    bucket = passes.bucket * passes.weight * bool(passes.stage)
    tensors["reduce_bucket_size"] = bucket, "Lower it to 5e8."
    if all(size < result.largest_allocation for size, _ in tensors.values()):
        tensors["The model"] = result.largest_allocation, "Use fewer tokens in a micro batch."
    for name, (size, advice) in tensors.items():
        if size > device.allocation_cap:
            summary = (
                f"{name} would need one tensor of {gib(size)}, "
                f"and the {device.name} allocates at most 4 GB at once."
            )
            yield Check("config.allocation", "warn", summary, advice)


def _how_to_cut(part: str, stage: int) -> str:
    if stage < 3:
        return "Use ZeRO stage 3, or give the optimizer several smaller parameter groups."
    if part == "optimizer state":
        return "Lower zero_optimization.sub_group_size to 5e8."
    return "Use more devices, or offload them."
