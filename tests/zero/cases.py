"""The jobs in which the fused step must equal the stock one. This imports no torch."""

from dataclasses import replace
from math import inf, nan

from tests.training.matrix.cases import CASES, Case

# Each step's gradients: their size, or a bad value on one rank. Huge ones come last, since
# they may leave nothing finite to compare.
EVENTS = (1.0, inf, 1e-3, 1.0, 1.0, nan, 1e-25, 1.0, 1e25)

_FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
_ACCUMULATED = {"gradient_accumulation_steps": 3}
_UNCLIPPED = {"gradient_clipping": 0.0}
_WARM_UP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}}
_NO_CHECK = {"bf16": {"check_grad_overflow": False}}
_NO_NORM = {"zero": {"compute_grad_norm": False}, **_UNCLIPPED}


def _toys(feature, pairs, **options):
    return {
        f"{feature}, ZeRO-{pair[0]}, {pair[2:]}": {"stage": int(pair[0]), "dtype": pair[2:]}
        | options
        for pair in pairs.split()
    }


TOYS = {
    **_toys("AdamW", "0:bf16 0:fp16 1:bf16 2:bf16 2:fp16 2:fp32 3:bf16 3:fp16 3:fp32"),
    **_toys("Adam", "1:fp16", optimizer="Adam", params={"bias_correction": False}, **_WARM_UP),
    **_toys("Lion", "0:fp16 2:bf16 3:fp32", optimizer="Lion"),
    **_toys("our AdamW", "0:bf16 2:fp16 3:bf16", optimizer=None, client="AdamW"),
    **_toys("torch's AdamW", "0:bf16 2:bf16 3:fp16", params={"torch_adam": True, "fused": True}),
    **_toys("torch's Adam", "1:fp32", optimizer="Adam", params={"torch_adam": True}),
    **_toys("no clipping", "0:bf16 2:fp16 3:bf16", **_UNCLIPPED),
    **_toys("accumulation", "1:bf16 2:bf16 3:fp16", **_ACCUMULATED),
    **_toys("fp32 sums", "1:bf16 1:fp16 2:bf16 3:bf16", **_FP32_SUMS, **_ACCUMULATED),
    **_toys("overlap", "1:fp32 2:bf16", zero={"overlap_comm": True}, **_ACCUMULATED),
    **_toys("no buckets", "2:bf16", zero={"contiguous_gradients": False}, **_ACCUMULATED),
    **_toys("aligned", "2:bf16", zero={"parameter_alignment": True, "round_robin_gradients": True}),
    **_toys("sub-groups", "3:bf16", zero={"sub_group_size": 50}),
    **_toys("no overflow check", "2:bf16", **_NO_CHECK),
    **_toys("no norm", "2:fp16", **_NO_NORM),
    **_toys("neither", "1:bf16", **_NO_NORM, **_NO_CHECK),
    **_toys("empty partition", "1:bf16 2:fp16 3:bf16", shapes={"one": (1,)}),
    **_toys("bf16 autocast", "2:fp32", torch_autocast={"enabled": True, "dtype": "bfloat16"}),
}
TENSOR_PARALLEL = {
    **_toys("tensor parallelism", "0:bf16 1:fp16 2:bf16 3:fp16"),
    **_toys("tensor parallelism with fp32 sums", "1:bf16", **_FP32_SUMS),
}
SEQUENCE_PARALLEL = _toys("sequence parallelism", "2:bf16 3:bf16")
_AUTO_TP = {"tensor_parallel": {"autotp_size": 2}}
_AUTO_EP = {"expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "mixtral"}}
SLICED_BY_DEEPSPEED = {
    **_toys("AutoTP", "0:bf16 2:fp32", model="llama", **_AUTO_TP),
    **_toys("AutoEP", "0:bf16 2:fp32 3:fp32", model="mixtral", **_AUTO_EP),
}

_EXPERTS = Case("Mixture of experts", 0, "bf16", model="moe", clipping=0.25)
_PIPELINE = Case("Tied pipeline", 0, "bf16", model="tied pipeline", accumulation=2, clipping=0.25)
# Pipelines come last, as in the matrix.
MODELS = [
    _EXPERTS,
    replace(_EXPERTS, stage=1, extra=_FP32_SUMS),
    replace(_EXPERTS, stage=2, dtype="fp16"),
    *(case for case in CASES if case.fused),
    _PIPELINE,
    replace(_PIPELINE, dtype="fp16"),
    replace(_PIPELINE, stage=1),
]
# Without reduce_scatter the step is not streamed, and DeepSpeed's own offload runs.
STOCK_OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "reduce_scatter": False}
OFFLOADED = _toys("offload", "2:bf16 2:fp16 3:bf16", zero=STOCK_OFFLOAD, **_ACCUMULATED)
# For the comparison with a DeepSpeed that has no ds_xpu, and so none of our wrappers' faults.
BESIDE_STOCK = {
    name: options
    for name, options in TOYS.items()
    if options["stage"] and not options.keys() & {"optimizer", "params", "shapes"}
}
