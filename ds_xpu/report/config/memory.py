"""Estimate the model state that each device holds: weights, gradients and the optimizer's state."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ds_xpu.report.config.features import offloads_to
from ds_xpu.report.config.job import DEVICES, Device, Job
from ds_xpu.report.config.parser import Parsed
from ds_xpu.report.findings import GIB, Check, count, gib

_MOMENTS = {"lion": 1, "adagrad": 1, "SGD": 1}  # the others, like Adam, are taken to have two
_CROWDED = 0.85


@dataclass(frozen=True)
class Part:
    name: str
    size: float
    largest_tensor: float  # 0 where DeepSpeed keeps the model's own tensors
    offloaded_to: str | None = None


def check_memory(
    parsed: Parsed, job: Job, replicas: int
) -> tuple[list[Check], list[dict[str, Any]]]:
    if job.params is None:
        return [], []
    # A model that is split over several devices has that much less on each.
    parts = _parts(parsed, job.params * replicas / (job.gpus or 1), replicas)
    on_device = [part for part in parts if not part.offloaded_to]
    total = sum(part.size for part in on_device)
    summary = f"Model state takes {gib(total)} per device, with {count(job.gpus or 1, 'device')}"
    rows = [
        {
            "part": part.name,
            "size_gib": round(part.size / GIB, 1),
            "where": part.offloaded_to or "device",
        }
        for part in parts
    ]
    if job.device is None:
        return [Check("config.memory", "ok", f"{summary}. Activations come on top.")], rows
    device = DEVICES[job.device]
    fit = _check_fit(summary, total, device, _ways_to_shrink(parsed))
    return [fit, *_check_allocations(parsed, on_device, device)], rows


def _parts(parsed: Parsed, params: float, replicas: int) -> list[Part]:
    zero, fp16, bf16 = parsed.zero_config, parsed.float16_config, parsed.bfloat16_config
    stage, mixed = int(zero.stage), fp16.enabled or bf16.enabled
    weight = 2 if mixed else 4
    gradient = 4 if parsed.grad_accum_dtype in ("fp32", "float32") else weight
    master = 2 if fp16.fp16_master_weights_and_grads or bf16.bf16_master_weights_and_grads else 4
    moment = 2 if bf16.bf16_optimizer_states else 4
    optimizer_home = offloads_to(zero.offload_optimizer) if stage else None

    def share(from_stage: int) -> float:
        return params / replicas if stage >= from_stage else params

    # DeepSpeed flattens each part into one tensor, but stage 3 cuts the optimizer's into groups.
    flattened = stage > 0 or mixed
    group = (min(share(1), zero.sub_group_size) if stage == 3 else share(1)) * flattened
    parts = [
        Part(
            "weights",
            weight * share(3),
            weight * share(3) * flattened,
            offloads_to(zero.offload_param) if stage == 3 else None,
        ),
        Part(
            "gradients",
            gradient * share(2),
            gradient * share(2) * (stage == 3),
            optimizer_home if stage >= 2 else None,
        ),
    ]
    if stage == 3 and zero.zero_hpz_partition_size > 1:
        parts.append(
            Part("node's copy of weights", weight * params / zero.zero_hpz_partition_size, 0)
        )

    state = (master * flattened + moment * _MOMENTS.get(parsed.optimizer_name, 2)) * share(1)
    away = zero.offload_optimizer.ratio if optimizer_home else 0
    if away < 1:
        parts.append(Part("optimizer state", state * (1 - away), max(master, moment) * group))
    if away > 0:
        parts.append(
            Part("optimizer state", state * away, 0, optimizer_home if stage == 3 else "cpu")
        )
    return parts


def _ways_to_shrink(parsed: Parsed) -> str:
    zero = parsed.zero_config
    ways = {
        "turn bf16 on": not (parsed.float16_config.enabled or parsed.bfloat16_config.enabled),
        "raise the ZeRO stage": zero.stage < 3,
        "add offload_optimizer": not offloads_to(zero.offload_optimizer),
        "add offload_param": zero.stage == 3 and not offloads_to(zero.offload_param),
    }
    return (
        ", or ".join(["Use more devices", *(way for way, is_open in ways.items() if is_open)]) + "."
    )


def _check_fit(summary: str, total: float, device: Device, advice: str) -> Check:
    summary += f"; the {device.name} has {gib(device.memory)}"
    if total > device.memory:
        return Check("config.memory", "fail", f"{summary}.", advice)
    summary += f", which leaves {gib(device.memory - total)} for activations and buffers."
    if total > _CROWDED * device.memory:
        return Check("config.memory", "warn", summary, advice)
    return Check("config.memory", "ok", summary)


def _check_allocations(parsed: Parsed, parts: list[Part], device: Device) -> Iterator[Check]:
    if device.allocation_cap is None:
        return
    cap = f"the {device.name} allocates at most 4 GB at once"
    zero = parsed.zero_config
    for part in parts:
        if part.largest_tensor > device.allocation_cap:
            if zero.stage == 3 and part.name == "optimizer state":
                advice = "Lower zero_optimization.sub_group_size to 5e8."
            elif zero.stage == 3:
                advice = "Use more devices, or offload them."
            else:
                advice = "Use ZeRO stage 3, or give the optimizer several smaller parameter groups."
            summary = (
                f"The {part.name} would need one tensor of {gib(part.largest_tensor)}, and {cap}."
            )
            yield Check("config.allocation", "warn", summary, advice)
    mixed = parsed.float16_config.enabled or parsed.bfloat16_config.enabled
    bucket = zero.reduce_bucket_size * (2 if mixed else 4)
    if zero.stage and bucket > device.allocation_cap:
        summary = f"reduce_bucket_size makes a tensor of {gib(bucket)}, and {cap}."
        yield Check("config.allocation", "warn", summary, "Lower it to 5e8.")
