"""Parameters that the script freezes or unfreezes after `initialize`.

DeepSpeed updates flat partitions, and decides only once which parameters lie in them.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ds_xpu.zero.step.norm import current_device
from ds_xpu.zero.step.readback import Readback, Scope


class Freezing:
    def __init__(self, given: Sequence[Tensor], names: Mapping[Tensor, str]) -> None:
        """`given` are all the parameters that the script gave its optimizer."""
        self._trained = [param for param in given if param.requires_grad]
        self._left_out = [param for param in given if not param.requires_grad]
        self._names = names
        self._frozen: list[Tensor] | None = None  # in every backward pass since the last update
        self._kept: list[tuple[Tensor, Tensor]] = []

    def note_backward(self) -> None:
        candidates = self._trained if self._frozen is None else self._frozen
        self._frozen = [param for param in candidates if not param.requires_grad]

    def refuse_unfrozen(self, readback: Readback, scope: Scope) -> None:
        """Raises on every rank when `readback` is read, if one would never be trained."""
        if self._left_out:
            ours = [param for param in self._left_out if param.grad is not None]
            count = torch.full((), float(len(ours)), device=current_device())
            readback.ask(count, partial(self._refuse, ours), scope)

    def keep(self, weights_of: Callable[[Tensor], Tensor]) -> None:
        """Copies the frozen weights, which momentum and weight decay are about to move."""
        weights = map(weights_of, self._frozen or ())
        self._kept, self._frozen = [(each, each.clone()) for each in weights], None

    def restore(self) -> bool:
        """Undoes the update of the frozen weights, and returns whether there were any."""
        kept, self._kept = self._kept, []
        if any(weight.is_cpu for weight, _ in kept):  # an offloaded update may still be on its way
            torch.get_device_module(current_device()).synchronize()
        for weight, before in kept:
            weight.copy_(before)
        return bool(kept)

    def _refuse(self, ours: list[Tensor], counts: list[float]) -> None:
        if counts[0]:
            unfrozen = ours or [param for param in self._left_out if param.requires_grad]
            name = self._names.get(unfrozen[0], "A parameter") if unfrozen else "A parameter"
            raise RuntimeError(
                f"{name} was frozen when deepspeed.initialize ran, so DeepSpeed left it out of the "
                "optimizer, and would never train it. Call deepspeed.initialize again after "
                "unfreezing it, or freeze it only after that call."
            )
