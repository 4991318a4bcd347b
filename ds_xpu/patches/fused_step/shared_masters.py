"""Makes a bf16 master of ZeRO-1 or ZeRO-2 the weight itself, as ZeRO-3 does by itself."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from torch import Tensor

from ds_xpu.patches.fused_step.zero12 import own_weights

_MOVED_APART = (OffloadStateTypeEnum.hp_params, OffloadStateTypeEnum.lp_params)


class SharedMasters:
    def __init__(self, zero: Any) -> None:
        self._zero = zero
        self._masters = {
            index: master
            for index, master in enumerate(zero.single_partition_of_fp32_groups)
            if master.dtype == own_weights(zero, index).dtype == torch.bfloat16
        }
        if not self._masters:
            return
        zero._get_groups_without_padding = partial(_to_save, zero._get_groups_without_padding)
        zero._link_all_hp_params = partial(self._link, zero._link_all_hp_params)
        zero.offload_states = partial(self._offload, zero.offload_states)
        zero.reload_states = partial(self._reload, zero.reload_states)
        self._share()

    def _share(self) -> None:
        for index, master in self._masters.items():
            master.data = own_weights(self._zero, index)
        self._shared = True
        self._zero._link_all_hp_params()
        self._zero._relink_hp_params_optimizer_state()

    def _link(self, stock: Callable[[], None]) -> None:
        stock()
        for index in self._masters:
            for param in self._zero.bit16_groups[index]:
                param.set_full_hp_param = partial(_set, param.set_full_hp_param, param)

    def _offload(
        self,
        stock: Callable[..., None],
        include: Container[Any] | None = None,
        *args: Any,
        **options: Any,
    ) -> None:
        """DeepSpeed moves masters and weights separately, and a view would hold on to memory."""
        if self._shared and any(include is None or kind in include for kind in _MOVED_APART):
            for master in self._masters.values():
                master.data = master.data.clone()
            self._shared = False
        stock(include, *args, **options)

    def _reload(self, stock: Callable[..., None], *args: Any, **options: Any) -> None:
        stock(*args, **options)
        if not self._shared:
            self._share()


def _to_save(stock: Callable[[list[Tensor]], list[Tensor]], masters: list[Tensor]) -> list[Tensor]:
    """torch saves all the storage behind a view, which here is every rank's partition."""
    return [master.detach().to("cpu", copy=True) for master in stock(masters)]


def _set(
    stock: Callable[..., None], param: Tensor, value: Tensor, optim_state_key: str | None = None
) -> None:
    stock(value, optim_state_key)
    if optim_state_key is None:  # else each replica would change only in the part that it owns
        param.data.copy_(value.reshape(param.shape))
