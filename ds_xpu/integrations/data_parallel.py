"""torch's DataParallel with plain tensor copies in place of its CUDA-only collectives.

A copy between devices is differentiable, so autograd adds up the replicas' gradients.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn


class DataParallel(nn.DataParallel):
    """`torch.nn.DataParallel` for XPUs. DistributedDataParallel is faster: prefer it."""

    def scatter(
        self, inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, device_ids: Sequence[Any]
    ) -> tuple[tuple[Any, ...], tuple[dict[str, Any], ...]]:
        arguments = (inputs, kwargs or {})
        chunk_counts = set()

        @cache
        def chunks(tensor: Tensor) -> Sequence[Tensor]:
            if tensor.ndim == 0:
                return [tensor] * len(device_ids)
            pieces = tensor.chunk(len(device_ids), self.dim)
            chunk_counts.add(len(pieces))
            return pieces

        def shard(index: int) -> Any:
            device = self._device(device_ids[index])
            return _map_tensors(lambda tensor: chunks(tensor)[index].to(device), arguments)

        first = shard(0)
        if len(chunk_counts) > 1:
            raise ValueError(
                f"DataParallel splits every input along dimension {self.dim}, and these give "
                f"{' and '.join(map(str, sorted(chunk_counts)))} pieces. Expand them to one size."
            )
        shards = [first, *map(shard, range(1, max(chunk_counts, default=len(device_ids))))]
        return tuple(args for args, _ in shards), tuple(named for _, named in shards)

    def replicate(self, module: nn.Module, device_ids: Sequence[Any]) -> list[nn.Module]:
        return [_replica(module, self._device(index)) for index in device_ids]

    def parallel_apply(
        self, replicas: Sequence[nn.Module], inputs: Sequence[Any], kwargs: Any
    ) -> list[Any]:
        # These modes and the current streams belong to the calling thread.
        kind = self.src_device_obj.type
        grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        streams = [torch.accelerator.current_stream(index) for index in self.device_ids]

        def run(replica: nn.Module, args: Any, named: Any, stream: torch.Stream) -> Any:
            with (
                torch.accelerator.device_index(stream.device_index),
                stream,
                torch.inference_mode(inference),
                torch.set_grad_enabled(grad),
                torch.autocast(kind, *autocast),
            ):
                return replica(*args, **named)

        with ThreadPoolExecutor(len(replicas)) as threads:
            return list(threads.map(run, replicas, inputs, kwargs, streams))

    def gather(self, outputs: Any, output_device: Any) -> Any:
        first = outputs[0]
        if isinstance(first, Tensor):
            pieces = [output.to(self._device(output_device)) for output in outputs]
            return torch.stack(pieces) if first.ndim == 0 else torch.cat(pieces, self.dim)
        if isinstance(first, Mapping):
            columns = ([output[key] for output in outputs] for key in first)
            return _rebuilt(first, (self.gather(column, output_device) for column in columns))
        if isinstance(first, Iterable) and not isinstance(first, str):
            rows = zip(*outputs, strict=True)
            return _rebuilt(first, (self.gather(row, output_device) for row in rows))
        if any(output != first for output in outputs):
            raise TypeError(f"DataParallel cannot join the outputs {outputs}. Return tensors.")
        return first

    def _device(self, device: int | torch.device) -> torch.device:
        return torch.device(self.src_device_obj.type, device) if isinstance(device, int) else device


def _rebuilt(container: Any, values: Iterable[Any]) -> Any:
    if isinstance(container, Mapping):
        return type(container)(dict(zip(container, values, strict=True)))  # type: ignore[call-arg]
    return container._make(values) if hasattr(container, "_make") else type(container)(values)


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return _rebuilt(value, [_map_tensors(function, item) for item in items])
    return value


def _replica(root: nn.Module, device: torch.device) -> nn.Module:
    """Both caches keep what is shared, such as tied weights, shared in the replica."""

    @cache
    def moved(tensor: Tensor | None) -> Any:
        return None if tensor is None else tensor.to(device)

    @cache
    def copied(module: nn.Module | None) -> Any:
        if module is None:
            return None
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError("DataParallel cannot copy TorchScript. Use DistributedDataParallel.")
        replica = module._replicate_for_data_parallel()
        replica._parameters = {name: moved(param) for name, param in module._parameters.items()}
        replica._buffers = {name: moved(buffer) for name, buffer in module._buffers.items()}
        replica._modules = {name: copied(child) for name, child in module._modules.items()}
        # Transformers' hub kernels bind a forward to the instance, and so to its weights.
        for name, value in vars(module).items():
            if isinstance(value, MethodType) and value.__self__ is module:
                vars(replica)[name] = MethodType(value.__func__, replica)
        return replica

    replica = copied(root)
    # `copied` refers to itself, and that cycle would hold device memory until a collection.
    moved.cache_clear()
    copied.cache_clear()
    return replica
