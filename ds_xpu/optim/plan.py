"""Which parameters a step launches together. Most steps reuse the plan of the one before."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from ds_xpu.ops.checks import check_has_memory, check_tensor, pairs_with
from ds_xpu.optim.batch import Batch, Member, local, steps_taken
from ds_xpu.optim.moments import Moments, State

Groups = Sequence[dict[str, Any]]

_DTYPES = (torch.float32, torch.bfloat16)
_SEED_MULTIPLIER = 0x9E3779B97F4A7C15
_GRAD = attrgetter("grad")


class Plan:
    @torch.no_grad()
    def __init__(self, groups: Groups, state: dict[Tensor, State], moments: Moments) -> None:
        """Refuses what cannot be trained, before it starts or changes any state."""
        self._moments = moments
        fitted: dict[Tensor, State] = {}
        together, self._alone = defaultdict(list), []
        for group_index, seed, param, grad in _with_gradients(groups):
            repeated = param in fitted
            if not repeated:
                fitted[param] = moments.fitted(param, state.get(param, {}))
            member = Member(param, grad, fitted[param], seed)
            if repeated or not self._can_update_in_place(local(param), local(grad)):
                self._alone.append((group_index, member))
            else:
                key = (group_index, param.device, param.dtype, steps_taken(member.state))
                together[key].append(member)
        self._batches = [(key[0], Batch(members, moments)) for key, members in together.items()]
        for param, new_state in fitted.items():
            state[param].clear()
            state[param].update(new_state)

        params = _all_params(groups)
        self._reusable = not self._alone and all(local(param) is param for param in fitted)
        self._outline, self._tensors = _outline(groups), [*params, *state]
        self._idle = [at for at, param in enumerate(params) if param not in fitted]
        self._alone = [
            (at, member._replace(state=state[member.param])) for at, member in self._alone
        ]
        in_params, in_state = ({id(p): at for at, p in enumerate(each)} for each in (params, state))
        self._places = [
            [[places[id(member.param)] for member in members] for places in (in_params, in_state)]
            for members in together.values()
        ]

    def serves(self, groups: Groups, state: dict[Tensor, State]) -> bool:
        """Whether the plan holds for this step too. Hashing a tensor is slow, so it uses places."""
        params = _all_params(groups)
        tensors = [*params, *state]
        if not (
            self._reusable
            and _outline(groups) == self._outline
            and len(tensors) == len(self._tensors)
            and all(map(is_, tensors, self._tensors))
        ):
            return False
        grads, states = list(map(_GRAD, params)), list(state.values())
        return all(grads[at] is None for at in self._idle) and all(
            batch.serves(_pick(params, places), _pick(grads, places), _pick(states, state_places))
            for (_, batch), (places, state_places) in zip(self._batches, self._places, strict=True)
        )

    def run(self, groups: Groups) -> None:
        for group_index, batch in self._batches:
            batch.update(groups[group_index])
        while self._alone:
            group_index, member = self._alone.pop(0)
            self._update_copy(groups[group_index], member)

    def _can_update_in_place(self, param: Tensor, grad: Tensor) -> bool:
        return (
            self._moments.can_update_in_place(param)
            and grad.dtype == param.dtype
            and pairs_with(grad, param)
            and not (param.is_neg() or grad.is_neg())
        )

    @torch.no_grad()
    def _update_copy(self, group: dict[str, Any], member: Member) -> None:
        """One at a time, so that the copies are small and each sees the updates before it."""
        param = local(member.param)
        weights = self._moments.new_dense_like(param).copy_(param)
        grad = torch.empty_like(weights).copy_(local(member.grad))
        Batch([member._replace(param=weights, grad=grad)], self._moments).update(group)
        param.copy_(weights)


def first_seed(group: dict[str, Any], group_index: int) -> int:
    """Of the noise that rounds the group's first parameter. The others' follow it."""
    return (group["seed"] * _SEED_MULTIPLIER + group_index) * _SEED_MULTIPLIER % 2**63


def _with_gradients(groups: Groups) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    for group_index, group in enumerate(groups):
        # Frozen parameters are counted too, so freezing one leaves the others' noise alone.
        for seed, param in enumerate(group["params"], first_seed(group, group_index)):
            if (grad := param.grad) is not None:
                if hasattr(grad, "redistribute"):  # tensor parallelism may leave it a partial sum
                    grad = grad.redistribute(placements=param.placements)
                _check_trainable(local(param), local(grad))
                yield group_index, seed % 2**63, param, grad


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


def _all_params(groups: Groups) -> list[Tensor]:
    return list(chain.from_iterable(group["params"] for group in groups))


def _outline(groups: Groups) -> list[tuple[int, int]]:
    return [(len(group["params"]), group["seed"]) for group in groups]


def _pick(values: list[Any], places: list[int]) -> list[Any]:
    return [values[at] for at in places]
