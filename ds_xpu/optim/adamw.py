"""AdamW whose bf16 weights and moments are rounded stochastically, so that small updates count."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ds_xpu.ops.core.library import never_compiled, off_dispatcher
from ds_xpu.ops.optimizers.partition import Partition
from ds_xpu.optim.moments import TORCH_NAMES, FloatMoments, Moments, State
from ds_xpu.optim.step import factors_for, first_seed, step_counter, steps_taken, take_step

_UNSUPPORTED_OPTIONS = ("amsgrad", "capturable", "differentiable")


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` for fp32 and bf16 parameters, on the fused SYCL kernel.

    The rounding noise is a function of `seed`, the step and the element's place in the optimizer.
    `foreach` and `fused` only choose among torch's implementations, so they are ignored.
    """

    _moments: Moments = FloatMoments()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        seed: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "capturable": capturable,
            "differentiable": differentiable,
            "seed": seed,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):  # torch refuses anything else
            _check_options(self.defaults | param_group)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=False):
            _check_options(self.defaults | saved)
            for key, param in zip(saved["params"], group["params"], strict=False):
                if state := state_dict["state"].get(key):
                    self._check_saved_state(state, param)
        seeds = [group["seed"] for group in self.param_groups]
        self._restore(state_dict)
        for group, seed in zip(self.param_groups, seeds, strict=True):
            # torch's AdamW saves no seed.
            group.update(self.defaults | {"seed": seed} | group)
        for state in self.state.values():
            if "step" in state:
                state["step"] = step_counter(steps_taken(state))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    def new_state(self, master: torch.Tensor) -> dict[str, Any]:
        """For offload, which finds room for the moments itself."""
        return self._moments.fitted(master, {})

    @off_dispatcher
    def step_partition(self, group: dict[str, Any], partition: Partition) -> None:
        """For the fused ZeRO step: `step()` on one flat master, without its hooks."""
        master, moments = partition.master, self._moments
        state = moments.fitted(master, self.state.get(master, {}))
        step = steps_taken(state) + 1
        tensors = (state[name] for name in moments.names)
        moments.update_partition(
            partition, *tensors, factors_for(group, step), first_seed(group, 0)
        )
        self.state[master].clear()
        self.state[master].update(state, step=step_counter(step))

    @never_compiled
    def _update(self) -> None:
        take_step(self.param_groups, self.state, self._moments)

    def _restore(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)

    def _check_saved_state(self, state: State, param: Tensor) -> None:
        if "moment_codes" in state and "exp_avg" not in state:
            raise ValueError("This is AdamW8bit's state. Load its adamw_state_dict() instead.")
        if missing := {"step", *TORCH_NAMES} - state.keys():
            raise ValueError(f"This is not AdamW's state: it has no {', '.join(sorted(missing))}.")
        for name in TORCH_NAMES:
            if state[name].shape != param.shape:
                raise ValueError(
                    f"The saved {name} has shape {tuple(state[name].shape)}, and its parameter "
                    f"{tuple(param.shape)}. The state belongs to another model or parameter order."
                )


def _check_options(group: dict[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay"):
        if not group[name] >= 0:
            raise ValueError(f"{name} must be 0 or more, not {group[name]}.")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be two numbers in [0, 1), not {group['betas']}.")
    if not isinstance(group["seed"], int):
        raise TypeError(f"seed must be an int, not {group['seed']!r}.")
    for name in _UNSUPPORTED_OPTIONS:
        if group[name]:
            raise ValueError(f"ds_xpu.optim.AdamW lacks {name}=True. Use torch.optim.AdamW for it.")
