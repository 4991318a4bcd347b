"""The model and the batches that the matrix and its reference share."""

from functools import cache

import torch

from examples.corpus import Corpus
from examples.gpt import GPT
from tests.training.matrix.cases import MICRO_BATCH

CONTEXT = 8
WIDTH = 16
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def make_model(case):
    torch.manual_seed(0)
    return GPT(vocab_size=case.vocab_size, context=CONTEXT, width=WIDTH, layers=1)


@cache
def _corpus():
    return Corpus(None, CONTEXT)


def micro_batches(case, step, replica):
    """(inputs, targets) for each of one data-parallel replica's passes in a step."""
    samples = _corpus().batch(step * 100 + replica, case.accumulation * MICRO_BATCH)
    return [
        (part[:, :-1].contiguous(), part[:, 1:].contiguous()) for part in samples.split(MICRO_BATCH)
    ]
