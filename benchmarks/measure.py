"""Checks a case, then times its contenders in turns."""

import statistics
import time
from itertools import pairwise
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.case import COPY, OURS, Call, Case, Result, plain_copy
from ds_xpu.runtime.kernels import launch_counts

# Short turns, since a shared machine's bandwidth drifts within seconds.
TURNS, CALLS_PER_TURN = 7, 3
_ANY_DEVICE = torch.DispatchKeySet(torch.DispatchKey.CPU)


def measure(case: Case, device: torch.device) -> Result:
    launches = launch_counts()
    case.check()
    if launch_counts() == launches:
        raise RuntimeError(f"{case.name} launched no SYCL kernel")
    contenders = {**case.contenders, COPY: plain_copy(case.bytes_moved, device)}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(TURNS):
        for name, call in contenders.items():
            call()
            if device.type == "cpu" or case.timing == "from idle":
                samples[name] += _host_times(call, device)
            else:
                samples[name] += _device_times(call, device, head_start=case.timing == "device")
    medians = {name: statistics.median(times) for name, times in samples.items()}
    return Result(case.name, case.bytes_moved, _temporary_bytes(contenders[OURS]), medians)


def _host_times(call: Call, device: torch.device) -> list[float]:
    synchronize = torch.get_device_module(device).synchronize
    times = []
    for _ in range(CALLS_PER_TURN):
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
        times.append(time.perf_counter() - start)
    return times


def _device_times(call: Call, device: torch.device, head_start: bool) -> list[float]:
    module = torch.get_device_module(device)
    events = [module.Event(enable_timing=True) for _ in range(CALLS_PER_TURN + 1)]
    module.synchronize()
    if head_start:  # busy work for the device, while the host queues the calls
        filler = torch.empty(2**28, device=device)
        for _ in range(20):
            filler.neg_()
    for event in events:
        call()
        event.record()
    module.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in pairwise(events)]


class _Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.namespace == "ds_xpu":
            with self:  # looks inside the op, whose one implementation serves every device
                return function.redispatch(_ANY_DEVICE, *args, **(kwargs or {}))
        result = function(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        self.tensors += [t for t in _tensors(result) if not _storages(t).keys() & given.keys()]
        return result


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _storages(tree: object) -> dict[int, int]:
    storages = (tensor.untyped_storage() for tensor in _tensors(tree))
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def _temporary_bytes(call: Call) -> int:
    """What the call allocates through torch, which is all that it allocates, beyond its results."""
    with _Allocations() as allocations:
        results = _storages(call())
    return sum(size for at, size in _storages(allocations.tensors).items() if at not in results)
