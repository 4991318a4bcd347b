"""Lets a model of Transformers call an injected layer as it called its own."""

import inspect
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

from deepspeed.model_implementations import DeepSpeedTransformerInference
from torch import Tensor, nn

from ds_xpu.op_builder.transformer_inference import mlp_gemm, softmax_context
from ds_xpu.patches.injection.families import FAMILIES


class Adapter:
    """Made from the original layer, of which it keeps no weights.

    Keys and values go to the model's own cache. The model sizes its masks by that cache, and
    DeepSpeed's holds only one batch of sequences for the whole process.
    """

    def __init__(self, original: nn.Module, index: int) -> None:
        self._family = FAMILIES[type(original).__name__]
        self._index = index
        self._positional = list(inspect.signature(original.forward).parameters)
        path = self._family.activation
        self._activation = attrgetter(path)(original) if path else None

    def attach(self, injected: Any) -> None:
        if self._activation:
            injected.mlp.mlp_gemm_func.mlp_gemm_func = partial(
                mlp_gemm, activation=self._activation
            )
        injected.forward = partial(_on_a_copy, injected.forward)
        injected.register_forward_pre_hook(self._before, with_kwargs=True)
        injected.register_forward_hook(self._after)

    def _before(self, injected: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        given = dict(zip(self._positional, args, strict=False)) | kwargs
        if given.get("head_mask") is not None or given.get("layer_head_mask") is not None:
            raise ValueError("An injected layer takes no head_mask: turn kernel injection off.")
        cache = given.get("past_key_values", given.get("layer_past"))

        def remember(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            if cache is None:
                return keys, values
            options = {"cache_position": given.get("cache_position")}
            return cache.update(keys, values, self._index, options)

        injected.attention.score_context_func.softmax_context_func = partial(
            softmax_context, remember=remember
        )
        wanted = {name: given.get(name) for name in ("attention_mask", "position_ids")}
        return (given["hidden_states"],), wanted

    def _after(self, injected: Any, args: tuple, output: Any) -> Any:
        # Both of these would keep the cache alive.
        injected.layer_past = None
        injected.attention.score_context_func.softmax_context_func = softmax_context
        hidden = output[0] if isinstance(output, tuple) else output
        return (hidden, None) if self._family.returns_tuple else hidden


def _on_a_copy(forward: Callable[..., Any], hidden: Tensor, **options: Any) -> Any:
    """The layer writes its result over its input, which the model may have kept as an output."""
    return forward(hidden.clone(), **options)


def record_hidden_states(model: nn.Module) -> None:
    """Some models collect them from the layers of one class, which injection has replaced."""
    for module in model.modules():
        recorded = getattr(module, "_can_record_outputs", None) or {}
        layer = recorded.get("hidden_states")
        if isinstance(layer, type) and layer.__name__ in FAMILIES:
            recorded["hidden_states"] = [layer, DeepSpeedTransformerInference]
