"""`init_inference` with kernel injection: adapted where it can be, and otherwise left out."""

import logging
from functools import wraps
from typing import Any

from deepspeed.inference.engine import InferenceEngine
from deepspeed.module_inject.containers.base import BaseTransformerContainer
from deepspeed.module_inject.replace_policy import replace_policies
from torch import Tensor, nn

logger = logging.getLogger("ds_xpu")


def install() -> None:
    stock_init = InferenceEngine.__init__
    stock_layer_config = BaseTransformerContainer.create_ds_model_config

    @wraps(stock_init)
    def init(engine: Any, model: Any, config: Any) -> None:
        injects = config.replace_with_kernel_inject and not config.injection_policy
        adapters = _plan(model, config) if injects and isinstance(model, nn.Module) else {}
        stock_init(engine, model, config)
        for path, adapter in adapters.items():
            adapter.attach(model.get_submodule(path))

    @wraps(stock_layer_config)
    def layer_config(container: Any) -> Any:
        config = stock_layer_config(container)
        if not config.set_empty_params:
            _take_sizes_from_weights(config, container)
        return config

    InferenceEngine.__init__ = init
    BaseTransformerContainer.create_ds_model_config = layer_config


def _plan(model: nn.Module, config: Any) -> dict[str, Any]:
    """An adapter for each layer that needs one, by path. May turn injection off in `config`."""
    from ds_xpu.patches.injection import families
    from ds_xpu.patches.injection.adapter import Adapter, record_hidden_states

    classes = _injected_classes()
    layers = {
        path: layer
        for path, layer in model.named_modules()
        if path and type(layer) in classes and families.is_from_transformers(layer)
    }
    settings = getattr(model, "config", None) if config.config is None else config.config
    parallel = config.tensor_parallel
    ranks = parallel.mpu.get_model_parallel_group().size() if parallel.mpu else parallel.tp_size
    obstacles = (families.obstacle(layer, settings, ranks) for layer in layers.values())
    if not (obstacle := next(filter(None, obstacles), None)):
        record_hidden_states(model)
        return {path: Adapter(layer, index) for index, (path, layer) in enumerate(layers.items())}

    # DeepSpeed would skip the checkpoint, and run on uninitialised weights.
    if config.checkpoint is not None:
        raise ValueError(
            f"Kernel injection cannot load this checkpoint: {obstacle}. Load the weights with "
            'from_pretrained, and leave "checkpoint" out.'
        )
    logger.warning(f"ds_xpu: running the model without kernel injection: {obstacle}.")
    config.replace_with_kernel_inject = False
    return {}


def _injected_classes() -> list[type]:
    classes = []
    for policy in replace_policies:
        policy(None)  # which looks its class up
        found = policy._orig_layer_class
        classes += found if isinstance(found, list) else [found]
    return classes


def _take_sizes_from_weights(config: Any, container: Any) -> None:
    """DeepSpeed assumes a key for every query head, and for most models an MLP 4x as wide."""
    width = config.hidden_size
    if isinstance(container._4hh_w, Tensor):
        config.intermediate_size = container._4hh_w.numel() // width
    all_heads = container.qkvw.numel() // width // (width // config.heads)
    if all_heads != 3 * config.heads:
        config.num_kv = (all_heads - config.heads) // 2
