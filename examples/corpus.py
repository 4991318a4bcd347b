"""Training text as bytes, and batches of it."""

import random
from pathlib import Path
from pydoc_data.topics import topics

import torch

BYTE_VALUES = 256


class Corpus:
    """The UTF-8 file at `path`, or else the language reference that ships with Python."""

    def __init__(self, path: Path | None, context: int) -> None:
        text = path.read_text(encoding="utf-8-sig") if path else "\n".join(topics.values())
        data = bytearray(text, "utf-8")
        if len(data) <= context:
            raise ValueError(f"it has {len(data)} bytes, and one sample takes {context + 1}")
        self.samples = torch.frombuffer(data, dtype=torch.uint8).unfold(0, context + 1, 1)

    def batch(self, step: int, size: int) -> torch.Tensor:
        """A step's samples, for all ranks: [size, context + 1].

        They depend on the step alone, so a resumed run sees what an unbroken one would have.
        """
        starts = random.Random(step).choices(range(len(self.samples)), k=size)
        return self.samples[starts].long()
