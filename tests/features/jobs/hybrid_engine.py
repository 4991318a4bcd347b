"""Generates between training steps, beside a plain model that is given the engine's weights."""

import gc
import json
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import deepspeed
from deepspeed.runtime.rollout import RolloutConfig, RolloutRequest, SamplingConfig, build_rollout
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

from tests.features.models import PAD, device, our_warnings, prompts, tiny_model
from tests.rigs.worker import run_scenarios
from tests.training.jobs.start import start_distributed

NEW_TOKENS = 4


def plain_copy(kind, engine):
    plain = tiny_model(kind).to(device(), engine.module.dtype)
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        plain.load_state_dict(engine.module.state_dict())
    return plain


def counting_gathers():
    name = "_PartitionedParameterCoordinator__all_gather_params"
    gather = getattr(PartitionedParameterCoordinator, name)
    return patch.object(PartitionedParameterCoordinator, name, autospec=True, side_effect=gather)


def generate_and_train(kind, stage, slots=None, bf16=False, **options):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.05}},
        "bf16": {"enabled": bf16},
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 0,
            "reduce_bucket_size": 50_000,
        },
        "hybrid_engine": {"enabled": True, "max_out_tokens": 16} | options,
    }
    model = tiny_model(kind)
    gc.freeze()  # DeepSpeed collects often, and each pass would walk all that is imported
    with our_warnings() as warnings:
        engine, *_ = deepspeed.initialize(model=model, config=config)
    tokenizer = SimpleNamespace(pad_token_id=PAD, eos_token_id=None)
    rollout = build_rollout(RolloutConfig(), engine, tokenizer)
    rank = deepspeed.comm.get_rank()
    batch = prompts(seed=rank)
    request = RolloutRequest(batch["input_ids"], batch["attention_mask"])
    greedy = SamplingConfig(NEW_TOKENS, temperature=0.0, continuous_batch_size=slots)
    rounds = []
    for _ in range(2):
        engine.eval()
        plain = plain_copy(kind, engine)
        # One rank stops early, which must not leave the other waiting for its parameters.
        with counting_gathers() as gathers:
            uneven = engine.generate(**batch, max_new_tokens=NEW_TOKENS - rank)
        sampled = rollout.generate(request, greedy)
        rounds.append(
            {
                "plain": plain.generate(**batch, max_new_tokens=NEW_TOKENS).tolist(),
                "engine": uneven.tolist(),
                "rollout": sampled.input_ids.tolist(),
                "gathered": sum(len(call.args[1]) for call in gathers.call_args_list),
                "whole": [param.numel() > 0 for param in engine.module.parameters()],
            }
        )
        engine.train()
        targets = prompts(seed=9, padding=0)["input_ids"]
        engine.backward(engine(input_ids=targets, labels=targets).loss)
        engine.step()
    return {"rounds": rounds, "warnings": warnings}


start_distributed()
cases = json.loads(sys.argv[1])
run_scenarios({name: partial(generate_and_train, **case) for name, case in cases.items()})
