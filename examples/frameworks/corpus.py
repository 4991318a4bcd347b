"""Training data that needs no download: the language reference that ships with Python."""

import random
from pydoc_data.topics import topics
from typing import Any

import torch


def paragraphs() -> list[str]:
    """Each one once, though the reference repeats some under several topics."""
    found = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return [paragraph for paragraph in dict.fromkeys(found) if len(paragraph.split()) >= 12]


def token_blocks(tokenizer: Any, length: int = 64) -> torch.Tensor:
    """The text as rows of `length` tokens, in a fixed random order."""
    encoded = tokenizer([f"{text}\n" for text in paragraphs()], verbose=False).input_ids
    tokens = torch.tensor([token for row in encoded for token in row])
    blocks = tokens.unfold(0, length, length)
    return blocks[torch.randperm(len(blocks), generator=torch.Generator().manual_seed(0))]


def word_order_samples(tokenizer: Any, length: int = 24) -> Any:
    """A classification task: label 1 is a paragraph's opening words, and 0 the same shuffled."""
    generator = random.Random(0)
    texts, labels = [], []
    for paragraph in generator.sample(paragraphs(), 1024):
        words, in_order = paragraph.split()[:12], generator.randrange(2)
        texts.append(" ".join(words if in_order else generator.sample(words, len(words))))
        labels.append(in_order)
    rows = tokenizer(
        texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
    )
    return [
        {"input_ids": ids, "attention_mask": mask, "labels": torch.tensor(label)}
        for ids, mask, label in zip(rows.input_ids, rows.attention_mask, labels, strict=True)
    ]
