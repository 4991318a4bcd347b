"""Weights that several model-parallel ranks hold, and that each must update identically.

Rounding noise follows an element's place in its partition, and an 8-bit moment its neighbours.
"""

from typing import Any

from deepspeed.runtime.pipe.module import TiedLayerSpec
from deepspeed.utils import bwc

from ds_xpu.zero.wire.agreement import ranks_agree


def ties_stages(engine: Any) -> bool:
    if not engine.pipeline_parallelism or engine.module.num_stages == 1:
        return False
    return any(isinstance(layer, TiedLayerSpec) for layer in engine.module._layer_specs)


def is_tensor_parallel(engine: Any) -> bool:
    # Ulysses calls its ranks model-parallel, but ZeRO partitions over them as over replicas.
    ulysses = hasattr(engine.mpu, "initialize_sequence_parallel")
    return not ulysses and bwc.bwc_tensor_model_parallel_world_size(engine.mpu) > 1


def copies_lie_apart(engine: Any) -> bool:
    """Whether copies of a weight have different places in their ranks' partitions."""
    if ties_stages(engine):
        return True
    if not is_tensor_parallel(engine):
        return False
    sizes = [getattr(each, "ds_numel", each.numel()) for each in engine.module.parameters()]
    alike = ranks_agree(sizes, bwc.bwc_tensor_model_parallel_group(engine.mpu))
    # Every rank must answer alike, also where only another group's layouts differ.
    return not (ranks_agree(alike) and alike)
