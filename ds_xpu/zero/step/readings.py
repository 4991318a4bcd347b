"""Small values that the host needs from the device. They all come over in the step's one wait."""

from collections.abc import Callable

import torch
from torch import Tensor

Then = Callable[[list[float]], None]


class Readings:
    def __init__(self) -> None:
        self._asked: list[tuple[Tensor, Then]] = []

    def ask(self, values: Tensor, then: Then) -> None:
        """`then` gets the values before any weight changes, and may raise."""
        self._asked.append((values.reshape(-1).float(), then))

    def read(self) -> None:
        asked, self._asked = self._asked, []
        if not asked:
            return
        numbers = iter(torch.cat([values for values, _ in asked]).tolist())
        for values, then in asked:
            then([next(numbers) for _ in range(len(values))])
