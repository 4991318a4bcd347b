"""The SYCL kernels as functions on tensors. docs/kernels.md is their manual."""

from ds_xpu.ops.adam import adam_step
from ds_xpu.ops.dequantize import dequantize, dequantize_unsigned
from ds_xpu.ops.fp_dequantize import fp_dequantize, fp_scales
from ds_xpu.ops.fp_quantize import fp_quantize
from ds_xpu.ops.lamb import lamb_step
from ds_xpu.ops.lion import lion_step
from ds_xpu.ops.quantize import quantize, swizzle_quant
from ds_xpu.ops.quantized_reduction import quantized_reduction

__all__ = [
    "adam_step",
    "dequantize",
    "dequantize_unsigned",
    "fp_dequantize",
    "fp_quantize",
    "fp_scales",
    "lamb_step",
    "lion_step",
    "quantize",
    "quantized_reduction",
    "swizzle_quant",
]
