"""The cards that costs are set against."""

from typing import NamedTuple

from benchmarks.xe.compiler import Chip

MAX, ALCHEMIST, BATTLEMAGE = Chip("pvc", 64), Chip("acm-g10", 32), Chip("bmg-g21", 64)


class Card(NamedTuple):
    name: str
    chip: Chip
    engines: int
    gigahertz: float
    sustained_gbps: int  # an assumption: see docs/xe.md

    def arithmetic_seconds(self, clocks: float) -> float:
        return clocks / (self.engines * self.gigahertz * 1e9)

    def memory_seconds(self, moved_bytes: float) -> float:
        return moved_bytes / (self.sustained_gbps * 1e9)


CARDS = (
    Card("Max 1550", MAX, 512, 1.6, 1000),  # one tile
    Card("Max 1100", MAX, 448, 1.55, 578),
    Card("A770", ALCHEMIST, 512, 2.1, 409),
    Card("B580", BATTLEMAGE, 160, 2.67, 397),
)
