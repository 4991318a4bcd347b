"""The two wrappers that train 16-bit weights without ZeRO, in bf16 as well as fp16."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any

from deepspeed.runtime.fp16.fused_optimizer import BASIC_STEP_TIMER, COMPUTE_NORM_TIMER
from deepspeed.utils.timer import NoopTimer
from torch import Tensor

from ds_xpu.zero import upstream
from ds_xpu.zero.changes.edits import adopt, return_moved
from ds_xpu.zero.step.norm import grad_scale, say_skipped
from ds_xpu.zero.step.replicated import model_parallel_group, read_replicated
from ds_xpu.zero.step.update import Shard, update
from ds_xpu.zero.wrappers.wrapper import Wrapper, timed

if TYPE_CHECKING:
    _Base = upstream.Stage0
else:
    _Base = object


class _Stage0(Wrapper, _Base):
    """The engine scales the loss only for a `ZeROOptimizer`, so both classes are one too."""

    shows_moments = False
    torch_autocast_gradscaler = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        upstream.StockPasses.__init__(self)

    def initialize_optimizer_states(self) -> None:
        """DeepSpeed takes a step on zero gradients here, which decays the weights."""

    def needs_scaler(self) -> bool:
        return self.custom_loss_scaler or self.loss_scale_config.use_grad_scaling

    def scale_if_loss(self, value: Any) -> Any:
        if self.custom_loss_scaler or not self.needs_scaler():
            return super().scale_if_loss(value)
        return value.float() * self.loss_scale_config.cur_scale

    def _skip_invalid_grad_norm(self) -> bool:
        if not self.loss_scale_config.dynamic_loss_scale:
            say_skipped()
        return super()._skip_invalid_grad_norm()

    def _scaled_norm(self) -> float:
        """inf if the step is to be skipped."""
        engine = self.engine
        # Averaging has spread any overflow among the replicas, unless some gradients were left out.
        spread = self.mpu is None and engine.enable_backward_allreduce and not engine.has_moe_layers
        scope = None if spread else (engine.data_parallel_group, model_parallel_group(self.mpu))
        grads = [[param.grad for param in params] for params in self.fp16_groups]
        found = read_replicated(self, self.fp16_groups, grads, scope)
        return math.inf if found.overflow else found.norm


class Stage0Flat(_Stage0, upstream.StockStage0Flat, upstream.StockPasses):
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
        self.zero_grad()
        timers.log([COMPUTE_NORM_TIMER, BASIC_STEP_TIMER])
        return False

    def watched_weights(self) -> tuple[Iterable[Tensor], Sequence[Tensor]]:
        return chain(*self.fp16_groups), self.fp16_groups_flat

    def adopt_edits(self) -> None:
        for index, params in enumerate(self.fp16_groups):
            flat = self.fp16_groups_flat[index]
            return_moved(params, accumulate(map(Tensor.numel, params), initial=0), flat)
            adopt(self.fp32_groups_flat[index], flat)

    def show_masters(self) -> None:
        for flat, master in zip(self.fp16_groups_flat, self.fp32_groups_flat, strict=True):
            flat.data.copy_(master.data)


class Stage0PerTensor(_Stage0, upstream.StockStage0PerTensor, upstream.StockPasses):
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

    def step(self, closure: Any = None) -> bool:
        scale = self.loss_scale_config.cur_scale
        overflow = super().step(closure)
        self._global_grad_norm /= scale  # this wrapper alone would report it scaled
        return overflow

    def fused_step(self) -> bool:
        norm = self._scaled_norm()
        if norm == math.inf:
            return self._skip_invalid_grad_norm()
        self.overflow = False
        self._global_grad_norm = norm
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

    def watched_weights(self) -> tuple[Iterable[Tensor], Sequence[Tensor]]:
        params = list(chain(*self.fp16_groups))
        return params, params

    def adopt_edits(self) -> None:
        for master, param in zip(chain(*self.fp32_groups), chain(*self.fp16_groups), strict=True):
            adopt(master, param)

    def show_masters(self) -> None:
        for master, param in zip(chain(*self.fp32_groups), chain(*self.fp16_groups), strict=True):
            param.data.copy_(master.data)


def _grad(param: Tensor) -> Tensor | int:
    return param.numel() if param.grad is None else param.grad
