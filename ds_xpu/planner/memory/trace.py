"""A model to plan for: its facts, and its timeline under each workload."""

from dataclasses import replace
from typing import Any

import torch

from ds_xpu.commands.child import describe
from ds_xpu.commands.findings import UsageError
from ds_xpu.planner.memory import stand_ins
from ds_xpu.planner.memory.model import build, load_config
from ds_xpu.planner.memory.tracer import Tracer
from ds_xpu.zero import tiled_mlp
from ds_xpu.zero.footprint.timeline import Timeline, Workload

_USUAL_LENGTH = 2048
_MOST_TOKENS = 1 << 22
# For each weight, where bitsandbytes cannot load its own kernels and works with torch's ops.
_BYTES_TO_UNPACK = 16


class Model:
    def __init__(self, source: str, trains_embeddings: bool = False) -> None:
        """`trains_embeddings` is for LoRA, which otherwise leaves them and the head frozen."""
        self._config, self.stored_bits = load_config(source)
        self._trains_embeddings = trains_embeddings
        self._built: dict[tuple[torch.dtype, int | None], Any] = {}
        self._timelines: dict[Workload, Timeline] = {}
        text = self._config.get_text_config()
        self.family: str = self._config.model_type
        self.hidden_size: int | None = getattr(text, "hidden_size", None)
        self.layers: int = getattr(text, "num_hidden_layers", None) or 0
        positions = getattr(text, "max_position_embeddings", None) or 0
        self.longest: int | None = positions if positions > 0 else None
        self.usual_length = min(self.longest or _USUAL_LENGTH, _USUAL_LENGTH)
        self.takes_images = hasattr(self._config, "vision_config")
        self.has_liger = self.family in stand_ins.LIGER_FAMILIES

    @property
    def can_checkpoint(self) -> bool:
        return bool(self._any_module().supports_gradient_checkpointing)

    @property
    def can_tile(self) -> bool:
        return bool(tiled_mlp.mlps_of(self._any_module()))

    def trace(self, work: Workload) -> Timeline:
        if work.seq_len * work.micro_batch > _MOST_TOKENS:
            raise UsageError(f"a micro batch may have at most {_MOST_TOKENS:,} tokens")
        if work.liger and not self.has_liger:
            raise UsageError(f"Liger-Kernel has no loss for models of type {self.family}")
        if self.stored_bits and not work.lora_rank:
            raise UsageError("this model is quantized, so only adapters can train: add --lora-rank")
        if work not in self._timelines:
            module = self._module(work.dtype, work.lora_rank)
            try:
                timeline = Tracer(module).run(work)
            except Exception as error:  # whatever the model's own code raises
                raise self._untraceable(error) from error
            if self.stored_bits:
                timeline = self._quantized(timeline, module, self.stored_bits)
            self._timelines[work] = timeline
        return self._timelines[work]

    def _quantized(self, plain: Timeline, module: Any, bits: float) -> Timeline:
        """Quantizers leave the embeddings and the head alone, and unpack one matrix at a time."""
        whole = stand_ins.ends_of(module)
        sizes = {
            place: each.numel()
            for place, each in enumerate(module.parameters())
            if not each.requires_grad and each.dim() > 1 and each not in whole
        }
        events, unpacking = [], 0
        for each in plain.events:
            peak = each.peak._replace(activations=each.peak.activations + unpacking)
            events.append(each._replace(peak=peak))
            if each.event == "fetch":
                unpacking = _BYTES_TO_UNPACK * sum(sizes.get(at, 0) for at in each.parameters)
        packed = sum(sizes.values())
        return replace(plain, events=events, packed=packed, packed_bytes=packed * bits / 8)

    def _any_module(self) -> Any:
        return next(iter(self._built.values()), None) or self._module(torch.bfloat16, None)

    def _module(self, dtype: torch.dtype, lora_rank: int | None) -> Any:
        if (dtype, lora_rank) not in self._built:
            try:
                module = self._built[dtype, lora_rank] = build(self._config, dtype)
            except UsageError:
                raise
            except Exception as error:
                raise self._untraceable(error) from error
            if lora_rank:
                stand_ins.add_lora(module, lora_rank, self._trains_embeddings)
        return self._built[dtype, lora_rank]

    def _untraceable(self, error: Exception) -> UsageError:
        return UsageError(
            f"this {self.family} model does not run on fake tensors ({describe(error)}). "
            "`config --params` estimates all but its activations"
        )
