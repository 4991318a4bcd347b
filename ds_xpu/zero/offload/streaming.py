"""The update of offloaded state: in chunks through the device."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_xpu.ops.optimizers.block_moments import BLOCK_SIZE
from ds_xpu.ops.optimizers.partition import Partition
from ds_xpu.runtime.host_memory import transfer
from ds_xpu.zero.offload.pinned import PinnedMemory
from ds_xpu.zero.step.rules import RULES, Group, zero_moments
from ds_xpu.zero.step.update import Shard, is_watched, update
from ds_xpu.zero.wire.side_stream import SideStream, wait

CHUNK = 1 << 24
CHUNKS_ON_THE_DEVICE = 4  # one coming, one being updated and two leaving

State = dict[str, Any]


class _StandIn:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.state: dict[Tensor, State] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)


class Streaming:
    def __init__(self, pinned: PinnedMemory) -> None:
        self._pinned = pinned
        self._up, self._down = (
            SideStream(overlaps=True),
            SideStream(True, depth=CHUNKS_ON_THE_DEVICE - 2),
        )

    def update(self, optimizer: Any, shard: Shard, grad_scale: float) -> None:
        """The shard's gradient is one tensor. Any of its tensors may be on the host."""
        master = shard.master
        if is_watched(optimizer):  # the script's hooks get whole tensors, where those are
            update(optimizer, [shard._replace(weight=master)], grad_scale)
            shard.weight.data.copy_(master.data)
            return
        optimizer._opt_called = True  # torch's schedulers warn without it
        if not optimizer.state.get(master):
            optimizer.state[master] = self._new_state(optimizer, shard.group, master)
        self._run(optimizer, shard, optimizer.state[master], grad_scale)

    def pin_loaded_state(self, optimizer: Any) -> None:
        """Moves the moments to pinned memory. After loading, they are the checkpoint's tensors."""
        for master, state in optimizer.state.items():
            for name, value in state.items():
                if getattr(value, "ndim", 0) and master.is_cpu:
                    dtype = master.dtype if value.is_floating_point() else value.dtype
                    state[name] = self._pinned.copy_of(value, dtype)

    def _new_state(self, optimizer: Any, group: Group, master: Tensor) -> State:
        if not master.is_cpu:
            return zero_moments(optimizer, master) | {"step": group.get("step", 0)}
        state = zero_moments(optimizer, master.data[:BLOCK_SIZE].new_empty(BLOCK_SIZE))
        for name, zeros in state.items():
            if torch.is_tensor(zeros):
                rows = len(master) if len(zeros) == BLOCK_SIZE else -(-len(master) // BLOCK_SIZE)
                room = self._pinned.empty(rows * zeros[0].numel(), zeros.dtype)
                state[name] = room.view(rows, *zeros.shape[1:]).fill_(zeros.view(-1)[0])
        return state | {"step": group.get("step", 0)}

    @torch.no_grad()
    def _run(self, optimizer: Any, shard: Shard, state: State, scale: float) -> None:
        (grad,), size = shard.grads, len(shard.master)
        assert isinstance(grad, Tensor)
        moments = {name: value for name, value in state.items() if getattr(value, "ndim", 0)}
        # The rules find their state under its master, so each chunk gets an optimizer of its own.
        stand_in, after = _StandIn(optimizer), state
        for start in range(0, size, CHUNK):
            blocks = slice(start // BLOCK_SIZE, (start + CHUNK) // BLOCK_SIZE)
            span = slice(start, start + CHUNK)
            kept = {n: each[span if len(each) == size else blocks] for n, each in moments.items()}
            kept["master"] = shard.master.data[span]
            read = kept | {"grad": grad[span]}
            if shard.weight.data_ptr() != shard.master.data_ptr():
                kept["weight"] = shard.weight.data[span]
            staged = self._stage(read, kept)
            master = staged["master"]
            stand_in.state = {master: state | {name: staged[name] for name in moments}}
            # Each chunk's rounding noise would otherwise repeat the first's.
            group = shard.group | {"seed": shard.group.get("seed", 0) + start // CHUNK}
            weight = staged.get("weight")
            is_wider = weight is not None and weight.itemsize > master.itemsize
            partition = Partition(master, [staged["grad"]], scale, None if is_wider else weight)
            RULES[type(optimizer)](stand_in, group, partition)
            if weight is not None and is_wider:
                weight.copy_(master)
            after = stand_in.state[master]
            moving = [(each, staged[n]) for n, each in kept.items() if staged[n] is not each]
            self._down.run(partial(_transfer_all, moving), staged)
        state["step"] = after["step"]
        self._down.join()

    def _stage(self, read: State, written: State) -> State:
        """Gives each tensor a place on the device, and fills those that are read."""
        device = self._pinned.device
        staged = {
            name: each if each.device.type == device.type else torch.empty_like(each, device=device)
            for name, each in (read | written).items()
        }
        moving = [(staged[name], each) for name, each in read.items() if staged[name] is not each]
        wait(self._up.run(partial(_transfer_all, moving)))
        return staged


def _transfer_all(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for target, source in pairs:
        transfer(target, source)
