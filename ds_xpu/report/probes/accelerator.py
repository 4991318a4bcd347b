"""Import DeepSpeed as a training script does, and see which accelerator it ends up with."""

from collections.abc import Iterator

from ds_xpu.commands.child import Facts


def run() -> Iterator[Facts]:
    yield {"step": "import deepspeed"}
    import deepspeed

    yield {"imported": True, "step": "asking DeepSpeed for its accelerator"}
    from ds_xpu.activation import choose

    accelerator, choice = deepspeed.accelerator.get_accelerator(), choose()
    yield {
        "kind": choice.kind,
        "reason": choice.reason,
        "class": type(accelerator).__name__,
        "ours": type(accelerator).__module__.startswith("ds_xpu."),
        "backend": accelerator.communication_backend_name(),
        "count": accelerator.device_count(),
        "step": "trying ds_xpu's patches",
    }
    from ds_xpu.patches.registry import survey

    yield {"patches": survey()}
