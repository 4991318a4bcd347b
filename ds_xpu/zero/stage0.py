"""The two wrappers that train 16-bit weights without ZeRO, in bf16 as well as fp16."""

import math
from typing import TYPE_CHECKING, Any

from deepspeed.runtime.fp16.fused_optimizer import BASIC_STEP_TIMER, COMPUTE_NORM_TIMER
from deepspeed.utils.timer import NoopTimer
from torch import Tensor

from ds_xpu.zero import upstream
from ds_xpu.zero.step.norm import grad_scale
from ds_xpu.zero.step.replicated import model_parallel_group, read_replicated
from ds_xpu.zero.step.update import Shard, update
from ds_xpu.zero.wrapper import Wrapper, timed

if TYPE_CHECKING:
    _Base = upstream.Stage0
else:
    _Base = object


class _Stage0(Wrapper, _Base):
    shows_moments = False

    def _scaled_norm(self) -> float:
        """inf if the step is to be skipped."""
        engine = self.engine
        # Averaging has spread any overflow among the replicas, unless some gradients were left out.
        spread = self.mpu is None and engine.enable_backward_allreduce and not engine.has_moe_layers
        scope = None if spread else (engine.data_parallel_group, model_parallel_group(self.mpu))
        grads = [[param.grad for param in params] for params in self.fp16_groups]
        found = read_replicated(engine, self.optimizer, self.fp16_groups, grads, scope)
        return math.inf if found.overflow else found.norm


class Stage0Flat(_Stage0, upstream.StockStage0Flat):
    """A flat master for each group. DeepSpeed chooses this for its own Adam."""

    def fused_step(self) -> bool:
        timers, scaling = self.timers or NoopTimer(), self.loss_scale_config
        with timed(timers, COMPUTE_NORM_TIMER):
            norm = self._scaled_norm()
        if norm == math.inf:
            return self._skip_invalid_grad_norm()
        self.overflow = False
        if scaling.use_grad_scaling:
            self._update_scale(False)
        self._global_grad_norm = norm / scaling.cur_scale

        groups = self.optimizer.param_groups
        grads = [list(map(_grad, params)) for params in self.fp16_groups]
        shards = list(map(Shard, groups, self.fp32_groups_flat, grads, self.fp16_groups_flat))
        with timed(timers, BASIC_STEP_TIMER):
            update(self.optimizer, shards, grad_scale(norm, scaling.cur_scale, self.clip_grad))
            for params, flat in zip(self.fp16_groups, self.fp16_groups_flat, strict=True):
                _update_moved_parameters(params, flat)
        self.zero_grad()
        timers.log([COMPUTE_NORM_TIMER, BASIC_STEP_TIMER])
        return False


class Stage0PerTensor(_Stage0, upstream.StockStage0PerTensor):
    """A master for each parameter. DeepSpeed chooses this for every other optimizer."""

    @classmethod
    def obstacle(cls, engine: Any) -> str | None:
        only = f"at ZeRO-0, {type(engine.basic_optimizer).__name__} is fused only"
        if engine.mpu is not None or engine.has_moe_layers:
            return f"{only} without model or expert parallelism"
        params = (p for group in engine.basic_optimizer.param_groups for p in group["params"])
        if not all(param.is_contiguous() for param in params if param.requires_grad):
            return f"{only} for contiguous parameters"
        return None

    def fused_step(self) -> bool:
        norm = self._scaled_norm()
        if norm == math.inf:
            return self._skip_invalid_grad_norm()
        self.overflow = False
        self._global_grad_norm = norm  # this wrapper reports it scaled
        self._update_scale(False)

        groups = zip(self.optimizer.param_groups, self.fp32_groups, self.fp16_groups, strict=True)
        shards = [
            Shard(group, master, [_grad(param)], param.data)
            for group, masters, params in groups
            for master, param in zip(masters, params, strict=True)
        ]
        scale = grad_scale(norm, self.loss_scale_config.cur_scale, self.clip_grad)
        update(self.optimizer, shards, scale)
        return False


def _grad(param: Tensor) -> Tensor | int:
    return param.numel() if param.grad is None else param.grad


def _update_moved_parameters(params: list[Tensor], flat: Tensor) -> None:
    """A script may have moved a parameter out of the flat weights, as `module.to` can."""
    start, address = 0, flat.data_ptr()
    for param in params:
        if param.data_ptr() != address + start * flat.itemsize:
            param.data.copy_(flat[start : start + param.numel()].view(param.shape))
        start += param.numel()
