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


_LAYERS = "matrix products, norms and attention"
_NO_FASTGEN = "use deepspeed.init_inference, or vLLM's XPU backend"
_TORCH_COLLECTIVES = "nothing to change: DeepSpeed uses torch.distributed's collectives"

_ALL = [
    _kernel("FusedAdamBuilder", "fused_adam"),
    _kernel("FusedLambBuilder", "fused_lamb"),
    _kernel("FusedLionBuilder", "fused_lion"),
    _kernel("QuantizerBuilder", "quantizer"),
    _kernel("FPQuantizerBuilder", "fp_quantizer"),
    _on_torch("RandomLTDBuilder", "random_ltd", "gather and scatter"),
    _on_torch("InferenceBuilder", "transformer_inference", _LAYERS),
    _on_torch("TransformerBuilder", "transformer", _LAYERS),
    _on_torch("StochasticTransformerBuilder", "stochastic_transformer", _LAYERS),
    _on_torch("SpatialInferenceBuilder", "spatial_inference", "addition"),
    _on_torch("EvoformerAttnBuilder", "evoformer_attn", "attention, a block of scores at a time"),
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
    unavailable("FusedGLUBuilder", "fused_glu", "use torch.nn.functional.silu(gate) * up"),
    unavailable("GDSBuilder", "gds", 'set "use_gds" to false, so that NVMe goes through async_io'),
    unavailable("InferenceCoreBuilder", "inference_core_ops", _NO_FASTGEN),
    unavailable("InferenceCutlassBuilder", "cutlass_ops", _NO_FASTGEN),
    unavailable("RaggedOpsBuilder", "ragged_device_ops", _NO_FASTGEN),
    unavailable("RaggedUtilsBuilder", "ragged_ops", _NO_FASTGEN),
]

OPS = {op.builder: op for op in _ALL}
