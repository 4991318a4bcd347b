"""Mixins that take the CUDA out of Lightning's strategies.

They stand in for the stock classes under the stock names, so with any other accelerator they change
nothing. Where Trainer and Fabric name one method differently, both names are here.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ds_xpu.integrations.devices import device_type
from ds_xpu.integrations.lightning.packages import PACKAGES, package_of, subclass
from ds_xpu.launch import defaults
from ds_xpu.launch.binding import allowed_cpus
from ds_xpu.launch.collectives import choose_backend, transport_variables
from ds_xpu.launch.placement import Placement
from ds_xpu.launch.rank import current_placement, warn_of_hazards

if TYPE_CHECKING:  # the real base is known only once a mixin is joined to it
    from typing import Any as StockStrategy
else:
    StockStrategy = object


class XPUStrategy(StockStrategy):
    def __setattr__(self, name: str, value: Any) -> None:
        # The connector sets the accelerator, then a precision plugin that autocasts for CUDA.
        if name in ("precision_plugin", "precision") and self._on_xpu:
            value = self._retargeted(value)
        super().__setattr__(name, value)

    @property
    def _on_xpu(self) -> bool:
        return getattr(self.accelerator, "is_ds_xpu", False)

    def _from_lightning(self, module: str, name: str) -> Any:
        return getattr(import_module(f"{package_of(self.stock)}.{module}"), name)

    def _retargeted(self, plugin: Any) -> Any:
        mixed = self._from_lightning("plugins", "MixedPrecision")
        if isinstance(plugin, mixed) and plugin.device == "cuda":
            plugin.device = device_type()
            if plugin.scaler is not None and not plugin.scaler.is_enabled():
                plugin.scaler = torch.amp.GradScaler(plugin.device)
        return plugin


class XPUDistributed(XPUStrategy):
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self._reduced(super().reduce, tensor, group, reduce_op)

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self._reduced(super().all_reduce, tensor, group, reduce_op)

    def _reduced(self, stock_reduce: Any, tensor: Any, group: Any, reduce_op: Any) -> Any:
        """oneCCL cannot average on every path, and `self.log(sync_dist=True)` asks it to."""
        running = self._on_xpu and torch.distributed.is_initialized()
        if not (running and torch.is_tensor(tensor) and str(reduce_op).lower() in ("mean", "avg")):
            return stock_reduce(tensor, group, reduce_op)
        total = stock_reduce(tensor, group, "sum")
        return total.copy_(total / torch.distributed.get_world_size(group))

    def _get_process_group_backend(self) -> str:
        """Lightning asks just before it starts the process group."""
        backend = super()._get_process_group_backend()
        if not self._on_xpu:
            return backend
        # Ranks that Lightning started itself had no variables to go by when they imported torch.
        if current_placement() is None:
            ranks = self.global_rank, self.world_size, self.local_rank, self.num_processes
            placement = Placement("torch", *ranks)
            defaults.provide(transport_variables(placement, defaults.given(), allowed_cpus()))
            if self.root_device.type == "xpu" and self.world_size > 1 and self.local_rank == 0:
                warn_of_hazards()

        # Scripts name CUDA's backend, or oneCCL by what it was called before torch included it.
        if backend.lower() not in ("ccl", "nccl", "xccl"):
            return backend
        if self.root_device.type == "cpu":
            return "gloo"
        available = torch.distributed.is_backend_available
        return choose_backend(has_xccl=available("xccl"), has_ccl=available("ccl"))


class XPUDDP(XPUDistributed):
    def _setup_model(self, model: torch.nn.Module) -> DistributedDataParallel:
        return self._wrapped(model) if self._on_gpu else super()._setup_model(model)

    def setup_module(self, module: torch.nn.Module) -> DistributedDataParallel:
        return self._wrapped(module) if self._on_gpu else super().setup_module(module)

    def _register_ddp_hooks(self) -> None:
        if not self._on_gpu:
            super()._register_ddp_hooks()
            return
        # The stock method drops the user's hook on anything but CUDA.
        register = self._from_lightning("overrides.distributed", "_register_ddp_comm_hook")
        register(self.model, self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper)

    @property
    def _on_gpu(self) -> bool:
        return self.root_device.type == "xpu"

    def _wrapped(self, module: torch.nn.Module) -> DistributedDataParallel:
        """Without the side stream, which the stock method opens for the sake of CUDA graphs."""
        return DistributedDataParallel(module, [self.root_device.index], **self._ddp_kwargs)


class XPUDeepSpeed(XPUDistributed):
    def setup_environment(self) -> None:
        if not self._on_xpu:
            super().setup_environment()
            return
        indices = [device.index for device in self.parallel_devices]
        if indices != list(range(len(indices))):
            raise ValueError(
                f"DeepSpeed gives device n to local rank n, so it cannot use devices={indices}. "
                f"Pass devices={len(indices)}, and choose them with ZE_AFFINITY_MASK."
            )
        # All that the stock method adds to its parent's is the refusal of anything but CUDA.
        super(self.stock, self).setup_environment()

    def init_deepspeed(self) -> None:
        # Lightning leaves a model on the CPU after a run, and DeepSpeed never moves a sharded one.
        if self._on_xpu and any(hasattr(param, "ds_id") for param in self.model.parameters()):
            self.model_to_device()
        super().init_deepspeed()


_MIXINS: dict[str, type] = {
    "SingleDeviceStrategy": XPUStrategy,
    "DDPStrategy": XPUDDP,
    "DeepSpeedStrategy": XPUDeepSpeed,
}


def has_xpu_subclass(strategy: Any) -> bool:
    module, name = getattr(strategy, "__module__", ""), getattr(strategy, "__name__", "")
    return name in _MIXINS and module.startswith(tuple(f"{package}." for package in PACKAGES))


def for_xpu(strategy: type) -> Any:
    """The subclass of one of Lightning's strategies that works on XPUs, to derive your own from."""
    if not has_xpu_subclass(strategy):
        raise TypeError(f"for_xpu takes Lightning's {', '.join(_MIXINS)}, not {strategy!r}.")
    return subclass(_MIXINS[strategy.__name__], strategy)
