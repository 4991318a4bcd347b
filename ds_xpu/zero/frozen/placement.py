"""Where each frozen partition lives, from the making of its model until the engine has it.

While a model loads, nothing tells which weights will be frozen: PEFT does that afterwards. So they
wait in files, which the system may page out, unless the config says that the base is frozen.
"""

import os
from tempfile import NamedTemporaryFile
from typing import Any

import torch
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus
from torch import Tensor, nn

from ds_xpu import notices, settings
from ds_xpu.ops.core.checks import FLOAT_NAMES
from ds_xpu.zero import offloads_to, stock_step_asked_for
from ds_xpu.zero.allocator import make_room_for_a_lasting_tensor
from ds_xpu.zero.frozen import codes
from ds_xpu.zero.offload.pinned import PinnedMemory
from ds_xpu.zero.section import Format, encodes_frozen, section_of

LEAST_FOR_A_FILE = 1 << 20  # elements


def is_served(config: Any) -> bool:
    """Or else DeepSpeed encodes the frozen weights itself, if it is asked to."""
    return encodes_frozen(config) and can_hold_codes(config)


def can_hold_codes(config: Any) -> bool:
    zero = config.zero_config
    is_plain = zero.zero_hpz_partition_size == 1 and offloads_to(zero.offload_param) != "nvme"
    return zero.stage == 3 and is_plain and not stock_step_asked_for()


class Placement:
    def __init__(self, config: Any) -> None:
        self.section = section_of(config)
        self._pinned = PinnedMemory(config.zero_config)
        self._offloads = bool(offloads_to(config.zero_config.offload_param))
        self._room_on_card = self.section.frozen_bytes_on_card
        self._tables: set[tuple[int, ...]] = set()  # the embeddings' shapes

    def suits(self, param: Any) -> bool:
        """Norms and biases are small, and stay exact. So do another library's codes."""
        is_plain = type(param) is nn.Parameter and param.dtype in FLOAT_NAMES
        return is_plain and len(getattr(param, "ds_shape", param.shape)) > 1

    def is_delicate(self, module: nn.Module, param: Any) -> bool:
        """Embeddings, the head and routers keep 8 bits. A model makes its embeddings first."""
        shape = tuple(getattr(param, "ds_shape", param.shape))
        if isinstance(module, nn.Embedding):
            self._tables.add(shape)
        return shape in self._tables or "Router" in type(module).__name__

    def keep_as_codes(self, param: Any, values: Tensor, wanted: Format) -> bool:
        """`values` are this rank's partition. Returns whether its size allows that."""
        if not (kind := codes.format_for(len(values), wanted)):
            return False
        packed = codes.encode(values.to(self._pinned.device), kind)
        if self._offloads and len(packed) > self._room_on_card:
            packed = self._pinned.copy_of(packed)
        else:
            make_room_for_a_lasting_tensor()
            packed = packed.clone()
            self._room_on_card -= len(packed)
        partition, scales = codes.split(packed, len(values), kind, param.dtype)
        _set_partition(param, partition, len(values), ds_quant_scale=scales, ds_xpu_packed=packed)
        return True

    def let_wait(self, param: Any, size: int) -> None:
        _set_partition(param, _in_a_file(size, param.dtype), size, ds_xpu_waits=True)

    def adopt_deepspeeds_codes(self, model: nn.Module) -> None:
        """`zero.Init` makes those if it is asked by its argument, and not by a config."""
        for param in model.parameters():
            theirs: Any = getattr(param, "ds_tensor", None)
            if hasattr(theirs, "ds_quant_scale") and codes.packed_of(param) is None:
                scales = theirs.ds_quant_scale.view(-1, 1)
                values = (theirs.view(len(scales), -1) * scales).view(-1).to(param.dtype)
                if not self.keep_as_codes(param, values, "int8"):
                    _set_partition(param, values, len(values))

    def finish(self, model: nn.Module) -> None:
        """Now that it is known what trains. Parameters without a partition get theirs later."""
        owned: list[tuple[Any, Any]] = [
            (each, param) for each in model.modules() for param in each.parameters(False)
        ]
        self._room_on_card -= codes.bytes_on_card(model)
        for module, param in owned:
            if not self.suits(param):
                continue
            kind = "int8" if self.is_delicate(module, param) else self.section.frozen_base or "int8"
            param.ds_xpu_format = kind
            if getattr(param, "ds_tensor", None) is not None:
                self._place(param, kind)

    def _place(self, param: Any, kind: Format) -> None:
        values, device = param.ds_tensor, self._pinned.device
        if codes.packed_of(param) is not None:
            if not param.requires_grad:
                return
            values = codes.decoded(param, device)
        else:
            is_encoded = not param.requires_grad and self.keep_as_codes(param, values, kind)
            if is_encoded or not hasattr(values, "ds_xpu_waits"):
                return
        # Under offload, the wrapper will copy it to pinned memory.
        _set_partition(param, values.detach().to("cpu" if self._offloads else device), len(values))


def _set_partition(param: Any, tensor: Tensor, size: int, **more: Any) -> None:
    state = {"ds_numel": size, "status": PartitionedParamStatus.AVAILABLE, "final_location": None}
    vars(tensor).update(state | more)
    param.ds_tensor = tensor


def _in_a_file(size: int, dtype: torch.dtype) -> Tensor:
    if size >= LEAST_FOR_A_FILE:
        folder = settings.cache_dir()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with NamedTemporaryFile(dir=folder) as file:  # its name goes at once
                os.posix_fallocate(file.fileno(), 0, size * dtype.itemsize)
                return torch.from_file(file.name, True, size, dtype=dtype)
        except OSError as error:
            notices.warn_once(
                f"the weights wait in RAM until it is known which are frozen, since {folder} "
                f'cannot take them ({error.strerror}). With "ds_xpu": {{"frozen_base": "int8"}} in '
                "the config they are encoded as they load."
            )
    return torch.empty(size, dtype=dtype, device="cpu")
