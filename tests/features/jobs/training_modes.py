"""Trains a tiny model in each of DeepSpeed's other ways, and the same model on plain torch."""

import gc
import os
from pathlib import Path
from unittest.mock import patch

import deepspeed
import torch
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from deepspeed.utils import groups
from torch.nn import functional as F

from tests.features.models import device, prompts, tiny_model
from tests.rigs.worker import run_scenarios
from tests.training.jobs.start import start_distributed

STEPS, LENGTH, RANK = 4, 8, int(os.environ["RANK"])
# Adam ignores the scale of its gradients unless eps rivals them, and would hide a wrong average.
ADAM = {"lr": 0.02, "eps": 1e-2, "weight_decay": 0.0}


def batch():
    ids = prompts(batch=4, length=LENGTH + 1, padding=0)["input_ids"]
    positions = torch.arange(LENGTH, device=device()).expand(4, -1)
    return ids[:, :-1], positions, ids[:, 1:]


def loss_of(model, part=slice(None)):
    ids, positions, labels = (tensor[part].contiguous() for tensor in batch())
    logits = model(input_ids=ids, position_ids=positions, use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def plain_losses(model, loss_of=loss_of):
    optimizer, losses = torch.optim.AdamW(model.to(device()).parameters(), **ADAM), []
    for _ in range(STEPS):
        losses.append(loss_of(model))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


def start(model, stage, zero=None, mpu=None, **config):
    gc.freeze()  # DeepSpeed collects often, and each pass would walk all that is imported
    config |= {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "optimizer": {"type": "AdamW", "params": dict(ADAM)},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 50_000} | (zero or {}),
    }
    return deepspeed.initialize(model=model.train(), config=config, mpu=mpu)[0]


def train(engine, part=slice(RANK, None, 2), loss_of=loss_of, after_step=lambda: None, weight=1):
    losses = []
    for _ in range(STEPS):
        losses.append(loss_of(engine, part))
        engine.backward(losses[-1] * weight)
        engine.step()
        after_step()
    mean = torch.stack(losses).detach() / 2
    deepspeed.comm.all_reduce(mean)
    return mean.tolist()


def outcome(losses, kind="llama", **evidence):
    return {"losses": losses, "plain": plain_losses(tiny_model(kind)), **evidence}


def share(engine, kind):
    return sum(p.numel() for p in engine.parameters()) / tiny_model(kind).num_parameters()


def auto_tp():
    engine = start(tiny_model("llama"), 1, tensor_parallel={"autotp_size": 2})
    return outcome(train(engine, slice(None)), in_use=share(engine, "llama") < 0.75)


def auto_ep():
    experts = {"enabled": True, "autoep_size": 2, "preset_model": "mixtral"}
    engine = start(tiny_model("mixtral"), 2, expert_parallel=experts)
    return outcome(train(engine), "mixtral", in_use=share(engine, "mixtral") < 0.75)


def ulysses():
    result, model = outcome(None), tiny_model("llama")
    mpu = UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", 2, micro_batch_size=4)
    engine = start(model, 3, mpu=mpu, sequence_parallel_size=2)
    half = slice(RANK * LENGTH // 2, (RANK + 1) * LENGTH // 2)
    # DeepSpeed adds up the gradients of a sequence's parts, where it averages those of batches.
    losses = train(engine, (slice(None), half), weight=0.5)
    return result | {"losses": losses, "in_use": engine.sequence_parallel_size == 2}


def zenflow():
    selection = {"topk_ratio": 0.5, "select_strategy": "step", "select_interval": 2}
    zero = {"offload_optimizer": {"device": "cpu"}, "zenflow": selection | {"update_interval": 2}}
    engine = start(tiny_model("llama"), 2, zero, bf16={"enabled": True})
    return outcome(train(engine), in_use="ZenFlow" in type(engine.optimizer).__name__)


def autocast():
    model, dtypes = tiny_model("llama"), set()
    model.lm_head.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    engine = start(model, 2, torch_autocast={"enabled": True, "dtype": "bfloat16"})
    return outcome(train(engine), in_use=dtypes == {torch.bfloat16})


def offload_states():
    engine, places = start(tiny_model("llama"), 3), set()

    def there_and_back():
        engine.offload_states()
        places.update(p.device.type for p in engine.optimizer.fp32_partitioned_groups_flat)
        engine.reload_states()

    return outcome(train(engine, after_step=there_and_back), in_use=places == {"cpu"})


def profiler_and_monitor():
    profiler = {"enabled": True, "profile_step": 1, "output_file": "flops.txt"}
    monitor = {"enabled": True, "output_path": "monitor"}
    losses = train(start(tiny_model("llama"), 1, flops_profiler=profiler, csv_monitor=monitor))
    logged = next(Path("monitor").rglob("*train_loss.csv")).read_text().splitlines()
    profiled = "fwd MACs per GPU" in Path("flops.txt").read_text()
    return outcome(losses, in_use=profiled and len(logged) == 1 + STEPS)


def transformer_layer():
    def make():
        torch.manual_seed(0)
        config = deepspeed.DeepSpeedTransformerConfig(2, 16, 24, 2, 0.0, 0.0, 1, 0.3)
        return deepspeed.DeepSpeedTransformerLayer(config)

    def loss_of(model, part=slice(None)):
        x = torch.randn(4, 5, 16, generator=torch.Generator().manual_seed(0))[part].to(device())
        return model(x, x.new_zeros(len(x), 1, 1, 5)).square().mean()

    engine = start(make(), 3, {"stage3_param_persistence_threshold": 0})
    losses = train(engine, loss_of=loss_of)
    partitioned = engine.module.inter_w.numel() == 0
    return {"losses": losses, "plain": plain_losses(make(), loss_of), "in_use": partitioned}


start_distributed()
# Ulysses is last, since it changes attention for every model in the process.
SCENARIOS = [
    *(transformer_layer, autocast, offload_states, profiler_and_monitor, zenflow),
    *(auto_ep, auto_tp, ulysses),
]
# DeepSpeed keeps each job's process groups in this module's globals.
run_scenarios({each.__name__: patch.dict(vars(groups))(each) for each in SCENARIOS})
