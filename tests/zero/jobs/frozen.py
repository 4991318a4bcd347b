"""LoRA on a frozen base that ZeRO-3 encodes or streams, against plain PEFT on the same weights."""

import copy
import sys
from functools import partial
from pathlib import Path

import deepspeed
import peft
import torch
import torch.distributed as dist
import transformers
from deepspeed.runtime.zero import GatheredParameters
from transformers.integrations import HfDeepSpeedConfig

from ds_xpu.runtime.kernels import launch_counts
from ds_xpu.zero.frozen import placement
from ds_xpu.zero.offload import activations
from tests.rigs.worker import run_scenarios
from tests.training.jobs.start import start_distributed
from tests.zero.frozen_cases import CASES

STEPS, LR, TOKENS, WORDS = 2, 0.5, 24, 40
SHAPES = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": WORDS}
SHAPES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": torch.bfloat16}


def saved_base(family):
    torch.manual_seed(0)
    more = {"num_local_experts": 2} if family == "mixtral" else {}
    config = transformers.AutoConfig.for_model(family, **SHAPES, **more, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(family)
    dist.barrier()
    return model


def config_of(case):
    # With these settings Adam's update grows with the gradient, and has no memory.
    adam = {"lr": LR, "betas": [0.0, 0.0], "eps": 1.0, "weight_decay": 0.0}
    zero = {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 100}
    zero["zero_quantized_nontrainable_weights"] = case.format is not None
    zero |= case.zero
    return {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": 0.0,
        "optimizer": {"type": "AdamW", "params": adam},
        "zero_optimization": zero
        | {f"offload_{each}": {"device": "cpu"} for each in case.offloads},
        "ds_xpu": case.section,
    }


def with_adapters(base, case):
    ends = ["lm_head"] if case.trains_head else None
    adapters = peft.LoraConfig(r=4, target_modules="all-linear", modules_to_save=ends)
    return peft.get_peft_model(base, adapters, autocast_adapter_dtype=case.fp32_adapters).train()


def load(case):
    options = {"dtype": torch.bfloat16}
    if case.bitsandbytes:
        nf4 = transformers.BitsAndBytesConfig(**NF4, bnb_4bit_compute_dtype=torch.bfloat16)
        options["quantization_config"] = nf4
    return transformers.AutoModelForCausalLM.from_pretrained(case.family, **options)


def start(case, adapters):
    config = config_of(case)
    partitioning = HfDeepSpeedConfig(config)  # Transformers keeps only a weak reference
    model = with_adapters(load(case), case)
    del partitioning
    with GatheredParameters(list(trained(model).values()), modifier_rank=0):
        for name, param in trained(model).items():
            param.data.copy_(adapters[name])
    if case.offloads_checkpoints:
        model.activation_checkpointing_enable(offload=True)
    return deepspeed.initialize(model=model, config=config)[0]


def trained(model):
    return {name: param for name, param in model.named_parameters() if param.requires_grad}


def whole(model):
    with GatheredParameters(list(model.parameters())):
        return {name: param.detach().cpu().clone() for name, param in model.named_parameters()}


def loss_of(model, step, rank):
    random = torch.Generator().manual_seed(9 * step + rank)
    ids = torch.randint(WORDS, (1, TOKENS), generator=random).to(model.device)
    return model(input_ids=ids, labels=ids).loss


def train(engine, steps):
    for step in steps:
        engine.backward(loss_of(engine, step, dist.get_rank()))
        engine.step()
    return whole(engine.module)


def train_plainly(model):
    masters = {name: param.detach().float().clone() for name, param in trained(model).items()}
    for step in range(STEPS):
        model.zero_grad()
        for rank in range(dist.get_world_size()):
            (loss_of(model, step, rank) / dist.get_world_size()).backward()
        for name, param in trained(model).items():
            masters[name] -= LR * param.grad / (param.grad.abs() + 1)
            param.data.copy_(masters[name])
    return {name: each.cpu() for name, each in masters.items()}


def distance(found, wanted, start=None):
    """Relative to the size of `wanted`, or to how far it is from `start`."""
    size = sum((wanted[n] - (start[n] if start else 0)).float().square().sum() for n in wanted)
    return float((sum((found[n] - wanted[n]).float().square().sum() for n in wanted) / size).sqrt())


def scenario(name, case):
    saved_base(case.family)
    plain = with_adapters(load(case), case)
    for each, param in trained(plain).items():
        if "lora_" in each:
            param.data.copy_(torch.randn(param.shape).bfloat16() / 10)
    original = {each: param.detach().cpu().clone() for each, param in plain.named_parameters()}
    adapters = {each: original.pop(each) for each in trained(plain)}

    launches, engine = launch_counts(), start(case, adapters)
    partitions = [p.ds_tensor for p in engine.parameters() if not p.requires_grad]
    decoded = {each: value for each, value in whole(engine.module).items() if each in original}
    for each in () if case.bitsandbytes else decoded:
        plain.get_parameter(each).data.copy_(decoded[each])
    after = train(engine, range(STEPS))
    engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)  # as Trainer does
    engine.save_checkpoint(name, exclude_frozen_parameters=True)
    unbroken = train(engine, [STEPS])
    engine.destroy()
    engine = start(case, adapters)
    engine.load_checkpoint(name, load_module_strict=False)
    resumed = train(engine, [STEPS])
    engine.destroy()
    same = partial(all_equal, unbroken)
    return {
        "update's error": distance(after, train_plainly(plain), adapters),
        "base's error": 0 if case.bitsandbytes else distance(decoded, original),
        "base is unchanged": case.bitsandbytes or same(decoded),
        "resumes exactly": same({each: resumed[each] for each in adapters}),
        "bytes for a weight": sum(each.nbytes for each in partitions)
        / sum(each.ds_numel for each in partitions),
        "bytes on the card": sum(each.nbytes for each in partitions if not each.is_cpu),
        "saved bytes for an adapter's weight": sum(
            path.stat().st_size for path in Path(name).rglob("*.pt")
        )
        / sum(map(torch.numel, adapters.values())),
        "kernels": sorted(launch_counts() - launches),
    }


