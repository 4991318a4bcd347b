"""The ways to train a model, from the plainest on, and the config of each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from ds_xpu.planner.config.job import Device, Job
from ds_xpu.zero import section

OFFLOADS = (None, "optimizer", "weights", "optimizer and weights")
_OPTIMIZER, _WEIGHTS, _BOTH = OFFLOADS[1:]
_CARD_BYTES_FOR_EACH_BUCKET_ELEMENT = 256  # so a bucket takes under 1% of the card
_LARGEST_BUCKET = 500_000_000
_BUCKETS_OF_WHOLE_WEIGHTS = 4
_CARD_BYTES_FOR_EACH_STREAMED_ELEMENT = 12
MLP_TILE_TOKENS = 4096
_PERSISTENT_ROWS = 10  # as Trainer has it


@dataclass(frozen=True)
class Request:
    job: Job
    device: Device
    seq_len: int
    micro_batch: int
    accumulation: int
    may_merge: bool = False  # micro batches, into fewer and larger ones
    allows: Callable[["Choice"], bool] = lambda _choice: True

    @property
    def gpus(self) -> int:
        return self.job.gpus or 1


@dataclass(frozen=True)
class Choice:
    stage: int
    bf16_masters: bool = False
    moments_8bit: bool = False
    checkpointing: bool = False
    liger: bool = False
    lora_rank: int | None = None
    int8_base: bool = False
    nf4_base: bool = False
    offload: str | None = None
    compressed: bool = False
    offloaded_checkpoints: bool = False
    tiled_mlp: bool = False
    merged: int = 1  # how many of the request's micro batches run as one

    @property
    def numerics(self) -> list[str]:
        """What makes it compute differently from bf16 training with fp32 AdamW."""
        held_in_bf16 = "masters" if self.moments_8bit else "masters and moments"
        changes = {
            f"{held_in_bf16} are bf16, rounded stochastically": self.bf16_masters,
            "Adam's moments have 8 bits": self.moments_8bit,
            "the frozen weights have 8 bits": self.int8_base,
            "the frozen weights have 4 bits": self.nf4_base,
            "gradients and weights travel as 8-bit and 4-bit codes": self.compressed,
        }
        return [change for change, is_made in changes.items() if is_made]

    @property
    def offloads_weights(self) -> bool:
        return self.offload in (_WEIGHTS, _BOTH)

    @property
    def intricacy(self) -> tuple[int, ...]:
        """Of choices that are as fast, the plainest comes first."""
        return (
            OFFLOADS.index(self.offload),
            self.stage == 3,
            self.checkpointing + self.offloaded_checkpoints + self.tiled_mlp,
            len(self.numerics),
            self.liger,
            self.stage,
        )

    def __str__(self) -> str:
        words = {
            f"ZeRO-{self.stage}": True,
            f"LoRA of rank {self.lora_rank}": self.lora_rank,
            "8-bit base": self.int8_base,
            "4-bit base": self.nf4_base,
            "bf16 masters": self.bf16_masters,
            "8-bit moments": self.moments_8bit,
            f"{'offloaded ' * self.offloaded_checkpoints}checkpoints": self.checkpointing,
            "tiled MLPs": self.tiled_mlp,
            "Liger's loss": self.liger,
            f"{self.offload} offloaded": self.offload,
            "compressed": self.compressed,
            f"{self.merged} micro batches as one": self.merged > 1,
        }
        return ", ".join(word for word, applies in words.items() if applies)

    def config(self, request: Request, trainable: int, hidden_size: int) -> dict[str, Any]:
        elements = request.device.memory // _CARD_BYTES_FOR_EACH_BUCKET_ELEMENT
        bucket = max(rounded(min(elements, _LARGEST_BUCKET)), 1)
        bf16 = {"enabled": True}
        if self.bf16_masters:
            bf16 |= {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
        zero: dict[str, Any] = {"stage": self.stage}
        if self.stage:
            zero["reduce_bucket_size"] = min(bucket, trainable)
            zero["overlap_comm"] = self.stage > 1 and request.gpus > 1
        if self.stage == 3:
            whole = _BUCKETS_OF_WHOLE_WEIGHTS * bucket
            zero |= {
                "sub_group_size": min(whole, _LARGEST_BUCKET),
                "stage3_prefetch_bucket_size": bucket,
                "stage3_max_live_parameters": whole,
                "stage3_max_reuse_distance": whole,
                "stage3_param_persistence_threshold": _PERSISTENT_ROWS * hidden_size,
                "stage3_gather_16bit_weights_on_model_save": True,
            }
        base = "int8" if self.int8_base else "nf4" if self.nf4_base else None
        if base or self.offloads_weights:  # one block must come while another is in use
            most_live = request.device.memory // _CARD_BYTES_FOR_EACH_STREAMED_ELEMENT
            zero["stage3_max_live_parameters"] = rounded(min(most_live, 2 * _LARGEST_BUCKET))
            zero["stage3_max_reuse_distance"] = 0
        ours: dict[str, Any] = {"mlp_tile_tokens": MLP_TILE_TOKENS} if self.tiled_mlp else {}
        if base:
            zero["zero_quantized_nontrainable_weights"], ours["frozen_base"] = True, base
        if self.offload in (_OPTIMIZER, _BOTH):
            zero["offload_optimizer"] = {"device": "cpu"}
        if self.offloads_weights:
            zero["offload_param"] = {"device": "cpu"}
        if self.compressed:
            zero["zero_quantized_gradients"] = zero["zero_quantized_weights"] = True
        return {
            "train_micro_batch_size_per_gpu": request.micro_batch * self.merged,
            "gradient_accumulation_steps": request.accumulation // self.merged,
            "gradient_clipping": "auto",
            "bf16": bf16,
            "optimizer": {
                "type": "AdamW8bit" if self.moments_8bit else "AdamW",
                "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto"),
            },
            "zero_optimization": zero,
            **({section.NAME: ours} if ours else {}),
        }


def rounded(size: float) -> int:
    """Down to two digits, which are easier to read in a config."""
    return int(size) - int(size) % 10 ** max(len(str(int(size))) - 2, 0)


def all_choices(request: Request, passes: list[dict[str, Any]]) -> list[Choice]:
    """Each layout, with each way to run the passes."""
    rank = request.job.lora_rank
    layouts = _layouts(request.gpus, bool(rank))
    choices = (Choice(**layout | way, lora_rank=rank) for layout, way in product(layouts, passes))
    return sorted(filter(request.allows, choices), key=lambda choice: choice.intricacy)


def _layouts(gpus: int, is_lora: bool) -> Iterator[dict[str, Any]]:
    if gpus == 1:  # with more, stage 1 does the same work in less memory
        yield {"stage": 0}
    narrowing = [False] if is_lora else [False, True]  # adapters' state is too small to matter
    places = [(1, None), (2, None), (3, None), (3, _BOTH)]
    places += [(3, _WEIGHTS)] if is_lora else [(2, _OPTIMIZER), (3, _OPTIMIZER)]
    for (stage, offload), masters, moments in product(places, narrowing, narrowing):
        yield {"stage": stage, "bf16_masters": masters, "moments_8bit": moments, "offload": offload}
    if is_lora:
        for base, offload in product(("int8_base", "nf4_base"), (None, _WEIGHTS, _BOTH)):
            yield {"stage": 3, base: True, "offload": offload}
