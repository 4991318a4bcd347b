"""Run a model's forward and backward pass on fake tensors, and note what is in memory when."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from ds_xpu.commands.child import describe
from ds_xpu.commands.findings import UsageError
from ds_xpu.planner.memory import stand_ins
from ds_xpu.planner.memory.fake_device import FakeDevice, fake
from ds_xpu.planner.memory.model import build, load_config
from ds_xpu.zero.footprint.timeline import Event, Live, Timeline, TimelineEvent, Workload
from ds_xpu.zero.gathering.finding import find_blocks

_ACTIVATIONS, _LOGITS, _GRADIENTS = range(3)
_USUAL_LENGTH = 2048
_MOST_TOKENS = 1 << 22
# For each weight, where bitsandbytes cannot load its own kernels and works with torch's ops.
_BYTES_TO_UNPACK = 16


class Model:
    def __init__(self, source: str) -> None:
        self._config, self.stored_bits = load_config(source)
        self._built: dict[tuple[torch.dtype, int | None], Any] = {}
        self._timelines: dict[Workload, Timeline] = {}
        text = self._config.get_text_config()
        self.family: str = self._config.model_type
        self.hidden_size: int | None = getattr(text, "hidden_size", None)
        positions = getattr(text, "max_position_embeddings", None) or 0
        self.longest: int | None = positions if positions > 0 else None
        self.usual_length = min(self.longest or _USUAL_LENGTH, _USUAL_LENGTH)
        self.takes_images = hasattr(self._config, "vision_config")
        self.has_liger = self.family in stand_ins.LIGER_FAMILIES

    @property
    def can_checkpoint(self) -> bool:
        return bool(self._module(torch.bfloat16, None).supports_gradient_checkpointing)

    def trace(self, work: Workload) -> Timeline:
        if work.seq_len * work.micro_batch > _MOST_TOKENS:
            raise UsageError(f"a micro batch may have at most {_MOST_TOKENS:,} tokens")
        if work.liger and not self.has_liger:
            raise UsageError(f"Liger-Kernel has no loss for models of type {self.family}")
        if self.stored_bits and not work.lora_rank:
            raise UsageError("this model is quantized, so only adapters can train: add --lora-rank")
        if work not in self._timelines and (bits := self.stored_bits or work.base_bits):
            self._timelines[work] = self._quantized(replace(work, base_bits=None), bits)
        return self._timelines.get(work) or self._traced(work)

    def _quantized(self, work: Workload, bits: float) -> Timeline:
        """Quantizers leave the embeddings and the head alone, and unpack one matrix at a time."""
        plain, module = self._traced(work), self._module(work.dtype, work.lora_rank)
        ends = (module.get_input_embeddings(), module.get_output_embeddings())
        whole = {each.weight for each in ends if each is not None}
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

    def _traced(self, work: Workload) -> Timeline:
        if self.stored_bits:  # so that `trace` does not take it for the quantized one
            work = replace(work, base_bits=0)
        if work not in self._timelines:
            module = self._module(work.dtype, work.lora_rank)
            try:
                self._timelines[work] = _Tracer(module).run(work)
            except Exception as error:  # whatever the model's own code raises
                raise self._untraceable(error) from error
        return self._timelines[work]

    def _module(self, dtype: torch.dtype, lora_rank: int | None) -> Any:
        if (dtype, lora_rank) not in self._built:
            try:
                module = self._built[dtype, lora_rank] = build(self._config, dtype)
            except UsageError:
                raise
            except Exception as error:
                raise self._untraceable(error) from error
            if lora_rank:
                stand_ins.add_lora(module, lora_rank)
        return self._built[dtype, lora_rank]

    def _untraceable(self, error: Exception) -> UsageError:
        return UsageError(
            f"this {self.family} model does not run on fake tensors ({describe(error)}). "
            "`config --params` estimates all but its activations"
        )


class _Tracer:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._parameters = list(model.parameters())
        self._places = {parameter: place for place, parameter in enumerate(self._parameters)}
        self._head = model.get_output_embeddings()
        self._head_shape = tuple(self._head.weight.shape) if self._head else (-1, -1)
        self._live, self._peak = [0, 0, 0], Live()
        self._moments: list[TimelineEvent] = []
        self._in_backward = False
        self._fetched_for_backward: tuple[int, ...] = ()

    def run(self, work: Workload) -> Timeline:
        if work.checkpointing:
            self._model.gradient_checkpointing_enable({"use_reentrant": False})
        elif self._model.is_gradient_checkpointing:
            self._model.gradient_checkpointing_disable()
            self._model.disable_input_require_grads()
        tokens = torch.full((work.micro_batch, work.seq_len), 3)
        mask = torch.ones_like(tokens)
        inputs = {"input_ids": fake(tokens), "attention_mask": fake(mask)}
        self._shapes = {
            each.shape for each in self._parameters if tokens.numel() not in each.shape[:1]
        }
        with ExitStack() as undo:
            self._add_hooks(undo)
            undo.enter_context(stand_ins.xpu_kernels(work.has_flash))
            device = undo.enter_context(FakeDevice(self._part_of, self._change))
            loss = self._loss(inputs, work.liger)
            self._in_backward = True
            self._fetch_for_backward(())  # as the whole model's hook does, which prefetches
            loss.backward()
            self._fetch_for_backward(())
            self._note("end", ())
        trainable = [place for place, each in enumerate(self._parameters) if each.requires_grad]
        sizes = [parameter.numel() for parameter in self._parameters]
        flops = device.flops + work.liger * 6 * tokens.numel() * math.prod(self._head_shape)
        return Timeline(sizes, trainable, self._moments, device.largest, flops, cache(self._blocks))

    def _blocks(self, most_live: int) -> list[list[int]]:
        found = find_blocks(self._model, most_live, torch.Tensor.numel)
        return [[self._places[param] for param in each.params] for each in found]

    def _loss(self, inputs: dict[str, torch.Tensor], liger: bool) -> torch.Tensor:
        # Trainer keeps no cache either, and drops the logits before the backward pass.
        self._model.config.get_text_config().use_cache = self._model.config.use_cache = False
        if not liger:
            return self._model(**inputs, labels=inputs["input_ids"]).loss
        hidden = self._model.get_decoder()(**inputs).last_hidden_state
        head = (self._places[self._head.weight],)
        self._note("fetch", head)
        loss = stand_ins.LigerLoss.apply(hidden, self._head.weight)
        self._after_forward(head, self._head, (), loss)
        return loss

    def _add_hooks(self, undo: ExitStack) -> None:
        for module in self._model.modules():
            if own := tuple(self._places[each] for each in module.parameters(recurse=False)):
                undo.enter_context(module.register_forward_pre_hook(partial(self._fetch, own)))
                undo.enter_context(module.register_forward_hook(partial(self._after_forward, own)))
        for parameter in self._parameters:
            if parameter.requires_grad:
                undo.enter_context(parameter.register_post_accumulate_grad_hook(self._hand_over))

    def _fetch(self, places: tuple[int, ...], *_: object) -> None:
        self._note("fetch", places)

    def _after_forward(self, places: tuple[int, ...], _: Any, __: Any, output: Any) -> None:
        if not self._in_backward:  # what a checkpoint recomputes with stays for its backward pass
            self._note("release", places)
        output = output[0] if isinstance(output, tuple) else output
        if not self._in_backward and getattr(output, "requires_grad", False):
            output.register_hook(lambda _: self._fetch_for_backward(places))

    def _fetch_for_backward(self, places: tuple[int, ...]) -> None:
        self._note("release", self._fetched_for_backward)
        self._fetched_for_backward = places
        self._note("fetch", places)

    def _hand_over(self, parameter: torch.Tensor) -> None:
        parameter.grad = None
        self._note("gradient", (self._places[parameter],))

    def _note(self, event: Event, places: tuple[int, ...]) -> None:
        now = Live(*self._live)
        self._moments.append(TimelineEvent(event, places, self._peak, now))
        self._peak = now

    def _part_of(self, tensor: torch.Tensor) -> int:
        """A guess from the shape. It decides only the label."""
        if tensor.shape == self._head_shape or (self._in_backward and tensor.shape in self._shapes):
            return _GRADIENTS
        return _LOGITS if tensor.shape[-1:] == self._head_shape[:1] else _ACTIVATIONS

    def _change(self, part: int, size: int) -> None:
        self._live[part] += size
        if sum(self._live) > sum(self._peak):
            self._peak = Live(*self._live)
