"""When each parameter's gradient will come, so that a bucket waits for no more than it must."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from ds_xpu.zero.step.readback import Readback
from ds_xpu.zero.wire.wire import Wire


class Arrivals:
    def __init__(self, model: torch.nn.Module, params: Sequence[Any]) -> None:
        self._params = params
        self._in_model = {param: place for place, param in enumerate(model.parameters())}
        self._first_use: dict[Any, int] = {}
        self._outer_task: int | None = None
        # A reentrant checkpoint's gradients come from a backward pass of its own, which the outer
        # pass knows nothing of. They are expected as often as they came the last time.
        self._nested: Counter[Any] = Counter()
        owners = (module for module in model.modules() if list(module.parameters(recurse=False)))
        self._hooks = [module.register_forward_pre_hook(self._note_use) for module in owners]

    def expect(self, in_outer_task: bool) -> Counter[Any]:
        """How many gradients each parameter will get in the backward pass that now begins."""
        expected, self._nested = self._nested, Counter()
        self._outer_task = None
        with suppress(RuntimeError):  # torch does not tell under `autograd.grad`
            if in_outer_task:
                trained = (param for param in self._params if param.requires_grad)
                runs = torch._C._will_engine_execute_node
                expected.update(param for param in trained if runs(get_gradient_edge(param).node))
                self._outer_task = torch._C._current_graph_task_id()
        return expected

    def note(self, param: Any) -> None:
        if torch._C._current_graph_task_id() != self._outer_task:
            self._nested[param] += 1

    def agreed_order(self, wire: Wire) -> dict[Any, float]:
        """Each parameter's place in the first forward pass, the same on every rank."""
        self.stop_watching()
        places, place = {}, 0
        # One that was used without its module's being called goes with the one before it.
        for param in sorted(self._params, key=lambda each: self._in_model.get(each, 0)):
            places[param] = place = self._first_use.get(param, place)
        ours = torch.tensor([places[param] for param in self._params], device=wire.device)
        readback, sums = Readback(), list[float]()
        readback.ask(ours, sums.extend, (wire.group,))
        readback.read()
        return dict(zip(self._params, sums, strict=True))

    def stop_watching(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note_use(self, module: torch.nn.Module, _inputs: Any) -> None:
        if not torch.compiler.is_compiling() and module.training:
            for param in module.parameters(recurse=False):
                self._first_use.setdefault(param, len(self._first_use))
                if not torch.is_grad_enabled():
                    self._nested[param] = 1
