"""Run torch code on tensors that have shapes and no data, and count the bytes they would take."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_MOST_VALUES_KEPT = 1 << 22
_READ_SCALAR = torch.ops.aten._local_scalar_dense.default


def _attention_flops(products: float) -> Callable[..., float]:
    """A causal kernel skips half of each product."""

    def count(*args: Any, **_kwargs: Any) -> float:
        query = args[0]
        return products * query.numel() * query.size(-2)

    return count


_FLOPS = {
    **flop_registry,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops(2),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_flops(5),
}


def fake(values: torch.Tensor) -> torch.Tensor:
    """A fake tensor that remembers its values, as do the whole numbers computed from it.

    Models look at token ids, positions and masks to choose a path, such as attention with no mask.
    """
    tensor: Any = values.to("meta")
    tensor.known = values
    return tensor


class FakeDevice(TorchDispatchMode):
    """Tells `on_change` of each allocation and release, as bytes of the part that `part_of` names.

    torch's FakeTensorMode keeps no values, and takes minutes over a large model.
    """

    def __init__(
        self, part_of: Callable[[torch.Tensor], int], on_change: Callable[[int, int], None]
    ) -> None:
        super().__init__()
        self._part_of, self._on_change = part_of, on_change
        self._live: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self.largest = self.flops = self.launches = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would wrap every call, at a third of the time

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            result = op(*args, **kwargs)
            if hasattr(args[0], "known"):
                _compute_values(op, args, kwargs, result)
            return result
        if args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            if op is _READ_SCALAR:
                # A check that depends on the weights, such as one for inf, is taken to pass.
                return getattr(args[0], "known", torch.zeros((), dtype=args[0].dtype)).item()
            if kwargs.get("device") == torch.device("cpu") and hasattr(args[0], "known"):
                return op(args[0].known, *args[1:], **kwargs)

        result, new = _run(op, args, kwargs)
        self.launches += 1
        if count_flops := _FLOPS.get(op.overloadpacket):
            self.flops += count_flops(*args, **kwargs, out_val=result)
        for tensor in new:
            self._count(tensor)
        _compute_values(op, args, kwargs, result)
        return result

    def _count(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        key, size, part = id(storage), storage.nbytes(), self._part_of(tensor)

        def release(_: object) -> None:
            del self._live[key]
            self._on_change(part, -size)

        if key not in self._live:
            self._live[key] = weakref.ref(storage, release)
            self.largest = max(self.largest, size)
            self._on_change(part, size)


# torch works most shapes out in slow Python, and every layer asks the same questions.
_layouts: dict[Any, tuple[tuple[int, ...], tuple[int, ...], torch.dtype]] = {}


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[torch.Tensor]]:
    """The op's result, and the tensors in it that take new memory."""
    question = (op, _outline(args), _outline(tuple(kwargs.items())) if kwargs else ())
    if layout := _layouts.get(question):
        size, stride, dtype = layout
        result = torch.empty_strided(size, stride, dtype=dtype, device="meta")
        return result, [result]
    result = op(*args, **kwargs)
    given = {id(tensor.untyped_storage()) for tensor in _tensors((args, *kwargs.values()))}
    new = [t for t in _tensors(result) if t.is_meta and id(t.untyped_storage()) not in given]
    if new and new[0] is result:
        _layouts[question] = result.shape, result.stride(), result.dtype
    return result, new


def _outline(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if type(value) in (list, tuple):
        return tuple(map(_outline, value))
    return value, type(value)  # 1 and 1.0 are equal, yet give results of different types


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _compute_values(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    if not isinstance(result, torch.Tensor) or result.is_floating_point() or not result.is_meta:
        return
    inputs = _tensors((args, *kwargs.values()))
    if result.numel() > _MOST_VALUES_KEPT or any(
        tensor.is_meta and not hasattr(tensor, "known") for tensor in inputs
    ):
        vars(result).pop("known", None)
    else:
        vars(result)["known"] = op(*_real(args), **{k: _real(v) for k, v in kwargs.items()})


def _real(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_real(item) for item in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return getattr(value, "known", value)
