"""Kernel injection and the hybrid engine, with today's Transformers.

DeepSpeed's injected layer takes its arguments and returns its cache as Transformers' layers did
before they had cache objects. Layers from elsewhere, such as Megatron's, are left to DeepSpeed.
"""

from ds_xpu.patches import TESTED_DEEPSPEED, Patch

_INFERENCE = "deepspeed.ops.transformer.inference"
_LAYER = "deepspeed.model_implementations.transformers.ds_transformer:DeepSpeedTransformerInference"
_CONTAINER = "deepspeed.module_inject.containers.base:BaseTransformerContainer"
_HYBRID = "deepspeed.runtime.hybrid_engine:DeepSpeedHybridEngine"


def _patch_inference() -> None:
    from ds_xpu.patches.injection import inference_engine

    inference_engine.install()


def _patch_hybrid() -> None:
    from ds_xpu.patches.injection import hybrid_engine

    hybrid_engine.install()


INFERENCE = Patch(
    name="kernel_injection",
    reason="Injected layers do not fit the models of current Transformers.",
    tested=TESTED_DEEPSPEED,
    replaces={
        "deepspeed.inference.engine:InferenceEngine.__init__": "82588fbea0ab",
        f"{_CONTAINER}.create_ds_model_config": "e9dc0b74bded",
    },
    relies_on={
        f"{_LAYER}.forward": "247a3cc3f1b0",
        f"{_INFERENCE}.ds_attention:DeepSpeedSelfAttention": "c64da5a50f95",
        f"{_INFERENCE}.op_binding.softmax_context:SoftmaxContextOp.forward": "aed84bc5d3bb",
        f"{_INFERENCE}.op_binding.mlp_gemm:MLPGemmOp.forward": "3e2d562fcd2d",
        "deepspeed.module_inject.replace_module:replace_module": "fd77a3c9042a",
    },
    apply=_patch_inference,
)
HYBRID = Patch(
    name="hybrid_engine",
    reason="The hybrid engine injects layers that cannot run, and without them has no generate().",
    tested=TESTED_DEEPSPEED,
    replaces={f"{_HYBRID}.populate_all_inference_policies": "988d91b299c8"},
    relies_on={
        f"{_HYBRID}.generate": "a1d5487ca84b",
        f"{_HYBRID}.create_inference_module": "5151d41b085f",
        "deepspeed.runtime.zero.partitioned_param_coordinator:"
        "PartitionedParameterCoordinator.__release_param": "b4263482324f",
    },
    apply=_patch_hybrid,
)
