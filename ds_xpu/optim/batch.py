"""Parameters that share a launch: of one group, device and dtype, and at the same step."""

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_xpu.csrc.kernels.adam_update import AdamFactors
from ds_xpu.ops.factors import adam_factors
from ds_xpu.ops.rows import Lists, Rows
from ds_xpu.optim.moments import Moments, State

_STEP = itemgetter("step")
# float32, in which torch counts steps, cannot add 1 to this.
_LAST_FLOAT32_COUNT = 2**24


class Member(NamedTuple):
    param: Tensor
    grad: Tensor
    state: State
    seed: int


class Batch:
    def __init__(self, members: Sequence[Member], moments: Moments) -> None:
        self._moments = moments
        self._seeds = [member.seed for member in members]
        self._steps_taken = steps_taken(members[0].state)
        params, grads, states, _ = zip(*members, strict=True)
        self.lists: Lists = [list(map(local, each)) for each in self._lists(params, grads, states)]
        self._rows = Rows(moments.columns, self.lists)
        # Each state's counter is a view of this one tensor, so that one addition counts for all.
        counters = step_counter(self._steps_taken).repeat(len(members))
        self._counts = counters.numpy()
        for state, counter in zip(states, counters, strict=True):
            state["step"] = counter
        self._outline = _outline(states)

    def serves(
        self, params: Sequence[Tensor], grads: Sequence[Any], states: Sequence[State]
    ) -> bool:
        """Takes the tensors of a later step, if they are laid out as those of the first."""
        try:
            outline = _outline(states)
            self.lists = self._lists(params, grads, states)
        except (KeyError, TypeError):  # someone has rewritten the state
            return False
        return (
            outline == self._outline
            and self._steps_taken != _LAST_FLOAT32_COUNT
            and bool((self._counts == self._steps_taken).all())
            and self._rows.describe(list(chain(*self.lists)))
        )

    def update(self, group: dict[str, Any]) -> None:
        # Kept any longer, the gradients would outlive zero_grad().
        lists, self.lists = self.lists, []
        factors = factors_for(group, self._steps_taken + 1)
        self._moments.update(self._rows, lists, factors, self._seeds)
        self._steps_taken += 1
        self._counts += 1
        # Lets autograd notice a backward pass through weights that have since changed.
        torch.autograd.graph.increment_version(lists[0])

    def _lists(
        self, params: Sequence[Tensor], grads: Sequence[Tensor], states: Sequence[State]
    ) -> Lists:
        moments = (list(map(itemgetter(name), states)) for name in self._moments.names)
        return [params, grads, *moments]


def _outline(states: Sequence[State]) -> tuple[list[int], int]:
    """Where the counters lie, and how many entries there are: a loader may add some."""
    return list(map(Tensor.data_ptr, map(_STEP, states))), sum(map(len, states))


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, if the tensor is one of FSDP2's."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def steps_taken(state: State) -> int:
    return int(state.get("step", 0))


def step_counter(steps: int) -> Tensor:
    """On the host, or every step would wait for the device."""
    dtype = torch.float32 if steps < _LAST_FLOAT32_COUNT else torch.float64
    return torch.tensor(steps, dtype=dtype, device="cpu")


def factors_for(group: dict[str, Any], step: int) -> AdamFactors:
    betas = (float(group["betas"][0]), float(group["betas"][1]))
    factors = adam_factors(float(group["lr"]), betas, group["eps"], step, group["weight_decay"])
    # The first moment is the only place where the gradient's sign counts.
    if group["maximize"]:
        return factors._replace(one_minus_beta1=-factors.one_minus_beta1)
    return factors
