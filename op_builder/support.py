"""Who provides each of DeepSpeed's ops here. Plain data, readable without torch."""

from typing import Literal, NamedTuple

Provider = Literal["ds_xpu", "deepspeed", "unavailable"]
Code = Literal["sycl", "host", "torch"]


class Op(NamedTuple):
    builder: str  # DeepSpeed's class name
    name: str  # the builder's NAME
    provider: Provider
    runs_on: Code | None  # None if unavailable
    note: str  # for people: how it runs, or what to use instead
    needs_libaio: bool = False

    @property
    def compiled(self) -> bool:
        return self.runs_on in ("sycl", "host")


def _kernel(builder: str, name: str) -> Op:
    return Op(builder, name, "ds_xpu", "sycl", "SYCL kernel")


def _on_torch(builder: str, name: str, which: str, provider: Provider = "ds_xpu") -> Op:
    return Op(builder, name, provider, "torch", f"torch's ops: {which}")


def _host(builder: str, name: str, needs_libaio: bool = False) -> Op:
    note = "host code, built with g++ on first use" + "; needs libaio-dev" * needs_libaio
    return Op(builder, name, "deepspeed", "host", note, needs_libaio)


def unavailable(builder: str, name: str, instead: str) -> Op:
    return Op(builder, name, "unavailable", None, instead)


_NO_INJECTION = 'leave "replace_with_kernel_inject" off, so that the model runs on torch\'s ops'
_NO_FASTGEN = "use deepspeed.init_inference without kernel injection, or vLLM's XPU backend"
_NO_LAYER = "use torch.nn.TransformerEncoderLayer or the model's own layers"
_TORCH_COLLECTIVES = "nothing to change: DeepSpeed uses torch.distributed's collectives"
_USE_SDPA = "use torch.nn.functional.scaled_dot_product_attention"

_ALL = [
    _kernel("FusedAdamBuilder", "fused_adam"),
    _kernel("FusedLambBuilder", "fused_lamb"),
    _kernel("FusedLionBuilder", "fused_lion"),
    _kernel("QuantizerBuilder", "quantizer"),
    _on_torch("RandomLTDBuilder", "random_ltd", "gather and scatter"),
    _on_torch("FlashAttentionBuilder", "flash_attn", "scaled_dot_product_attention", "deepspeed"),
    _host("CPUAdamBuilder", "cpu_adam"),
    _host("CPUAdagradBuilder", "cpu_adagrad"),
    _host("CPULionBuilder", "cpu_lion"),
    _host("ReflowCPUAdamBuilder", "reflow_cpu_adam"),
    _host("ReflowCPULionBuilder", "reflow_cpu_lion"),
    _host("PinMemoryBuilder", "pin_memory"),
    _host("UtilsBuilder", "utils"),
    _host("AsyncIOBuilder", "async_io", needs_libaio=True),
    unavailable("CCLCommBuilder", "deepspeed_ccl_comm", _TORCH_COLLECTIVES),
    unavailable("ShareMemCommBuilder", "deepspeed_shm_comm", _TORCH_COLLECTIVES),
    unavailable("CustomCollectiveBuilder", "custom_collective", _TORCH_COLLECTIVES),
    unavailable("DeepCompileBuilder", "dc", 'turn "deepcompile" off and call engine.compile()'),
    unavailable(
        "EvoformerAttnBuilder", "evoformer_attn", f"{_USE_SDPA} with the biases as attn_mask"
    ),
    unavailable(
        "FPQuantizerBuilder", "fp_quantizer", 'use bf16 weights, or "zero_quantized_weights"'
    ),
    unavailable("FusedGLUBuilder", "fused_glu", "use torch.nn.functional.silu(gate) * up"),
    unavailable("GDSBuilder", "gds", 'set "use_gds" to false, so that NVMe goes through async_io'),
    unavailable("InferenceBuilder", "transformer_inference", _NO_INJECTION),
    unavailable("SpatialInferenceBuilder", "spatial_inference", _NO_INJECTION),
    unavailable("InferenceCoreBuilder", "inference_core_ops", _NO_FASTGEN),
    unavailable("InferenceCutlassBuilder", "cutlass_ops", _NO_FASTGEN),
    unavailable("RaggedOpsBuilder", "ragged_device_ops", _NO_FASTGEN),
    unavailable("RaggedUtilsBuilder", "ragged_ops", _NO_FASTGEN),
    unavailable("TransformerBuilder", "transformer", _NO_LAYER),
    unavailable("StochasticTransformerBuilder", "stochastic_transformer", _NO_LAYER),
]

OPS = {op.builder: op for op in _ALL}
