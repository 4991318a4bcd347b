"""The SYCL kernels as functions on tensors. docs/kernels.md is their manual."""

# Imported for what they register: the check before a kernel's first use, and every op's cases.
from ds_xpu.ops.attention import softmax  # noqa: F401
from ds_xpu.ops.core import first_use  # noqa: F401
from ds_xpu.ops.fp_quantizer.fp_dequantize import fp_dequantize, fp_scales
from ds_xpu.ops.fp_quantizer.fp_quantize import fp_quantize
from ds_xpu.ops.optimizers import adam8bit, checksum, square_sums  # noqa: F401
from ds_xpu.ops.optimizers.adam import adam_step
from ds_xpu.ops.optimizers.lamb import lamb_step
from ds_xpu.ops.optimizers.lion import lion_step
from ds_xpu.ops.quantizer import bucket, nf4  # noqa: F401
from ds_xpu.ops.quantizer.dequantize import dequantize, dequantize_unsigned
from ds_xpu.ops.quantizer.quantize import quantize, swizzle_quant
from ds_xpu.ops.quantizer.quantized_reduction import quantized_reduction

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
