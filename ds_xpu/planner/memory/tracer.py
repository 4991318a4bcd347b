"""Run a model's forward and backward pass on fake tensors, and note what is in memory when."""

import math
from contextlib import ExitStack
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from transformers import modeling_utils

from ds_xpu.planner.memory import stand_ins
from ds_xpu.planner.memory.fake_device import FakeDevice, fake
from ds_xpu.zero import tiled_mlp
from ds_xpu.zero.footprint.timeline import Event, Live, Timeline, TimelineEvent, Workload
from ds_xpu.zero.gathering.finding import find_blocks

_ACTIVATIONS, _LOGITS, _GRADIENTS = range(3)
# Transformers renamed the option in 5.23.
CHECKPOINTING = "activation_checkpointing"
if not hasattr(modeling_utils.PreTrainedModel, f"{CHECKPOINTING}_enable"):
    CHECKPOINTING = "gradient_checkpointing"
CAN_OFFLOAD_CHECKPOINTS = hasattr(modeling_utils, "save_on_cpu")


class Tracer:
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
        tokens = torch.full((work.micro_batch, work.seq_len), 3)
        mask = torch.ones_like(tokens)
        inputs = {"input_ids": fake(tokens), "attention_mask": fake(mask)}
        self._shapes = {
            each.shape for each in self._parameters if tokens.numel() not in each.shape[:1]
        }
        with ExitStack() as undo:
            offloaded = self._arrange(work, undo)
            self._add_hooks(undo)
            undo.enter_context(stand_ins.xpu_kernels(work.has_flash))
            device = undo.enter_context(FakeDevice(self._part_of, self._change))
            loss = self._loss(inputs, work)
            self._in_backward = True
            self._fetch_for_backward(())  # as the whole model's hook does, which prefetches
            loss.backward()
            self._fetch_for_backward(())
            self._note("end", ())
        trainable = [place for place, each in enumerate(self._parameters) if each.requires_grad]
        sizes = [parameter.numel() for parameter in self._parameters]
        in_the_loss = 2 * tokens.numel() * math.prod(self._head_shape)
        trains_head = bool(self._head and self._head.weight.requires_grad)
        products = work.liger * (2 + trains_head) + work.trl_loss * (3 + trains_head)
        ends = stand_ins.ends_of(self._model)
        return Timeline(
            sizes,
            trainable,
            self._moments,
            device.largest,
            device.flops + products * in_the_loss + self._flops_of_further_tiles(work),
            cache(self._blocks),
            delicate=sum(each.numel() for each in ends if not each.requires_grad),
            offloaded_checkpoints=offloaded.bytes_on_host,
            launches=device.launches,
        )

    def _arrange(self, work: Workload, undo: ExitStack) -> stand_ins.OffloadedCheckpoints:
        model, offloaded = self._model, stand_ins.OffloadedCheckpoints()
        if work.checkpointing:
            options = {"offload": True} if work.offloads_checkpoints else {}
            getattr(model, f"{CHECKPOINTING}_enable")({"use_reentrant": False}, **options)
            undo.callback(model.disable_input_require_grads)
            undo.callback(getattr(model, f"{CHECKPOINTING}_disable"))
        if work.offloads_checkpoints:
            undo.enter_context(patch.object(modeling_utils, "save_on_cpu", offloaded.hooks))
        if work.mlp_tile_tokens:
            tiled_mlp.tile(model, work.mlp_tile_tokens)
            for each in tiled_mlp.mlps_of(model):
                each.forward = partial(stand_ins.in_two_tiles, each.forward, work.mlp_tile_tokens)
                undo.callback(delattr, each, "forward")
        return offloaded

    def _flops_of_further_tiles(self, work: Workload) -> int:
        if not work.mlp_tile_tokens:
            return 0
        tokens = max(work.seq_len * work.micro_batch - 2 * work.mlp_tile_tokens, 0)
        weights = (each for mlp in tiled_mlp.mlps_of(self._model) for each in mlp.parameters())
        products = 3 + work.checkpointing  # the forward passes, and the input's gradient
        return sum(2 * tokens * each.numel() * (products + each.requires_grad) for each in weights)

    def _blocks(self, most_live: int) -> list[list[int]]:
        found = find_blocks(self._model, most_live, torch.Tensor.numel)
        return [[self._places[param] for param in each.params] for each in found]

    def _loss(self, inputs: dict[str, torch.Tensor], work: Workload) -> torch.Tensor:
        # Trainer keeps no cache either, and drops the logits before the backward pass.
        self._model.config.get_text_config().use_cache = self._model.config.use_cache = False
        if not (work.liger or work.trl_loss):
            return self._model(**inputs, labels=inputs["input_ids"]).loss
        hidden = self._model.get_decoder()(**inputs).last_hidden_state
        head = (self._places[self._head.weight],)
        self._note("fetch", head)
        fused_loss = stand_ins.LigerLoss if work.liger else stand_ins.TrlLoss
        loss = fused_loss.apply(hidden, self._head.weight)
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
