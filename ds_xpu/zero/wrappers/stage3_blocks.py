"""The wrapper for ZeRO-3 where our own gathering serves: see `gathering/passes.py`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from deepspeed.utils import get_z3_leaf_modules
from torch import Tensor

from ds_xpu.zero.frozen import codes
from ds_xpu.zero.gathering.block import into_buckets
from ds_xpu.zero.gathering.by_block import ByBlock
from ds_xpu.zero.reduction.sums import Sums
from ds_xpu.zero.route import Route
from ds_xpu.zero.step.norm import read_sums
from ds_xpu.zero.wire.buckets import Cut, bucket_size
from ds_xpu.zero.wire.wire import Wire
from ds_xpu.zero.wrappers.stage3 import Stage3


class Stage3Blocks(Stage3):
    def __init__(self, engine: Any, route: Route, *args: Any, **kwargs: Any) -> None:
        self.wire = Wire(engine, kwargs["overlap_comm"] or route.has_our_offload)
        # DeepSpeed then allocates no bucket of its own, and leaves quantizing to us.
        ours = {"contiguous_gradients": False, "zero_quantized_weights": False}
        super().__init__(engine, route, *args, **kwargs | ours)
        self.sums = self._new_sums()
        self._late: list[float] = []  # once read, how many ranks have gradients left to reduce

    def _new_sums(self) -> Sums:
        return Sums()

    def initialize_ds_offload(self, *args: Any, **kwargs: Any) -> Any:
        return ByBlock(self.wire, self.engine._config.zero_config, *args, **kwargs)

    def quantize_nontrainable_params(self) -> None:
        """`deepspeed.initialize` has done that."""

    # The backward pass.

    @property
    def defers_reductions(self) -> bool:
        return self._coalesce_grad_reduction

    def create_reduce_and_remove_grad_hooks(self) -> None:
        gathering, trained = self.parameter_offload, set(chain(*self.fp16_groups))
        size = bucket_size(self.reduce_bucket_size, max(param.ds_numel for param in trained))
        self._buckets: list[list[list[Cut]]] = []
        for number, members in enumerate(gathering.reduced_with):
            params = [param for param in members if param in trained]
            buckets = into_buckets(params, self._types_of, max(size // self.wire.ranks, 1))
            self._buckets.append(list(buckets))
            note = gathering.passes.note_gradient
            self._grad_acc_hooks += _hooks(members, partial(note, number))
        gathering.pool.reduce_block, gathering.passes.owner = self._reduce_block, self
        # DeepSpeed's class shows these to scripts.
        leaves = get_z3_leaf_modules(self.module)
        self.leaf_parameters = {leaf: list(leaf.parameters()) for leaf in leaves}

    def _types_of(self, param: Any) -> tuple[torch.dtype, ...]:
        return param.dtype, self.get_param_comm_dtype(param), self._grad_accumulation_dtype(param)

    def _sum_of(self, param: Any) -> Tensor:
        return self._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition[param.ds_id]

    def _reduce_block(self, number: int) -> None:
        grads = {}
        self.parameter_offload.passes.arrived.pop(number, None)
        for param in self.parameter_offload.reduced_with[number]:
            if param.grad is not None and self.get_param_id(param) in self.grad_position:
                grads[param], param.grad = _in_rows(param, self.wire.ranks), None

        def work() -> None:
            for index, cuts in enumerate(self._buckets[number]):
                name = hash((number, index))
                columns = [self._column(cut, grads.get(cut.param)) for cut in cuts]
                mean = self.wire.average_columns(name, columns, *self._types_of(cuts[0].param)[1:])
                self.sums.add(name, [cut.of(self._sum_of(cut.param)) for cut in cuts], mean)

        self.wire.stream.run(work, grads)

    def _column(self, cut: Cut, grad: Tensor | None) -> Tensor:
        shape = self.wire.ranks, cut.stop - cut.start
        return cut.param.data.new_zeros(shape) if grad is None else cut.of(grad)

    def reduce_ready_partitions_and_remove_grads(self, param: Any) -> None:
        """`coalesce_grad_reduction` ends with this, and then with the epilogue."""

    def independent_gradient_partition_epilogue(self) -> None:
        self.parameter_offload.passes.end_backward(reducing=True)
        self._fill_missing_grad_partitions()
        self.wire.stream.join()  # the script may now read gradients, or run collectives

    def _fill_missing_grad_partitions(self) -> None:
        """A block that no rank has used since the last update has gradients of zero."""
        for number, buckets in enumerate(self._buckets):
            for index, cuts in enumerate(buckets):
                if (name := hash((number, index))) not in self.sums.written:
                    self.sums.zero(name, [cut.of(self._sum_of(cut.param)) for cut in cuts])
        for index, params in enumerate(self.fp16_groups):
            self.averaged_gradients[index] = list(map(self._sum_of, params))

    def discard_gradients(self) -> None:
        super().discard_gradients()
        self.parameter_offload.passes.arrived.clear()
        self.sums.clear()

    # The step.

    def step(self, closure: Any = None) -> None:
        self.parameter_offload.pool.keep_edits()
        super().step(closure)
        self.sums.clear()
        self.wire.log_step()

    def check_ranks(self) -> None:
        """Also reduces what a backward pass other than the engine's has left."""
        is_late, counts = bool(self.parameter_offload.passes.arrived), list[float]()
        flag = torch.full((), float(is_late), device=self.wire.device)
        self.readback.ask(flag, counts.extend, (self.wire.group,))
        self._late = counts
        self.wire.report_to(self.readback)

    def _pre_step(self) -> None:
        if not self.fused:
            self._reduce_late()
        super()._pre_step()

    def _reduce_late(self) -> bool:
        if is_late := any(self._late):
            self.independent_gradient_partition_epilogue()
            self.wire.verify()
        self._late = []
        return is_late

    def _scaled_norm(self) -> float:
        total = self.sums.square_sums(list(chain(*self.averaged_gradients.values())))
        sums = {(self.dp_process_group,): total}
        norm = read_sums(self.readback, sums, limit=self._norm_limit).norm
        return self._scaled_norm() if self._reduce_late() else norm

    def _gather_persistent(self) -> None:
        self.parameter_offload.gather_persistent()

    # A script may set a persistent weight in place, since it is always there.

    def watched_weights(self) -> tuple[Iterable[Tensor], Sequence[Tensor]]:
        persistent = self.parameter_offload.pool.persistent
        return super().watched_weights()[0], persistent.params if persistent.is_available else ()

    def adopt_edits(self) -> None:
        persistent = self.parameter_offload.pool.persistent
        for param in persistent.params:
            persistent.write_back(param)
        super().adopt_edits()

    def checkpoint_event_prologue(self) -> None:
        self.parameter_offload.pool.keep_edits()
        self.adopt_edits_now()
        super().checkpoint_event_prologue()

    def checkpoint_event_epilogue(self) -> None:
        self._gather_persistent()
        super().checkpoint_event_epilogue()


def _in_rows(param: Any, ranks: int) -> Tensor:
    """The gradient with a row for each rank. The last rows may end in padding."""
    flat, padding = param.grad.detach().reshape(-1), -param.ds_numel % ranks
    return (torch.nn.functional.pad(flat, (0, padding)) if padding else flat).view(ranks, -1)


def _hooks(params: list[Any], note: Callable[[Any, Tensor], None]) -> Iterator[Any]:
    """On frozen parameters too, which the script may unfreeze."""
    for param in params:
        if not param.is_floating_point() or codes.packed_of(param) is not None:
            continue
        is_trained = param.requires_grad
        param.requires_grad = True
        yield param.register_hook(partial(note, param))
        param.requires_grad = is_trained
