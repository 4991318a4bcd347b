"""Each collective waits on the device for its group's last one, whichever stream that was on.

ZeRO overlaps its collectives with the model, which may have its own, as SyncBatchNorm does.
"""

from typing import Any

from ds_xpu.patches import Patch

_KINDS = ("allreduce", "allgather", "all_gather", "reduce", "broadcast", "alltoall", "all_to_all")


def _order() -> None:
    import torch
    from torch.distributed import ProcessGroup

    last: dict[str, tuple[Any, Any]] = {}  # by group: the stream, and the work if asynchronous

    def ordered(stock: Any) -> Any:
        def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
            tensor = args
            while isinstance(tensor, list | tuple) and tensor:
                tensor = tensor[0]
            if not getattr(tensor, "is_xpu", False):
                return stock(group, *args, **kwargs)
            stream, is_async = torch.xpu.current_stream(), getattr(args[-1], "asyncOp", True)
            before, work = last.get(group.group_name, (stream, None))
            if before != stream:
                stream.wait_stream(before)
            if work and not is_async:  # the asynchronous ones share a stream of the group's
                work.wait()
            work = stock(group, *args, **kwargs)
            last[group.group_name] = stream, work if is_async else None
            return work

        return collective

    for name in dir(ProcessGroup):
        if name.lstrip("_").startswith(_KINDS) and not name.startswith("__"):
            setattr(ProcessGroup, name, ordered(getattr(ProcessGroup, name)))


PATCH = Patch(
    name="ordered_collectives",
    reason="XCCL orders nothing across streams, and oneCCL's collectives share their buffers.",
    replaces=("torch.distributed:ProcessGroup.allreduce",),
    apply=_order,
)
