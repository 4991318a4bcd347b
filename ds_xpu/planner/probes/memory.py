"""List the GPUs that a job here would get, with their memory."""

from collections.abc import Iterator

from ds_xpu.commands.child import Facts


def run() -> Iterator[Facts]:
    yield {"step": "listing torch's devices"}
    import torch

    found = [torch.xpu.get_device_properties(index) for index in range(torch.xpu.device_count())]
    # An integrated GPU beside a discrete one is never used.
    found = [each for each in found if not getattr(each, "is_integrated_gpu", False)] or found
    yield {
        "devices": [
            {"name": each.name, "id": each.device_id, "memory": each.total_memory} for each in found
        ]
    }
