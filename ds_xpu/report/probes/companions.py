"""Import the packages that are compiled against one build of torch."""

from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec

from ds_xpu.commands.child import Facts

COMPANIONS = ("torchvision", "torchaudio")


def run() -> Iterator[Facts]:
    for name in filter(find_spec, COMPANIONS):
        yield {"step": f"import {name}"}
        import_module(name)
