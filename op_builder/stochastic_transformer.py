"""The op module behind `stochastic_mode`, which on CUDA only drops waits that we never make."""

from ds_xpu.op_builder.transformer import (
    backward_fp16,
    backward_fp32,
    create_transformer_layer_fp16,
    create_transformer_layer_fp32,
    forward_fp16,
    forward_fp32,
)

__all__ = [
    "backward_fp16",
    "backward_fp32",
    "create_transformer_layer_fp16",
    "create_transformer_layer_fp32",
    "forward_fp16",
    "forward_fp32",
]
