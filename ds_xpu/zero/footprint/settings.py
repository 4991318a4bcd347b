"""The facts of a DeepSpeed config that decide what is kept where, and in how many bytes."""

from dataclasses import dataclass
from typing import Any

import torch
from deepspeed.runtime.config import DtypeEnum

from ds_xpu.ops.optimizers.block_moments import BLOCK_SIZE
from ds_xpu.zero import ADAMW_8BIT, offloads_to, stock_step_asked_for
from ds_xpu.zero.gathering.limits import Limits
from ds_xpu.zero.reduction.strategies import Reduction
from ds_xpu.zero.route import Route, route_of, weights_dtype
from ds_xpu.zero.section import Format, encodes_frozen, section_of
from ds_xpu.zero.step.rules import FUSED_NAMES

_ONE_MOMENT = ("lion", "adagrad", "sgd")  # the others, like Adam, are taken to have two
# With none in the config, Trainer passes torch's fused AdamW.
_ONE_PASS_OPTIMIZERS = (*FUSED_NAMES, "")
BYTES_OF_8_BIT_MOMENTS = 2 + 4 / BLOCK_SIZE  # with a scale for each block


@dataclass(frozen=True)
class PassSettings:
    """How gradients and weights move during the two passes. Sizes are in elements."""

    stage: int
    ranks: int
    fused: bool
    reduction: type[Reduction]  # below stage 3
    norm_in_place: bool  # with offload, where the rest of the step is stock
    dtype: torch.dtype
    accumulator: int  # bytes of a gradient, where it is summed
    micro_batches: int
    ours: bool  # our own reduction and gathering serve, and our own offload
    quantized_gradients: bool
    quantized_weights: bool
    bucket: int
    gather_bucket: int
    overlap: bool
    contiguous: bool
    optimizer_offload: str | None
    weight_offload: str | None
    limits: Limits
    persistence_threshold: int
    frozen_format: Format | None  # None where frozen weights stay as they are
    frozen_on_card: int  # bytes, in spite of offload

    @property
    def weight(self) -> int:
        return self.dtype.itemsize

    @property
    def accumulates(self) -> bool:
        return self.micro_batches > 1

    @property
    def sums_in_fp32(self) -> bool:
        return self.accumulator > self.weight


@dataclass(frozen=True)
class Settings:
    """`master`, `moments` and `scratch` are bytes for each parameter of a rank's partition."""

    passes: PassSettings
    master: int
    moments: float
    scratch: int  # what the optimizer allocates while it steps
    master_per_tensor: bool  # 16 bits without ZeRO, unless the optimizer is DeepSpeed's Adam
    sub_group: int
    offloaded_share: float
    pinned: bool
    node_copy_ranks: int


def settings_of(parsed: Any, ranks: int, route: Route | None = None) -> Settings:
    zero, fp16, bf16 = parsed.zero_config, parsed.float16_config, parsed.bfloat16_config
    stage = int(zero.stage)
    dtype = weights_dtype(parsed)
    in_fp32 = parsed.grad_accum_dtype in DtypeEnum.fp32._all_values
    route = route or route_of(parsed, ranks)
    ours, section = route.has_our_collectives, section_of(parsed)
    passes = PassSettings(
        stage=stage,
        ranks=ranks,
        fused=route.is_fused,
        reduction=route.reduction,
        norm_in_place=not stock_step_asked_for(),
        dtype=dtype,
        accumulator=4 if in_fp32 else dtype.itemsize,
        micro_batches=parsed.gradient_accumulation_steps,
        ours=ours,
        quantized_gradients=ours and ranks > 1 and zero.zero_quantized_gradients,
        quantized_weights=ours and ranks > 1 and zero.zero_quantized_weights,
        gather_bucket=int(zero.allgather_bucket_size),
        bucket=int(zero.reduce_bucket_size),
        overlap=bool(zero.overlap_comm),
        contiguous=zero.contiguous_gradients,
        optimizer_offload=offloads_to(zero.offload_optimizer) if stage else None,
        weight_offload=offloads_to(zero.offload_param) if stage == 3 else None,
        limits=Limits.of(zero),
        persistence_threshold=zero.param_persistence_threshold,
        frozen_format=section.frozen_base or ("int8" if encodes_frozen(parsed) else None),
        frozen_on_card=section.frozen_bytes_on_card,
    )
    name, offloaded = (parsed.optimizer_name or "").lower(), passes.optimizer_offload is not None
    master = 2 if fp16.fp16_master_weights_and_grads or bf16.bf16_master_weights_and_grads else 4
    moment = 2 if bf16.bf16_optimizer_states else 4
    moments = moment * (1 if name in _ONE_MOMENT else 2)
    torch_adam = (parsed.optimizer_params or {}).get("torch_adam")
    is_flat = stage > 0 or (name in ("adam", "adamw") and not torch_adam)
    return Settings(
        passes,
        master=master,
        moments=BYTES_OF_8_BIT_MOMENTS if name == ADAMW_8BIT else moments,
        scratch=master if torch_adam or name not in _ONE_PASS_OPTIMIZERS else 0,
        master_per_tensor=passes.weight < 4 and not is_flat,
        sub_group=int(zero.sub_group_size),
        offloaded_share=(zero.offload_optimizer.ratio if stage == 3 else 1) if offloaded else 0,
        pinned=offloaded and zero.offload_optimizer.pin_memory,
        node_copy_ranks=zero.zero_hpz_partition_size if stage == 3 else 1,
    )
