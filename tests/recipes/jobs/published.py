"""Trains published models at ZeRO-3, releasing every block, and under DDP."""

from functools import partial

import deepspeed
import torch
import torch.distributed as dist
import transformers
from transformers.integrations import HfDeepSpeedConfig

from tests.rigs.worker import run_scenarios
from tests.training.jobs.start import start_distributed

# With these settings Adam's update grows with the gradient, so rounding is not magnified.
ADAM = {"lr": 1e-3, "betas": (0.0, 0.0), "eps": 1.0, "weight_decay": 0.0}
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 0.0,
    "optimizer": {"type": "AdamW", "params": ADAM},
    "zero_optimization": {"stage": 3, "stage3_max_reuse_distance": 0},
}


def words():
    ids = torch.randint(1000, 9000, (1, 16))
    return {"input_ids": ids, "labels": ids}


def speech():
    return {"input_features": torch.randn(1, 80, 3000), "labels": words()["labels"]}


def picture():
    return {"pixel_values": torch.randn(1, 3, 224, 224), "labels": torch.randint(1000, [1])}


MODELS = {
    "openai-community/gpt2": ("CausalLM", words),
    "google-bert/bert-base-uncased": ("MaskedLM", words),
    "google-t5/t5-small": ("Seq2SeqLM", words),
    "openai/whisper-tiny": ("SpeechSeq2Seq", speech),
    "google/vit-base-patch16-224": ("ImageClassification", picture),
}


def losses(model, batch, backward, step):
    found = []
    for seed in range(3):
        torch.manual_seed(10 * seed + dist.get_rank())
        backward(loss := model(**batch()).loss)
        step()
        found.append(loss.item())
    return found


def flat(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def compare(name, head, batch):
    """Both runs' losses, and the error of our update."""
    load = partial(getattr(transformers, f"AutoModelFor{head}").from_pretrained, name)
    model = load(dtype=torch.float32).train()
    before, optimizer = flat(model), torch.optim.AdamW(model.parameters(), **ADAM)
    optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())
    ddp = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    theirs, wanted = losses(ddp, batch, torch.Tensor.backward, optimizer.step), flat(model)

    partitioning = HfDeepSpeedConfig(CONFIG)  # Transformers keeps only a weak reference
    model = load(dtype=torch.float32).train()
    del partitioning
    engine = deepspeed.initialize(model=model, config=CONFIG)[0]
    ours = losses(engine, batch, engine.backward, engine.step)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        error = (flat(model) - wanted).norm() / (wanted - before).norm()
    engine.destroy()
    return ours, theirs, float(error)


start_distributed()
run_scenarios({name: partial(compare, name, *rest) for name, rest in MODELS.items()})
