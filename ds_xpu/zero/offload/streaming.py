"""The update of offloaded state: in chunks through the device, or on the CPU if that is faster."""

import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from ds_xpu.launch.rank import tell
from ds_xpu.ops.optimizers.block_moments import BLOCK_SIZE
from ds_xpu.ops.optimizers.partition import Partition
from ds_xpu.runtime import kernels
from ds_xpu.runtime.errors import KernelUnavailable
from ds_xpu.runtime.host_memory import transfer
from ds_xpu.zero.offload.home import Home
from ds_xpu.zero.step.rules import RULES, Group, zero_moments
from ds_xpu.zero.step.update import Shard, is_watched, update
from ds_xpu.zero.wire.lane import Lane, wait

CHUNK = 1 << 24
CHUNKS_ON_THE_DEVICE = 4  # one coming, one being updated and two leaving
_TRIAL = 1 << 23  # elements; an update of fewer takes no time either way
_CPU = torch.device("cpu")

State = dict[str, Any]


class _StandIn:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.state: dict[Tensor, State] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)


class Streaming:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._up, self._down = Lane(overlaps=True), Lane(True, depth=CHUNKS_ON_THE_DEVICE - 2)
        self.updates_on: torch.device | None = None  # chosen at the first large update

    def update(self, optimizer: Any, shard: Shard, grad_scale: float) -> None:
        """The shard's gradient is one tensor. Any of its tensors may be on the host."""
        master = shard.master
        if is_watched(optimizer):  # the script's hooks get whole tensors, where those are
            get_accelerator().synchronize()
            update(optimizer, [shard._replace(weight=master)], grad_scale)
            shard.weight.data.copy_(master.data)
            return
        optimizer._opt_called = True  # torch's schedulers warn without it
        if not optimizer.state.get(master):
            optimizer.state[master] = self._new_state(optimizer, shard.group, master)
        if self.updates_on is None and master.is_cpu and len(master) >= _TRIAL:
            self.updates_on = self._faster_place(optimizer, shard)
        place = (master.is_cpu and self.updates_on) or self._home.device
        self._run(optimizer, shard, optimizer.state[master], grad_scale, place, CHUNK)

    def bring_home(self, optimizer: Any) -> None:
        """After loading, when the moments are the checkpoint's own tensors."""
        for master, state in optimizer.state.items():
            for name, value in state.items():
                if getattr(value, "ndim", 0) and master.is_cpu:
                    dtype = master.dtype if value.is_floating_point() else value.dtype
                    state[name] = self._home.copy_of(value, dtype)

    def _new_state(self, optimizer: Any, group: Group, master: Tensor) -> State:
        if not master.is_cpu:
            return zero_moments(optimizer, master) | {"step": group.get("step", 0)}
        state = zero_moments(optimizer, master.data[:BLOCK_SIZE].new_empty(BLOCK_SIZE))
        for name, zeros in state.items():
            if torch.is_tensor(zeros):
                rows = len(master) if len(zeros) == BLOCK_SIZE else -(-len(master) // BLOCK_SIZE)
                room = self._home.empty(rows * zeros[0].numel(), zeros.dtype)
                state[name] = room.view(rows, *zeros.shape[1:]).fill_(zeros.view(-1)[0])
        return state | {"step": group.get("step", 0)}

    @torch.no_grad()
    def _run(
        self, optimizer: Any, shard: Shard, state: State, scale: float, place: Any, chunk: int
    ) -> None:
        (grad,), size = shard.grads, len(shard.master)
        assert isinstance(grad, Tensor)
        moments = {name: value for name, value in state.items() if getattr(value, "ndim", 0)}
        # The rules find their state under its master, so each chunk gets an optimizer of its own.
        stand_in, after = _StandIn(optimizer), state
        if place == _CPU:
            get_accelerator().synchronize()
        for start in range(0, size, chunk):
            blocks = slice(start // BLOCK_SIZE, (start + chunk) // BLOCK_SIZE)
            span = slice(start, start + chunk)
            kept = {n: each[span if len(each) == size else blocks] for n, each in moments.items()}
            kept["master"] = shard.master.data[span]
            read = kept | {"grad": grad[span]}
            if shard.weight.data_ptr() != shard.master.data_ptr():
                kept["weight"] = shard.weight.data[span]
            staged = self._stage(read, kept, place)
            master = staged["master"]
            stand_in.state = {master: state | {name: staged[name] for name in moments}}
            # Each chunk's rounding noise would otherwise repeat the first's.
            group = shard.group | {"seed": shard.group.get("seed", 0) + start // chunk}
            weight = staged.get("weight")
            is_wider = weight is not None and weight.itemsize > master.itemsize
            partition = Partition(master, [staged["grad"]], scale, None if is_wider else weight)
            RULES[type(optimizer)](stand_in, group, partition)
            if weight is not None and is_wider:
                weight.copy_(master)
            after = stand_in.state[master]
            self._put_back(kept, staged, place)
        state["step"] = after["step"]
        self._down.join()

    def _stage(self, read: State, written: State, place: torch.device) -> State:
        """Each tensor where the update runs."""
        staged = {
            name: each if each.device.type == place.type else torch.empty_like(each, device=place)
            for name, each in (read | written).items()
        }
        moving = [(staged[name], each) for name, each in read.items() if staged[name] is not each]
        if moving:
            wait(self._up.run(lambda: [transfer(*pair) for pair in moving]))
        return staged

    def _put_back(self, written: State, staged: State, place: torch.device) -> None:
        moving = [
            (each, staged[name]) for name, each in written.items() if staged[name] is not each
        ]
        if place == _CPU:
            for target, source in moving:
                target.copy_(source)
        else:
            self._down.run(lambda: [transfer(*pair) for pair in moving], staged)

    def _faster_place(self, optimizer: Any, shard: Shard) -> torch.device:
        device = self._home.device
        if device == _CPU or not self._has_cpu_kernels:
            return device
        whole: list[Any] = [shard.master, *shard.grads, shard.weight]
        master, grad, weight = (
            self._home.copy_of(each[:_TRIAL]) if each.is_cpu else each.data[:_TRIAL].clone()
            for each in whole
        )
        is_shared = shard.weight.data_ptr() == shard.master.data_ptr()
        trial = Shard(shard.group, master, [grad], master if is_shared else weight)
        state = self._new_state(optimizer, shard.group, master)
        times = {
            place: _seconds(partial(self._run, optimizer, trial, state, 1, place, _TRIAL // 8))
            for place in (device, _CPU)
        }
        on_device, on_cpu = (f"{seconds / _TRIAL * 1e9:.2f} s" for seconds in times.values())
        tell(
            f"updating a billion offloaded parameters takes {on_device} through the device and "
            f"{on_cpu} on the CPU. The faster is in use."
        )
        return min(times, key=times.__getitem__)

    @cached_property
    def _has_cpu_kernels(self) -> bool:
        try:
            return kernels.geometry(_CPU).cpu_layout
        except KernelUnavailable:
            return False


def _seconds(work: Callable[[], None]) -> float:
    """The best of three, as the first builds the kernel."""
    times = []
    for _ in range(3):
        get_accelerator().synchronize()
        start = time.perf_counter()
        work()
        get_accelerator().synchronize()
        times.append(time.perf_counter() - start)
    return min(times)
