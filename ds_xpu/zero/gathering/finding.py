"""Finds a model's blocks: the sets of parameters that are gathered and reduced together."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

# Of a block's elements. A larger layer is taken in parts, such as its attention and its MLP.
_LARGEST_BLOCK = 1 << 28
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Found(NamedTuple):
    module: nn.Module
    params: list[Any]  # a tied one is only in the first block that has it
    is_whole: bool  # the block has all that lies inside the module


def find_blocks(model: nn.Module, most_live: int, size_of: Callable[[Any], int]) -> Iterator[Found]:
    """A block is a layer of a list, a `leaf_module`, or any other module's own weights."""
    largest, taken = min(_LARGEST_BLOCK, most_live // 2), set[Any]()

    def visit(module: nn.Module, in_a_list: bool) -> Iterator[Found]:
        is_layer = in_a_list and type(module).forward is not nn.Module.forward
        fits = is_layer and sum(map(size_of, module.parameters())) <= largest
        has_children = any(
            next(child.parameters(), None) is not None for child in module.children()
        )
        is_whole = fits or getattr(module, "_z3_leaf", False) or not has_children
        params = [each for each in module.parameters(recurse=is_whole) if each not in taken]
        taken.update(params)
        yield Found(module, params, is_whole)
        for child in () if is_whole else module.children():
            if next(child.parameters(), None) is not None:
                yield from visit(child, in_a_list or isinstance(module, _LISTS))

    return visit(model, in_a_list=False)
