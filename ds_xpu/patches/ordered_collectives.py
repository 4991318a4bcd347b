"""A collective inside a model, as SyncBatchNorm's, waits for those of ZeRO on the side stream."""

from typing import Any

from ds_xpu.patches import Patch

_KINDS = ("allreduce", "allgather", "all_gather", "reduce", "broadcast", "alltoall", "all_to_all")


def _wait_for_ours() -> None:
    from torch.distributed import ProcessGroup

    from ds_xpu.zero.wire.side_stream import join_collectives

    def waiting(stock: Any) -> Any:
        def collective(*args: Any, **kwargs: Any) -> Any:
            join_collectives()
            return stock(*args, **kwargs)

        return collective

    for name in dir(ProcessGroup):
        if name.lstrip("_").startswith(_KINDS) and not name.startswith("__"):
            setattr(ProcessGroup, name, waiting(getattr(ProcessGroup, name)))


PATCH = Patch(
    name="ordered_collectives",
    reason="XCCL orders nothing across streams, and oneCCL's collectives share their buffers.",
    replaces=("torch.distributed:ProcessGroup.allreduce",),
    apply=_wait_for_ours,
)
