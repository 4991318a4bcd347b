"""init_inference with kernel injection, beside the plain model. The argument lists the cases."""

import json
import sys
from functools import partial

import deepspeed
import torch
from deepspeed.model_implementations import DeepSpeedTransformerInference
from deepspeed.ops.transformer.inference.op_binding.base import BaseOp

from tests.features.models import device, our_warnings, prompts, tiny_model
from tests.rigs.worker import run_scenarios
from tests.training.jobs.start import start_distributed

# The second batch is larger than the first, which sizes DeepSpeed's cache; the third is one token.
BATCHES = [{}, {"batch": 3, "padding": 0}, {"length": 1, "padding": 0}]


@torch.no_grad()
def compare(kind, settings=None, dtype="float32", **options):
    plain, model = (tiny_model(kind, **settings or {}) for _ in range(2))
    plain.to(device())
    with our_warnings() as warnings:
        try:
            engine = deepspeed.init_inference(
                model, replace_with_kernel_inject=True, dtype=getattr(torch, dtype), **options
            )
        except ValueError as error:
            return {"refusal": str(error)}
    errors, tokens = [], []
    for batch in (prompts(**shape) for shape in BATCHES):
        expected = plain(**batch).logits
        error = (engine(**batch).logits - expected)[batch["attention_mask"].bool()]
        errors.append((error.abs().max() / expected.abs().max()).item())
        states = [m(**batch, output_hidden_states=True).hidden_states for m in (engine, plain)]
        for ours, theirs in zip(*states, strict=True):
            error = (ours - theirs)[batch["attention_mask"].bool()]
            errors.append((error.abs().max() / theirs.abs().max()).item())
        if "bert" not in kind:
            tokens.append([m.generate(**batch, max_new_tokens=6).tolist() for m in (engine, plain)])
    injected = sum(isinstance(layer, DeepSpeedTransformerInference) for layer in model.modules())
    return {
        "error": max(errors),
        "tokens": tokens,
        "injected": injected and BaseOp.inference_module.__name__,
        "share": sum(p.numel() for p in model.parameters()) / plain.num_parameters(),
        "warnings": warnings,
    }


start_distributed()
run_scenarios({name: partial(compare, **case) for name, case in json.loads(sys.argv[1]).items()})
