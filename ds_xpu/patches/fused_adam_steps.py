"""FusedAdam counts each parameter's steps, as torch's Adam does."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ds_xpu.patches import Patch


def _step(optimizer: Any, closure: Callable[[], Any] | None = None, **_unused: None) -> Any:
    import torch

    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    for group in optimizer.param_groups:
        for (_, step), rows in _rows_by_type_and_step(optimizer.state, group).items():
            optimizer.multi_tensor_adam(
                0,
                None,
                [list(column) for column in zip(*rows, strict=True)],
                group["lr"],
                *group["betas"],
                group["eps"],
                step,
                optimizer.adam_w_mode,
                int(bool(group["bias_correction"])),
                group["weight_decay"],
            )
    return loss


def _rows_by_type_and_step(states: Any, group: dict[str, Any]) -> dict[Any, list[Any]]:
    import torch

    params = [param for param in group["params"] if param.grad is not None]
    if any(param.grad.is_sparse for param in params):
        raise RuntimeError("FusedAdam does not take sparse gradients. Use torch.optim.SparseAdam.")
    first_step = group.setdefault("step", 0)
    # In a state that stock DeepSpeed saved, one parameter has the count for its whole group.
    started = [states[param] for param in group["params"] if states.get(param)]
    most = max((int(state["step"]) for state in started), default=0)
    for state in started:
        if state["step"] == first_step:
            state["step"] = most

    rows = defaultdict(list)
    for param in params:
        state = states[param]
        if not state:
            moments = {name: torch.zeros_like(param.data) for name in ("exp_avg", "exp_avg_sq")}
            state.update(step=first_step, **moments)
        state["step"] = int(state["step"]) + 1
        row = (param.grad.data, param.data, state["exp_avg"], state["exp_avg_sq"])
        rows[param.dtype, state["step"]].append(row)
    return rows


def _replace_step() -> None:
    from deepspeed.ops.adam import FusedAdam

    FusedAdam.step = _step


PATCH = Patch(
    name="fused_adam_steps",
    reason="FusedAdam's bias correction is wrong when a gradient is missing or types mix.",
    replaces=("deepspeed.ops.adam:FusedAdam.step",),
    apply=_replace_step,
)
