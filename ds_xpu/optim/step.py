"""One step of AdamW over all its parameters, with a launch for each set of like ones."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ds_xpu.ops.core.checks import check_has_memory, check_tensor, pairs_with
from ds_xpu.ops.optimizers.adam import AdamFactors, adam_factors
from ds_xpu.ops.optimizers.rows import update_rows
from ds_xpu.optim.moments import Moments, State

Group = dict[str, Any]

_DTYPES = (torch.float32, torch.bfloat16)
_SEED_MULTIPLIER = 0x9E3779B97F4A7C15
# float32, in which torch counts steps, cannot add 1 to this.
_LAST_FLOAT32_COUNT = 2**24


class _Row(NamedTuple):
    param: Tensor
    grad: Tensor
    state: State
    seed: int


@torch.no_grad()
def take_step(groups: Sequence[Group], state: dict[Tensor, State], moments: Moments) -> None:
    """Refuses what cannot be trained, before it starts or changes any state."""
    fitted: dict[Tensor, State] = {}
    together, alone = defaultdict(list), []
    for index, seed, param, grad in _with_gradients(groups):
        repeated = param in fitted
        if not repeated:
            fitted[param] = moments.fitted(param, state.get(param, {}))
        row = _Row(_local(param), _local(grad), fitted[param], seed)
        if repeated or not _can_update_in_place(row, moments):
            alone.append((index, row))
        else:
            together[index, param.device, param.dtype, steps_taken(row.state)].append(row)

    for (index, *_), rows in together.items():
        _update(groups[index], rows, moments)
    # One at a time, so that the copies are small and each sees the updates before it.
    for index, row in alone:
        weights = moments.new_dense_like(row.param).copy_(row.param)
        grad = torch.empty_like(weights).copy_(row.grad)
        _update(groups[index], [row._replace(param=weights, grad=grad)], moments)
        row.param.copy_(weights)
    for param, new_state in fitted.items():
        state[param].clear()
        state[param].update(new_state)


def steps_taken(state: State) -> int:
    return int(state.get("step", 0))


def step_counter(steps: int) -> Tensor:
    """On the host, or every step would wait for the device."""
    dtype = torch.float32 if steps < _LAST_FLOAT32_COUNT else torch.float64
    return torch.tensor(steps, dtype=dtype, device="cpu")


def factors_for(group: Group, step: int) -> AdamFactors:
    betas = (float(group["betas"][0]), float(group["betas"][1]))
    factors = adam_factors(float(group["lr"]), betas, group["eps"], step, group["weight_decay"])
    # The first moment is the only place where the gradient's sign counts.
    if group["maximize"]:
        return factors._replace(one_minus_beta1=-factors.one_minus_beta1)
    return factors


def first_seed(group: Group, group_index: int) -> int:
    """The seed of the noise that rounds the group's first parameter. The others' follow it."""
    return (group["seed"] * _SEED_MULTIPLIER + group_index) * _SEED_MULTIPLIER % 2**63


def _update(group: Group, rows: list[_Row], moments: Moments) -> None:
    params, grads, states, seeds = map(list, zip(*rows, strict=True))
    step = steps_taken(states[0]) + 1
    factors = factors_for(group, step)
    lists = [params, grads, *([_local(each[name]) for each in states] for name in moments.names)]
    update_rows(moments.columns, lists, partial(moments.update, factors=factors, seeds=seeds))
    for state, counter in zip(states, step_counter(step).repeat(len(rows)), strict=True):
        state["step"] = counter


def _with_gradients(groups: Sequence[Group]) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    # Replicas must round alike, though each may list its parameters in another order.
    has_replicas = dist.is_initialized() and dist.get_world_size() > 1
    for group_index, group in enumerate(groups):
        # Frozen parameters are counted too, so freezing one leaves the others' noise alone.
        for place, param in enumerate(group["params"], first_seed(group, group_index)):
            seed = first_seed(group, 0) if has_replicas else place
            if (grad := param.grad) is not None:
                if hasattr(grad, "redistribute"):  # tensor parallelism may leave it a partial sum
                    grad = grad.redistribute(placements=param.placements)
                _check_trainable(_local(param), _local(grad))
                yield group_index, seed % 2**63, param, grad


def _local(tensor: Tensor) -> Tensor:
    """This rank's shard, if the tensor is one of FSDP2's."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _can_update_in_place(row: _Row, moments: Moments) -> bool:
    return (
        moments.can_update_in_place(row.param)
        and row.grad.dtype == row.param.dtype
        and pairs_with(row.grad, row.param)
        and not (row.param.is_neg() or row.grad.is_neg())
    )


def _check_trainable(param: Tensor, grad: Tensor) -> None:
    if grad.layout is not torch.strided:
        raise TypeError("AdamW does not take sparse gradients. Use torch.optim.SparseAdam.")
    if param.dtype not in _DTYPES:
        raise TypeError(
            f"ds_xpu's AdamW trains float32 and bfloat16 parameters, not {param.dtype}. "
            "Cast the model to one of them, or use torch.optim.AdamW."
        )
    check_tensor("a parameter", param, _DTYPES)
    check_has_memory("a parameter", param)
    check_has_memory("a gradient", grad)
    if grad.shape != param.shape:
        shapes = f"{tuple(param.shape)} has a gradient of shape {tuple(grad.shape)}"
        raise ValueError(f"A parameter of shape {shapes}.")
    if any(
        size > 1 and not stride for size, stride in zip(param.shape, param.stride(), strict=True)
    ):
        raise ValueError("A parameter is expanded, so its elements share memory. Clone it.")
