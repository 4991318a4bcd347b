"""The two ways in which AdamW keeps a parameter's moments."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ds_xpu.ops.core.checks import pairs_with
from ds_xpu.ops.optimizers import adam, adam8bit, block_moments
from ds_xpu.ops.optimizers.adam import AdamFactors
from ds_xpu.ops.optimizers.rows import Column, Lists, Rows

State = dict[str, Any]
TORCH_NAMES = ("exp_avg", "exp_avg_sq")


class Moments(Protocol):
    names: tuple[str, str]  # of the state's tensors, in the kernel's order
    columns: Sequence[Column]
    update_partition: Callable[..., None]

    def can_update_in_place(self, tensor: Tensor) -> bool: ...

    def new_dense_like(self, tensor: Tensor) -> Tensor:
        """Room for a copy that can be updated in place."""

    def fitted(self, param: Tensor, state: State) -> State:
        """`state` as the kernel needs it, started if empty. The one given is left as it is."""

    def update(self, rows: Rows, lists: Lists, factors: AdamFactors, seeds: list[int]) -> None: ...


class FloatMoments:
    """As in torch: in the parameter's own type and layout."""

    names = TORCH_NAMES
    columns: Sequence[Column] = adam.COLUMNS
    update_partition: Callable[..., None] = staticmethod(adam.update_partition)

    def can_update_in_place(self, tensor: Tensor) -> bool:
        return pairs_with(tensor, tensor)

    def new_dense_like(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor)

    def fitted(self, param: Tensor, state: State) -> State:
        return state | {name: self._fitted(param, state.get(name)) for name in self.names}

    def update(self, rows: Rows, lists: Lists, factors: AdamFactors, seeds: list[int]) -> None:
        adam.update(rows, lists, factors, seeds if rows.dtype == torch.bfloat16 else None)

    def _fitted(self, param: Tensor, moment: Tensor | None) -> Tensor:
        """The model may have been moved or cast, or the state loaded from another layout."""
        if moment is None:
            return torch.zeros_like(param)
        alike = (moment.dtype, moment.device) == (param.dtype, param.device)
        if alike and pairs_with(moment, param) and not moment.is_neg():
            return moment
        return torch.empty_like(param).copy_(moment)


class EightBitMoments:
    """A byte each, in the order of the flattened parameter."""

    FORMAT = 1

    names = ("moment_codes", "moment_scales")
    columns: Sequence[Column] = adam8bit.COLUMNS
    update_partition: Callable[..., None] = staticmethod(adam8bit.update_partition)

    def can_update_in_place(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous()

    def new_dense_like(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, memory_format=torch.contiguous_format)

    def fitted(self, param: Tensor, state: State) -> State:
        """Values under torch's names win: a universal checkpoint is loaded straight into them."""
        if hasattr(param, "to_local"):
            raise TypeError(
                "AdamW8bit cannot train FSDP2's sharded parameters, whose checkpoints would lose "
                "its blocks. Use DeepSpeed's ZeRO, or ds_xpu.optim.AdamW."
            )
        if TORCH_NAMES[0] in state:
            coded = block_moments.zeros(param)
            exp_avg, exp_avg_sq = (state[name].reshape(param.numel()) for name in TORCH_NAMES)
            block_moments.encode(exp_avg, exp_avg_sq, *coded)
        elif self.names[0] in state:
            coded = (state[self.names[0]].to(param.device), state[self.names[1]].to(param.device))
        else:
            coded = block_moments.zeros(param)
        others = {name: value for name, value in state.items() if name not in TORCH_NAMES}
        return others | dict(zip(self.names, coded, strict=True), moment_format=self.FORMAT)

    def update(self, rows: Rows, lists: Lists, factors: AdamFactors, seeds: list[int]) -> None:
        adam8bit.update(rows, lists, factors, seeds)
