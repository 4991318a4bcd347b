"""AdamW whose bf16 weights and moments are rounded stochastically, so that small updates count."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ds_xpu import ops

_DTYPES = (torch.float32, torch.bfloat16)
_MOMENTS = ("exp_avg", "exp_avg_sq")
_UNSUPPORTED_OPTIONS = ("amsgrad", "capturable", "differentiable")
_SEED_MULTIPLIER = 0x9E3779B97F4A7C15

# A parameter, its gradient, its state if it has any, and the seed of its noise.
_Member = tuple[Tensor, Tensor, dict[str, Tensor] | None, int]


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` for fp32 and bf16 parameters, on the fused SYCL kernel.

    The rounding noise is a function of `seed`, the step and the element's place in the optimizer.
    `foreach` and `fused` only choose among torch's implementations, so they are ignored.
    """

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
                _check_saved_state(state_dict["state"].get(key), param)
        seeds = [group["seed"] for group in self.param_groups]
        super().load_state_dict(state_dict)
        for group, seed in zip(self.param_groups, seeds, strict=True):
            # torch's AdamW saves no seed.
            group.update(self.defaults | {"seed": seed} | group)
        for state in self.state.values():
            if "step" in state:
                # A counter left on the device would make every step wait for it.
                state["step"] = _step_counter(int(state["step"]))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        # Every parameter is checked before any is changed.
        plans = [self._plan(index, group) for index, group in enumerate(self.param_groups)]
        for group, plan in zip(self.param_groups, plans, strict=True):
            for (_, _, steps_taken), members in plan.items():
                self._update(group, members, int(steps_taken) + 1)
        return loss

    def _plan(
        self, group_index: int, group: dict[str, Any]
    ) -> dict[tuple[int, torch.dtype, float], list[_Member]]:
        """The parameters that can share a launch, by device, dtype and steps taken."""
        launches = defaultdict(list)
        group_seed = (group["seed"] * _SEED_MULTIPLIER + group_index) * _SEED_MULTIPLIER % 2**63
        # Frozen parameters are counted too, so freezing one leaves the others' noise alone.
        for seed, param in enumerate(group["params"], group_seed):
            if (grad := param.grad) is None:
                continue
            if grad.layout is not torch.strided:
                raise TypeError("AdamW does not take sparse gradients. Use torch.optim.SparseAdam.")
            state = self.state.get(param)
            key = (param.get_device(), param.dtype, state["step"].item() if state else 0.0)
            launches[key].append((param, grad, state, seed % 2**63))
        for _, dtype, _ in launches:
            _check_trainable(dtype)
        return launches

    def _update(self, group: dict[str, Any], members: list[_Member], step: int) -> None:
        params, grads, known_states, seeds = zip(*members, strict=True)
        states = [
            state or self._new_state(param)
            for param, state in zip(params, known_states, strict=True)
        ]
        if group["maximize"]:
            grads = torch._foreach_neg(grads)

        def launch(grads: Sequence[Tensor]) -> None:
            ops.adam_step(
                params,
                grads,
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                lr=float(group["lr"]),
                betas=(float(group["betas"][0]), float(group["betas"][1])),
                eps=group["eps"],
                step=step,
                weight_decay=group["weight_decay"],
                rounding_seeds=seeds if params[0].dtype == torch.bfloat16 else None,
            )

        try:
            launch(grads)
        except (TypeError, ValueError):
            # Nothing was written. The model may have been moved or cast since the last step, or
            # the state loaded from another layout. Looking for that first would double host time.
            for param, state in zip(params, states, strict=True):
                state.update({name: _laid_out_like(param, state[name]) for name in _MOMENTS})
            launch(list(map(_laid_out_like, params, grads)))
        # A tensor, which torch would otherwise make anew for each counter.
        torch._foreach_add_([state["step"] for state in states], _step_counter(1), alpha=1)

    def _new_state(self, param: Tensor) -> dict[str, Tensor]:
        moments = {name: torch.zeros_like(param) for name in _MOMENTS}
        self.state[param].update(step=_step_counter(0), **moments)
        return self.state[param]


def _step_counter(steps_taken: int) -> Tensor:
    return torch.tensor(steps_taken, dtype=torch.float32, device="cpu")


def _laid_out_like(param: Tensor, tensor: Tensor) -> Tensor:
    """The kernel pairs elements by their place in memory."""
    alike = (tensor.dtype, tensor.device) == (param.dtype, param.device)
    if alike and tensor.stride() == param.stride():
        return tensor
    return torch.empty_like(param).copy_(tensor)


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


def _check_trainable(dtype: torch.dtype) -> None:
    if dtype not in _DTYPES:
        raise TypeError(
            f"ds_xpu.optim.AdamW trains float32 and bfloat16 parameters, not {dtype}. "
            "Cast the model to one of them, or use torch.optim.AdamW."
        )


def _check_saved_state(state: dict[str, Any] | None, param: Tensor) -> None:
    if not state:
        return
    if missing := {"step", *_MOMENTS} - state.keys():
        raise ValueError(f"This is not AdamW's state: it has no {', '.join(sorted(missing))}.")
    for name in _MOMENTS:
        if state[name].shape != param.shape:
            raise ValueError(
                f"The saved {name} has shape {tuple(state[name].shape)}, and its parameter "
                f"{tuple(param.shape)}. The state belongs to another model or parameter order."
            )
