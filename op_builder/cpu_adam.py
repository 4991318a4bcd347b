"""DeepSpeed's CPU Adam takes minutes to compile, and the fused step never calls it."""

from collections.abc import Callable
from typing import Any


class LazyCpuAdam:
    """The op module, which is built when it is first asked for more than to note an optimizer."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build
        self._module: Any = None
        self._noted: dict[int, tuple[Any, ...]] = {}

    def create_adam(self, number: int, *settings: Any) -> None:
        self._noted[number] = settings

    def destroy_adam(self, number: int) -> None:
        if self._noted.pop(number, None) is None and self._module is not None:
            self._module.destroy_adam(number)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._module = self._module or self._build()
        while self._noted:
            number, settings = self._noted.popitem()
            self._module.create_adam(number, *settings)
        return getattr(self._module, name)