def without_an_optimizer():
    """As Trainer evaluates. DeepSpeed's own gathering then decodes."""
    config = config_of(case := CASES["int8, streamed"])
    del config["optimizer"]
    plain, partitioning = saved_base(case.family), HfDeepSpeedConfig(config)
    engine = deepspeed.initialize(model=load(case).requires_grad_(False), config=config)[0]
    del partitioning
    with torch.no_grad():
        return [float(loss_of(each, 0, 0)) for each in (engine, plain)]


def encoded_by_deepspeed():
    """Which `zero.Init` does when its own argument asks for it."""
    config = config_of(CASES["bf16, streamed"])
    del config["zero_optimization"]["offload_param"]

    class Layer(torch.nn.Linear):
        def __init__(self):
            super().__init__(96, 64)
            self.weight = torch.nn.Parameter(values.to(device), requires_grad=False)
            self.bias = torch.nn.Parameter(torch.zeros(64))

    device = deepspeed.get_accelerator().current_device_name()
    values = torch.randn(64, 96, generator=torch.Generator().manual_seed(0)).bfloat16()
    with deepspeed.zero.Init(zero_quantized_nontrainable_weights=True, dtype=torch.bfloat16):
        layer = Layer()
    assert layer.weight.ds_tensor.dtype == torch.int8
    engine = deepspeed.initialize(model=layer, config=config)[0]
    found = engine(torch.eye(96, dtype=torch.bfloat16, device=device)).detach().cpu().T
    engine.destroy()
    return distance({"weight": found}, {"weight": values})


def all_equal(found, wanted):
    return all(torch.equal(found[name], value) for name, value in wanted.items())


start_distributed()
transformers.logging.disable_progress_bar()
activations.LEAST_BYTES = placement.LEAST_FOR_A_FILE = 1 << 10  # in scale with these models
scenarios = {name: partial(scenario, name, copy.deepcopy(case)) for name, case in CASES.items()}
scenarios["without an optimizer"] = without_an_optimizer
scenarios["encoded by DeepSpeed"] = encoded_by_deepspeed
run_scenarios({name: scenarios[name] for name in sys.argv[1:]}, checks_streams=True)
