"""The facts of a DeepSpeed config that decide what is kept where, and in how many bytes."""

from dataclasses import dataclass

import torch
from deepspeed.runtime.config import DtypeEnum

from ds_xpu import settings
from ds_xpu.patches.frame import registry
from ds_xpu.patches.fused_step import SWITCH
from ds_xpu.patches.fused_step.choice import why_stock
from ds_xpu.planner.config.features import offloads_to
from ds_xpu.planner.config.parser import Parsed

_ONE_MOMENT = ("lion", "adagrad", "sgd")  # the others, like Adam, are taken to have two
# With none in the config, Trainer passes torch's fused AdamW.
_ONE_PASS_OPTIMIZERS = ("adam", "adamw", "lion", "adamw8bit", "")
_BYTES_OF_8_BIT_MOMENTS = 2 + 4 / 128  # with a scale for each block


@dataclass(frozen=True)
class Traffic:
    """How gradients and weights move during the two passes. Sizes are in elements."""

    stage: int
    ranks: int
    fused: bool
    norm_in_place: bool  # with offload, where the rest of the step is stock
    dtype: torch.dtype
    accumulator: int  # bytes of a gradient, where it is summed
    accumulates: bool
    bucket: int
    overlap: bool
    contiguous: bool
    optimizer_home: str | None
    weights_home: str | None
    prefetch: int
    most_live: int
    reuse_distance: int
    persistence_threshold: int
    gathers_singly: bool
    int8_frozen: bool

    @property
    def weight(self) -> int:
        return self.dtype.itemsize

    @property
    def sums_in_fp32(self) -> bool:
        return self.accumulator > self.weight


@dataclass(frozen=True)
class Layout:
    """`master`, `moments` and `scratch` are bytes for each parameter of a rank's partition."""

    traffic: Traffic
    master: int
    moments: float
    scratch: int  # what the optimizer allocates while it steps
    master_per_tensor: bool  # 16 bits without ZeRO, unless the optimizer is DeepSpeed's Adam
    sub_group: int
    offloaded_share: float
    pinned: bool
    node_copy_ranks: int


def layout_of(parsed: Parsed, ranks: int) -> Layout:
    zero, fp16, bf16 = parsed.zero_config, parsed.float16_config, parsed.bfloat16_config
    stage = int(zero.stage)
    dtype = torch.float16 if fp16.enabled else torch.bfloat16 if bf16.enabled else torch.float32
    in_fp32 = parsed.grad_accum_dtype in DtypeEnum.fp32._all_values
    traffic = Traffic(
        stage=stage,
        ranks=ranks,
        fused=why_stock(parsed) is None,
        norm_in_place=registry.is_applied("fused_step") and settings.flag(SWITCH, default=True),
        dtype=dtype,
        accumulator=4 if in_fp32 else dtype.itemsize,
        accumulates=parsed.gradient_accumulation_steps > 1,
        bucket=int(zero.reduce_bucket_size),
        overlap=bool(zero.overlap_comm),
        contiguous=zero.contiguous_gradients,
        optimizer_home=offloads_to(zero.offload_optimizer) if stage else None,
        weights_home=offloads_to(zero.offload_param) if stage == 3 else None,
        prefetch=zero.prefetch_bucket_size,
        most_live=zero.max_live_parameters,
        reuse_distance=zero.max_reuse_distance,
        persistence_threshold=zero.param_persistence_threshold,
        gathers_singly=zero.allgather_sequential,
        int8_frozen=stage == 3 and zero.zero_quantized_nontrainable_weights,
    )
    name, offloaded = (parsed.optimizer_name or "").lower(), traffic.optimizer_home is not None
    master = 2 if fp16.fp16_master_weights_and_grads or bf16.bf16_master_weights_and_grads else 4
    moment = 2 if bf16.bf16_optimizer_states else 4
    moments = moment * (1 if name in _ONE_MOMENT else 2)
    torch_adam = (parsed.optimizer_params or {}).get("torch_adam")
    is_flat = stage > 0 or (name in ("adam", "adamw") and not torch_adam)
    return Layout(
        traffic,
        master=master,
        moments=_BYTES_OF_8_BIT_MOMENTS if name == "adamw8bit" else moments,
        scratch=master if torch_adam or name not in _ONE_PASS_OPTIMIZERS else 0,
        master_per_tensor=traffic.weight < 4 and not is_flat,
        sub_group=int(zero.sub_group_size),
        offloaded_share=(zero.offload_optimizer.ratio if stage == 3 else 1) if offloaded else 0,
        pinned=offloaded and zero.offload_optimizer.pin_memory,
        node_copy_ranks=zero.zero_hpz_partition_size if stage == 3 else 1,
    )
