"""The jobs, each with the plain one that it is compared with."""

from typing import NamedTuple

CAP_GIB, RAM_GIB = 11, 62.5


class Run(NamedTuple):
    script: str
    base: str
    tokens: int
    accumulation: int = 1
    steps: int = 4
    saves: bool = True  # its result, and evaluates


RUNS = {
    "8B LoRA": Run("lora", "8B", 2048, steps=8),
    "70B LoRA": Run("lora", "70B", 4096, steps=3),
    "8B full, 8 micro batches": Run("full", "8B", 2048, 8, saves=False),
    "8B full, long": Run("full", "8B", 32768, steps=3),
    "8B LoRA, long": Run("lora", "8B", 32768, steps=3),
}
