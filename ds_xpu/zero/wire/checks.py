"""Check elements: a few small whole numbers at the end of each row, whose result is known.

They differ with the call's number, its bucket and the row. So a collective that did nothing, ran
twice or mixed up its rows gives other numbers, and so do ranks that sent different buckets.
"""

from collections.abc import Iterable
from typing import Any

import torch
from deepspeed import comm as dist
from torch import Tensor

from ds_xpu.launch import known_values
from ds_xpu.zero.step.norm import current_device
from ds_xpu.zero.step.readback import WRONG_COLLECTIVE, Readback, expecting, moves_data

CHECK_SIZE = 16
_PATTERNS = 4093
_EXACT_IN_BF16 = 256
_SIZES_AT_START = (1, 33, 1 << 12)


class Checks:
    def __init__(self, group: Any) -> None:
        self._group, self._ranks = group, dist.get_world_size(group)
        # So many ranks add their pattern, and the others zeros, that the sum stays exact.
        self._adding = min(self._ranks, _EXACT_IN_BF16)
        self._adds = dist.get_rank(group) < self._adding
        random, most = torch.Generator("cpu").manual_seed(0), _EXACT_IN_BF16 // self._adding
        count = _PATTERNS + self._ranks + 2 * CHECK_SIZE
        self._numbers = torch.randint(most + 1, (count,), generator=random, device="cpu")
        self._tables: dict[Any, Tensor] = {}
        self._calls = 0
        self._pairs: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def next_call(self, bucket: int) -> int:
        self._calls += 1
        return (self._calls * 61 + bucket * 997) % _PATTERNS

    def rows(self, call: int, dtype: torch.dtype, size: int = 0, times: int = 1) -> Tensor:
        """Every rank's check elements, for rows of `size` other elements.

        They fill each row up to a multiple of 16 bytes, which oneCCL's fast path needs.
        """
        if (dtype, times) not in self._tables:
            numbers = (self._numbers * times).to(current_device(), dtype)
            self._tables[dtype, times] = numbers.unfold(0, 2 * CHECK_SIZE, 1)
        return self._tables[dtype, times][call : call + self._ranks, : CHECK_SIZE + -size % 8]

    def terms(self, call: int, dtype: torch.dtype, size: int) -> Tensor:
        return self.rows(call, dtype, size, int(self._adds))

    def sums(self, call: int, dtype: torch.dtype, size: int) -> Tensor:
        return self.rows(call, dtype, size, self._adding)

    def compare(self, kind: str, found: Tensor, expected: Tensor) -> None:
        """Later, and all at once. `found` must not be a view, which would keep its bucket."""
        self._pairs.setdefault(kind, []).append((found, expected))

    def report_to(self, readback: Readback) -> None:
        """Every rank then raises if any found a fault. This must be on the main stream."""
        pairs, self._pairs = self._pairs, {}
        for kind in sorted(pairs):
            sides = zip(*pairs[kind], strict=True)
            differs = torch.ne(*(torch.cat(side, dim=-1) for side in sides))
            problem = WRONG_COLLECTIVE.format(f"{'An' if kind[0] == 'a' else 'A'} {kind}")
            readback.ask(differs.any(), expecting([0], problem), (self._group,))


def check_collectives(engine: Any) -> None:
    """Tries each kind of collective that the job may use on known values, in each of its types."""
    stage, zero = engine.zero_optimization_stage(), engine._config.zero_config
    dtypes = [torch.float32, engine.get_data_types()[0], engine.communication_data_type]
    _check_cat()
    group, kinds = engine.seq_data_parallel_group, known_values.KINDS[: None if stage else 1]
    _check_known_values(group, dict.fromkeys(dtypes), kinds)
    if stage and zero.zero_quantized_gradients:
        _check_known_values(group, [torch.int32], [known_values.ALL_TO_ALL])
    if stage:
        _check_known_values(group, [torch.int32], ["all-gather"])


def _check_cat() -> None:
    """Buckets are made by `torch.cat`, which has given wrong results on an A770."""
    values = torch.arange(251.0, device="cpu").repeat(280).view(4, -1).bfloat16()
    columns = [each.to(current_device()) for each in values.split([1, 4095, 13474], dim=1)]
    if not torch.equal(torch.cat(columns, dim=1).cpu(), values):
        raise RuntimeError("On this GPU, torch.cat returns wrong data. Try another GPU driver.")


def _check_known_values(group: Any, dtypes: Iterable[torch.dtype], kinds: Iterable[str]) -> None:
    if dist.get_world_size(group) == 1 or not moves_data():
        return
    device = current_device()
    for kind in kinds:
        wrong = list(known_values.wrong_collectives(device, dtypes, _SIZES_AT_START, [kind], group))
        # One rank alone may get wrong data, and the others must not go on without it.
        finders = torch.tensor(float(bool(wrong)), device=device)
        torch.distributed.all_reduce(finders, group=group)
        if wrong or finders.item():
            cure = "`ds_xpu_report --selftest` tests the links."
            if kind == known_values.ALL_TO_ALL:
                cure = "Only zero_quantized_gradients needs it: remove that key."
            what = wrong[0] if wrong else kind
            raise RuntimeError(f"On this machine, the {what} returns wrong data. {cure}")
