"""Keeps weights out of autograd's saved tensors, and gathers each again when autograd reads it.

So a block may be released at any time: that can cost another gather, but never a result.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _autograd as autograd
from torch.utils import checkpoint

from ds_xpu.zero.gathering.block import Block


class _Weight(NamedTuple):
    """What autograd holds in place of a view of a weight."""

    param: Any
    block: Block
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    is_the_param: bool


class _Reading(threading.local):
    leaves: list[Tensor | None] | None = None  # for each tensor that a custom function reads


_reading = _Reading()


class SavedWeights:
    def __init__(self, block_of: Mapping[int, Block], fetch: Callable[[Block], None]) -> None:
        """`block_of` goes by a parameter's id. `fetch` makes a block available."""
        self._block_of, self._fetch = block_of, fetch

    def begin(self) -> bool:
        """Installs the hooks where they are needed, and returns whether `end` must follow."""
        outer = autograd._top_saved_tensors_default_hooks(True)
        if outer is not None:
            # A checkpoint saves nothing, and must see the same tensors when it recomputes.
            is_checkpoint = getattr(outer[0], "__module__", None) == checkpoint.__name__
            if is_checkpoint or (isinstance(outer[0], _Hooks) and outer[0].owner is self):
                return False
        if not autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
            return False  # inside one of torch.func's transforms
        hooks = _Hooks(self, *(outer or (_keep, _take)))
        autograd._push_saved_tensors_default_hooks(hooks, hooks.unpack)
        return True

    def end(self) -> None:
        if isinstance(_top_hook(), _Hooks):
            autograd._pop_saved_tensors_default_hooks()


class _Hooks:
    """Calling it packs a tensor. All but weights go on to the hooks that were there before."""

    def __init__(self, owner: SavedWeights, pack: Any, unpack: Any) -> None:
        self.owner, self._pack, self._unpack = owner, pack, unpack

    def __call__(self, tensor: Tensor) -> Any:
        param = tensor if tensor._base is None else tensor._base
        block = self.owner._block_of.get(id(param))
        if block is None:
            return self._pack(tensor)
        whole = block.wholes.get(id(param))
        is_plain = tensor.dtype == param.dtype and not tensor.is_conj()
        if whole is None or not is_plain or not torch._C._is_alias_of(tensor, whole):  # type: ignore[attr-defined]
            view = tensor.detach()  # which outlives the parameter's release
            vars(view).update(vars(tensor))
            return self._pack(view)
        offset = int(tensor.storage_offset() - whole.storage_offset())
        return _Weight(param, block, tensor.shape, tensor.stride(), offset, tensor is param)

    def unpack(self, saved: Any) -> Tensor:
        if type(saved) is _Weight:
            self.owner._fetch(saved.block)
            whole, leaf = saved.param.data, saved.param if saved.is_the_param else None
            start = whole.storage_offset() + saved.offset
            tensor = whole.as_strided(saved.shape, saved.strides, start)
        else:
            tensor = self._unpack(saved)
            leaf = tensor if vars(tensor) else None
        if _reading.leaves is not None:
            _reading.leaves.append(leaf)
        return tensor


def as_they_were_saved(read: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
    """Under hooks, autograd makes a new tensor of each. A custom function may need the attributes
    of the one that it saved, as TRL's loss needs its weight's `ds_status`."""
    outer, leaves = _reading.leaves, list[Tensor | None]()
    _reading.leaves = leaves
    try:
        tensors = list(read())
    finally:
        _reading.leaves = outer
    places = [at for at, each in enumerate(tensors) if each is not None]
    for at, leaf in zip(places, leaves, strict=True) if len(places) == len(leaves) else ():
        if leaf is not None and leaf.requires_grad == tensors[at].requires_grad:
            tensors[at] = leaf
        elif leaf is not None:
            vars(tensors[at]).update(vars(leaf))
    return tuple(tensors)


@contextmanager
def without_hooks() -> Iterator[None]:
    """Lifts our hooks, for torch.func's transforms, which refuse to start under any."""
    lifted = []
    while isinstance(hooks := _top_hook(), _Hooks):
        lifted.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(lifted):
            autograd._push_saved_tensors_default_hooks(hooks, hooks.unpack)


def _top_hook() -> Any:
    return (autograd._top_saved_tensors_default_hooks(True) or [None])[0]


def _keep(tensor: Tensor) -> tuple[Tensor, int]:
    # A node's own output would refer back to the node, and never be freed.
    return tensor if tensor.is_leaf else tensor.detach(), tensor._version


def _take(saved: tuple[Tensor, int]) -> Tensor:
    """Under hooks, torch leaves out its own check for a change in place."""
    tensor, version = saved
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {list(tensor.shape)} is at version {tensor._version}, "
            f"and was saved at version {version}."
        )
    return tensor
