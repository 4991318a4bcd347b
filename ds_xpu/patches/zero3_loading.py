"""Two faults of Transformers and PEFT as they make a model whose weights ZeRO-3 has partitioned."""

import sys
from functools import wraps
from typing import Any

from ds_xpu.patches import Patch

_MODELS, _TOKENS = "transformers.modeling_utils", "peft.tuners.trainable_tokens.layer"


def _wrap_initialize() -> None:
    model_class: Any = sys.modules[_MODELS].PreTrainedModel
    stock = model_class._initialize_weights

    @wraps(stock)
    def initialize(model: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        """Gathering every module would slow all loading down, and few of them need it."""
        try:
            return stock(model, module, *args, **kwargs)
        except Exception:  # an empty tensor makes each model's code fail in its own way
            partitioned = [p for p in module.parameters() if hasattr(p, "ds_id") and not p.numel()]
            # While `zero.Init` makes a model, only rank 0 is here, and it cannot gather alone.
            if not partitioned or not _is_loading:
                raise
        from deepspeed.runtime.zero import GatheredParameters

        with GatheredParameters(partitioned):  # they are loaded, so any write to them is dropped
            stock(model, module, *args, **kwargs)

    stock_missing = model_class._initialize_missing_keys

    @wraps(stock_missing)
    def initialize_missing(model: Any, *args: Any, **kwargs: Any) -> None:
        _is_loading.append(model)
        try:
            stock_missing(model, *args, **kwargs)
        finally:
            _is_loading.pop()

    model_class._initialize_weights = initialize
    model_class._initialize_missing_keys = initialize_missing


_is_loading: list[Any] = []


def _replace_token_rows() -> None:
    layer_class: Any = sys.modules[_TOKENS].TrainableTokensLayer

    def rows_of(_layer: Any, weight: Any, rows: Any, _width: int) -> Any:
        from deepspeed.runtime.zero import GatheredParameters

        with GatheredParameters([weight]):
            return weight[rows].clone()

    layer_class._collect_token_weights = rows_of


INITIALIZING = Patch(
    name="zero3_initializing",
    reason="At ZeRO-3, from_pretrained initializes weights that are empty, and some models die.",
    replaces=(
        f"{_MODELS}:PreTrainedModel._initialize_weights",
        f"{_MODELS}:PreTrainedModel._initialize_missing_keys",
    ),
    apply=_wrap_initialize,
    after=_MODELS,
)
TRAINABLE_TOKENS = Patch(
    name="trainable_tokens",
    reason="At ZeRO-3, PEFT's trainable tokens ask for a CUDA device.",
    replaces=(f"{_TOKENS}:TrainableTokensLayer._collect_token_weights",),
    apply=_replace_token_rows,
    after=_TOKENS,
)
