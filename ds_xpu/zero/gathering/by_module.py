"""DeepSpeed's own gathering, which fetches each module's weights as the module runs."""

from typing import Any

from deepspeed.runtime.zero.partitioned_param_coordinator import iter_params
from deepspeed.utils import z3_leaf_module

from ds_xpu.zero import upstream
from ds_xpu.zero.wire.agreement import Checksum


class ByModule(upstream.StockGathering):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.gathered = Checksum()
        super().__init__(*args, **kwargs)

    def pre_sub_module_forward_function(self, sub_module: Any) -> None:
        for param in iter_params(sub_module, recurse=z3_leaf_module(sub_module)):
            if not param.ds_persist:
                self.gathered.add(param.ds_id)
        super().pre_sub_module_forward_function(sub_module)

    def partition_changed(self, param: Any) -> None:
        if param.ds_persist and not param.ds_active_sub_modules:
            param.partition()  # so that it is gathered anew

    def abandon_pass(self) -> None:
        """After a pass that failed halfway."""
        self.release_backward_leftovers()
        self.partition_all_parameters()
        coordinator = self.get_param_coordinator()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()
        for module in self.module.modules():
            module.applied_pre_backward_ref_cnt = 0
