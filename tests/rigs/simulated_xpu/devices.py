"""Which devices the process sees, and what they say about themselves."""

import os
import uuid
from types import SimpleNamespace

import torch

from tests.rigs.simulated_xpu.native import library, machine

_cards = None
_has_fp64 = machine.fp64


def visible_cards():
    """The mask is read anew until the runtime starts, and never after, as with Level Zero."""
    cards = machine.visible_devices() if _cards is None else _cards
    library.simulated_set_device_count(len(cards))
    return cards


def start_runtime():
    global _cards
    _cards = visible_cards()
    if not _cards:
        raise RuntimeError("No XPU devices are available.")
    os.register_at_fork(after_in_child=_poison)
    # Making a generator calls torch.xpu._lazy_init, which is the caller and holds a lock.
    torch.xpu._tls.is_initializing = True
    torch.xpu.default_generators = tuple(torch.Generator(f"xpu:{i}") for i in range(len(_cards)))
    for generator in torch.xpu.default_generators:
        library.simulated_share_default_generator(generator._cdata)


def _poison():
    torch.xpu._is_in_bad_fork = lambda: True


def set_fp64(supported):
    """Turn the devices into Max 1100s or into Arc A770s, between two scenarios of one launch."""
    global _has_fp64
    _has_fp64 = supported
    library.simulated_set_fp64(supported)


def properties(index):
    """`uuid.int` is the card's number before masking."""
    return SimpleNamespace(
        name="Intel(R) Data Center GPU Max 1100" if _has_fp64 else "Intel(R) Arc(TM) A770 Graphics",
        device_id=0x0BDA if _has_fp64 else 0x56A0,
        uuid=uuid.UUID(int=visible_cards()[index]),
        type="gpu",
        vendor="Intel(R) Corporation",
        platform_name="Simulated Level-Zero",
        driver_version="0",
        version="0",
        is_integrated_gpu=False,
        total_memory=machine.memory,
        max_compute_units=448,
        gpu_eu_count=448,
        gpu_subslice_count=56,
        max_work_group_size=1024,
        sub_group_sizes=[16, 32],
        has_fp16=True,
        has_fp64=_has_fp64,
        has_atomic64=True,
        has_bfloat16_conversions=True,
        has_subgroup_matrix_multiply_accumulate=True,
    )
