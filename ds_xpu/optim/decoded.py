"""A moment's values that take no room in a file: they are decoded from the codes when used.

Checkpoints name this class, so it stays here and keeps its arguments.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ds_xpu.ops.optimizers.block_moments import BLOCK_SIZE, decode

_DECODED_AT_ONCE = 1 << 22


class Decoded(Tensor):
    _parts: tuple[Tensor, Tensor, int]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, codes: Tensor, scales: Tensor, which: int, shape: Any, dtype: Any) -> Any:
        """`which` is 0 for `exp_avg`, and 1 for `exp_avg_sq`."""
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        self._parts = codes, scales, which
        return self

    def __init__(self, *_arguments: Any) -> None:
        """`__new__` has done it all."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Decoded, (*self._parts, tuple(self.shape), self.dtype)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._whole()

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """An optimizer that loads a state calls this, and then needs real memory."""
        return self._whole().to(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.detach.default:  # as DeepSpeed does before it saves
            return cls(*args[0]._parts, args[0].shape, args[0].dtype)
        # DeepSpeed's converter takes one parameter's part at a time.
        if op is torch.ops.aten.slice.Tensor and args[0].dim() == 1 and len(args) == 4:
            return args[0]._span(*slice(*args[2:]).indices(len(args[0]))[:2])
        args, kwargs = tree_map_only(cls, cls._whole, (args, kwargs or {}))
        return op(*args, **kwargs)

    def _whole(self) -> Tensor:
        return self._span(0, self.numel()).view(self.shape)

    def _span(self, start: int, stop: int) -> Tensor:
        codes, scales, which = self._parts
        values = torch.empty(max(stop - start, 0), dtype=self.dtype, device="cpu")
        for at in range(start, stop, _DECODED_AT_ONCE):
            part = values[at - start :][:_DECODED_AT_ONCE]
            blocks = slice(at // BLOCK_SIZE, -(-(at + len(part)) // BLOCK_SIZE))
            moment = decode(codes[blocks], scales[blocks], codes[blocks].numel())[which]
            part.copy_(moment[at % BLOCK_SIZE :][: len(part)])
        return values
