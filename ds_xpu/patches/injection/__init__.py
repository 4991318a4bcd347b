"""Kernel injection and the hybrid engine, with today's Transformers.

DeepSpeed's injected layer takes its arguments and returns its cache as Transformers' layers did
before they had cache objects. Layers from elsewhere, such as Megatron's, are left to DeepSpeed.
"""

from ds_xpu.patches import Patch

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
    replaces=(
        "deepspeed.inference.engine:InferenceEngine.__init__",
        f"{_CONTAINER}.create_ds_model_config",
    ),
    apply=_patch_inference,
)
HYBRID = Patch(
    name="hybrid_engine",
    reason="The hybrid engine injects layers that cannot run, and without them has no generate().",
    replaces=(f"{_HYBRID}.populate_all_inference_policies",),
    apply=_patch_hybrid,
)
