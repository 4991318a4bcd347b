"""Who provides each of DeepSpeed's ops here. Plain data, readable without torch."""

from typing import Literal, NamedTuple


class Op(NamedTuple):
    builder: str  # DeepSpeed's class name
    name: str  # the builder's NAME
    provider: Literal["ds_xpu", "deepspeed", "unavailable"]
    note: str  # how it runs, or what to use instead

    @property
    def compiled(self) -> bool:
        return self.note.startswith((_SYCL, _HOST))


_SYCL = "SYCL kernel"
_HOST = "host code, built with g++ on first use"
_NO_INJECTION = 'leave "replace_with_kernel_inject" off, so that the model runs on torch\'s ops'
_NO_FASTGEN = "use deepspeed.init_inference without kernel injection, or vLLM's XPU backend"
_NO_LAYER = "use torch.nn.TransformerEncoderLayer or the model's own layers"
_TORCH_COLLECTIVES = "nothing to change: DeepSpeed uses torch.distributed's collectives"
_USE_SDPA = "use torch.nn.functional.scaled_dot_product_attention"

_OURS = [
    ("FusedAdamBuilder", "fused_adam", _SYCL),
    ("FusedLambBuilder", "fused_lamb", _SYCL),
    ("FusedLionBuilder", "fused_lion", _SYCL),
    ("QuantizerBuilder", "quantizer", _SYCL),
    ("RandomLTDBuilder", "random_ltd", "torch's gather and scatter"),
]
_DEEPSPEEDS = [
    ("CPUAdamBuilder", "cpu_adam", _HOST),
    ("CPUAdagradBuilder", "cpu_adagrad", _HOST),
    ("CPULionBuilder", "cpu_lion", _HOST),
    ("ReflowCPUAdamBuilder", "reflow_cpu_adam", _HOST),
    ("ReflowCPULionBuilder", "reflow_cpu_lion", _HOST),
    ("PinMemoryBuilder", "pin_memory", _HOST),
    ("UtilsBuilder", "utils", _HOST),
    ("AsyncIOBuilder", "async_io", f"{_HOST}; needs libaio-dev"),
    ("FlashAttentionBuilder", "flash_attn", "torch's scaled_dot_product_attention"),
]
_UNAVAILABLE = [
    ("CCLCommBuilder", "deepspeed_ccl_comm", _TORCH_COLLECTIVES),
    ("ShareMemCommBuilder", "deepspeed_shm_comm", _TORCH_COLLECTIVES),
    ("CustomCollectiveBuilder", "custom_collective", _TORCH_COLLECTIVES),
    ("DeepCompileBuilder", "dc", 'turn "deepcompile" off and call engine.compile()'),
    ("EvoformerAttnBuilder", "evoformer_attn", f"{_USE_SDPA} with the biases as attn_mask"),
    ("FPQuantizerBuilder", "fp_quantizer", 'use bf16 weights, or "zero_quantized_weights"'),
    ("FusedGLUBuilder", "fused_glu", "use torch.nn.functional.silu(gate) * up"),
    ("GDSBuilder", "gds", 'set "use_gds" to false, so that NVMe goes through async_io'),
    ("InferenceBuilder", "transformer_inference", _NO_INJECTION),
    ("SpatialInferenceBuilder", "spatial_inference", _NO_INJECTION),
    ("InferenceCoreBuilder", "inference_core_ops", _NO_FASTGEN),
    ("InferenceCutlassBuilder", "cutlass_ops", _NO_FASTGEN),
    ("RaggedOpsBuilder", "ragged_device_ops", _NO_FASTGEN),
    ("RaggedUtilsBuilder", "ragged_ops", _NO_FASTGEN),
    ("TransformerBuilder", "transformer", _NO_LAYER),
    ("StochasticTransformerBuilder", "stochastic_transformer", _NO_LAYER),
]

OPS = {
    **{builder: Op(builder, name, "ds_xpu", note) for builder, name, note in _OURS},
    **{builder: Op(builder, name, "deepspeed", note) for builder, name, note in _DEEPSPEEDS},
    **{builder: Op(builder, name, "unavailable", note) for builder, name, note in _UNAVAILABLE},
}
