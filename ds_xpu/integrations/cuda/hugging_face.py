"""Transformers' own settings that only CUDA has."""

from functools import wraps
from typing import Any

from ds_xpu.integrations.cuda.callers import note
from ds_xpu.integrations.cuda.services import to_xccl
from ds_xpu.integrations.packed_attention import NAME

_NUMBERED = (
    "This batch numbers its packed sequences in attention_mask, which only a patched "
    "flash_attention_2 understands. Mark them by position_ids that start again from 0."
)
_PACKED = (
    "This batch packs several sequences into a row. flash_attention_2 keeps them apart, but it has "
    "no XPU kernel here, and this model takes no other attention that does. Turn packing and "
    "padding_free off, or install Transformers' kernel for XPUs: pip install kernels"
)


def map_training_arguments() -> None:
    from transformers.training_args import TrainingArguments

    stock = TrainingArguments.__post_init__

    @wraps(stock)
    def post_init(self: Any) -> None:
        if self.tf32:
            note("tf32")
            self.tf32 = None
        self.ddp_backend = to_xccl(self.ddp_backend)
        stock(self)

    TrainingArguments.__post_init__ = post_init  # type: ignore[method-assign]


def map_attention() -> None:
    from transformers.modeling_utils import AttentionInterface, PreTrainedModel

    stock = PreTrainedModel._check_and_adjust_attn_implementation
    mapped_configs: list[Any] = []  # a model's inner models share its config, and may run alone

    @wraps(stock)
    def choose(self: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            chosen = stock(self, attn_implementation, *args, **kwargs)
        except (ImportError, ValueError, OSError):
            if not str(attn_implementation).startswith("flash_attention_"):
                raise
            mapped_configs.append(self.config)
            chosen = stock(self, None, *args, **kwargs)
            # Only such a model hands its mask to the attention function unread.
            is_open = self._supports_flash_attn and self._supports_attention_backend
            if chosen == "sdpa" and is_open and NAME in AttentionInterface():
                chosen = NAME
            note(f"{attn_implementation} (as {chosen})")
        if any(self.config is each for each in mapped_configs):
            self.register_forward_pre_hook(_refuse_packing, with_kwargs=True)
        return chosen

    PreTrainedModel._check_and_adjust_attn_implementation = choose  # type: ignore[method-assign]


def _refuse_packing(model: Any, _args: Any, kwargs: dict[str, Any]) -> None:
    mask: Any = kwargs.get("attention_mask")
    positions: Any = kwargs.get("position_ids")
    if getattr(mask, "ndim", None) == 2 and mask.max() > 1:
        raise ValueError(_NUMBERED)
    if model.config._attn_implementation == NAME:
        return
    has_rows = mask is None and getattr(positions, "ndim", None) == 2
    ends = kwargs.get("cu_seq_lens_q")
    if (has_rows and (positions.diff() < 1).any()) or (ends is not None and len(ends) > 2):
        raise ValueError(_PACKED)
