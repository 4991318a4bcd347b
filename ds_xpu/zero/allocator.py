"""Keeps tensors that stay for the whole job from splitting the allocator's large blocks."""

from deepspeed.accelerator import get_accelerator

_HARMLESS_BYTES = 1 << 28


def make_room_for_a_lasting_tensor() -> None:
    """Frees the cached blocks. One small tensor inside a large block would keep all of it."""
    accelerator = get_accelerator()
    if accelerator.is_synchronized_device():
        return
    if accelerator.memory_reserved() - accelerator.memory_allocated() > _HARMLESS_BYTES:
        accelerator.empty_cache()
