"""bf16 masters and 8-bit moments under DeepSpeed."""

from functools import partial
from pathlib import Path

import deepspeed
import deepspeed.comm as dist
import torch
from deepspeed import utils
from deepspeed.ops.adam import FusedAdam
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum as State
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from ds_xpu.runtime.kernels import launch_counts
from tests.training.matrix.cases import Case
from tests.training.matrix.training import start_engine
from tests.zero import features, sameness, toy
from tests.zero.record import errors, masters, snapshot

MOMENTS = ("exp_avg", "exp_avg_sq")
LR, LEARNING_STEPS = 2e-4, 20
# Sizes that 1, 2 and 3 ranks divide, since DeepSpeed cannot set a padded ZeRO-3 parameter whole.
EVEN = {"first": (6,), "middle": (30, 41), "last": (600,)}


def _gathered(engine, name):
    param = getattr(engine.module, name)
    whole = utils.safe_get_full_fp32_param(param)
    return (param.detach() if whole is None else whole).float().cpu().clone()


def _copies(engine, param):
    tensors = (getattr(param, "ds_tensor", param), masters(engine)[0])
    return len({tensor.untyped_storage().data_ptr() for tensor in tensors})


def progress(stage, optimizer, fused=True):
    """The share of its due that a weight moves, by updates far under bf16's resolution."""
    params = {"lr": LR, "weight_decay": 0.0} | ({} if optimizer == "Lion" else {"eps": 1e-8})
    config = toy.config(stage, "bf16", optimizer, bf16=toy.BF16_MASTERS, params=params)
    model = toy.Toy({"weight": (30_000,)})
    torch.nn.init.constant_(model.weight, 1.5)
    engine = toy.start(config, fused, model=model, two_groups=False)
    for _ in range(LEARNING_STEPS):
        toy.backward(engine, {"weight": torch.ones(1)})
        engine.step()
    return {
        "share": float(1.5 - _gathered(engine, "weight").mean()) / (LR * LEARNING_STEPS),
        "copies": _copies(engine, model.weight),
        "lines": engine.logged,
    }


def nearest_warns_once():
    return [progress(2, "AdamW", fused=False) for _ in range(2)]


def exact_resume(config, name, client=None):
    fused = "stock step" not in name
    unbroken = toy.start(config, fused, client)
    launches = launch_counts()
    for step in features.STEPS[:2]:
        step(unbroken)
    features.save(unbroken, name, universal=False)
    saved = {key: _gathered(unbroken, key) for key in toy.TRAINED}
    resumed = features.resume(config, fused, name, False, client=client)
    for engine in (unbroken, resumed):
        features.STEPS[2](engine)
    result = {
        "errors": errors(snapshot(resumed), snapshot(unbroken)),
        "kernels": launch_counts() - launches,
        "optimizer": type(resumed.basic_optimizer).__name__,
        "master": str(masters(resumed)[0].dtype),
    }
    if config["zero_optimization"]["stage"]:
        merged = get_fp32_state_dict_from_zero_checkpoint(name, "saved")
        result["merged"] = all(torch.equal(merged[key].float(), saved[key]) for key in saved)
    return result


def saved_master_is_a_partition():
    engine = toy.start(toy.config(2, "bf16", bf16=toy.BF16_MASTERS))
    saved = engine.optimizer.state_dict()["single_partition_of_fp32_groups"][0]
    return [saved.untyped_storage().nbytes(), masters(engine)[0].nbytes]


def setting_a_master_sets_every_replica():
    engine = toy.start(toy.config(2, "bf16", bf16=toy.BF16_MASTERS))
    param = engine.module.long
    utils.safe_set_full_fp32_param(param, torch.full(param.shape, 0.5, device=engine.device))
    return param.unique().tolist()


def offload_states(config):
    """Moving states away and back changes nothing, and the master is the weight again."""
    moved, still = toy.start(config), toy.start(config)
    kinds = (None, [State.hp_params], [State.lp_params], [State.optim_states], None)
    for step, kind in enumerate(kinds):
        for engine in (moved, still):
            toy.train(engine, step)
        moved.offload_states(include=kind)
        moved.reload_states()
    return {
        "errors": errors(snapshot(moved), snapshot(still)),
        "copies": _copies(moved, moved.module.wide),
        "moment": _distance(_moments(moved, "long"), _moments(still, "long")),
    }


def _moments(engine, name):
    param = getattr(engine.module, name)
    return [utils.safe_get_full_optimizer_state(param, key).float().cpu() for key in MOMENTS]


def _distance(ours, theirs):
    return max(float((a - b).norm() / b.norm()) for a, b in zip(ours, theirs, strict=True))


def _trained(config, **options):
    engine = toy.start(config, model=toy.Toy(EVEN), two_groups=False, **options)
    for step in features.STEPS:
        step(engine)
    return engine


def _with_type(config, kind):
    return config | {"optimizer": config["optimizer"] | {"type": kind}}


def values_not_codes(config):
    small, plain = _trained(config), _trained(_with_type(config, "AdamW"))
    first = _moments(small, "middle")
    found = {"from AdamW's": _distance(first, _moments(plain, "middle"))}
    neighbour, param = _moments(small, "last"), small.module.middle
    wanted = [-first[0], 2 * first[1]]
    for key, value in zip(MOMENTS, wanted, strict=True):
        utils.safe_set_full_optimizer_state(param, value.to(small.device), key)
    found["from what was set"] = _distance(_moments(small, "middle"), wanted)
    found["neighbour"] = _distance(_moments(small, "last"), neighbour)
    if small.zero_optimization_stage() == 3:
        local = utils.safe_get_local_optimizer_state(param, "exp_avg")
        utils.safe_set_local_optimizer_state(param, -local, "exp_avg")
        found["locally set"] = _distance(_moments(small, "middle")[:1], first[:1])
    return found


def conversions(config, name):
    """Between AdamW8bit and the config's AdamW, by ordinary and universal checkpoints."""
    kinds = {kind: _with_type(config, kind) for kind in ("AdamW8bit", "AdamW")}
    found = {}
    for saver, saver_config in kinds.items():
        engine, folder = _trained(saver_config), f"{name} {saver}"
        features.save(engine, folder, universal=True)
        moments, weight = _moments(engine, "middle"), _gathered(engine, "middle")
        for loader, universal in (("AdamW8bit", True), ("AdamW", True), (None, False)):
            loader = loader or next(kind for kind in kinds if kind != saver)
            options = {"model": toy.Toy(EVEN), "two_groups": False}
            resumed = features.resume(kinds[loader], True, folder, universal, **options)
            states = list(resumed.basic_optimizer.state.values())
            outcome = {
                "moments": _distance(_moments(resumed, "middle"), moments),
                "same weight": torch.equal(_gathered(resumed, "middle"), weight),
                "holds values": any("exp_avg" in state for state in states),
            }
            toy.train(resumed, 3)
            outcome["steps"] = sorted({int(state["step"]) for state in states})
            found[f"{saver} to {loader}{', universal' if universal else ''}"] = outcome
    return found


def _refusal(start):
    try:
        start()
    except (ValueError, RuntimeError) as error:
        return str(error)
    return "accepted"


def refusals():
    def start(client=None, **options):
        return partial(toy.start, toy.config(dtype="bf16", **options), client=client)

    nvme = {"offload_optimizer": {"device": "nvme", "nvme_path": str(Path("nvme").absolute())}}
    partly = {"offload_optimizer": {"device": "cpu", "ratio": 0.5}}
    named = {"optimizer": "AdamW8bit"}
    starts = {
        "nvme": start(stage=3, zero=nvme, **named),
        "partly": start(stage=3, zero=partly, **named),
        "client, partly": start(
            "AdamW8bit", stage=3, optimizer=None, zero=partly, zero_force_ds_cpu_optimizer=False
        ),
        "elastic": start(stage=2, zero={"elastic_checkpoint": True}, **named),
        "unknown key": start(stage=2, params={"torch_adam": True}, **named),
    }
    return {name: _refusal(start) for name, start in starts.items()}


def rounding_refusals():
    """Every job in which the stock step would round bf16 masters to nearest."""

    class Mine(FusedAdam):
        pass

    def start(client=None, stage=2, optimizer="AdamW", **options):
        config = toy.config(stage, "bf16", optimizer, bf16=toy.BF16_MASTERS, **options)
        return partial(toy.start, config | {"zero_allow_untested_optimizer": True}, client=client)

    engine = start()()
    inner, before = engine.basic_optimizer.step, snapshot(engine)
    engine.basic_optimizer.step = lambda: inner()
    starts = {
        "subclass": start(Mine, optimizer=None),
        "amsgrad": start(params={"torch_adam": True, "amsgrad": True}),
        "offload": start(
            stage=3, zero={"offload_param": {"device": "cpu"}, "reduce_scatter": False}
        ),
        "wrapped step": partial(toy.train, engine, 0),
    }
    found = {name: _refusal(each) for name, each in starts.items()}
    return {"refusals": found, "changed": errors(snapshot(engine), before)}


def fp32_adapters():
    """PEFT keeps adapters in fp32 on a bf16 base, and ZeRO-3 gives them bf16 masters."""
    config = toy.config(
        3, "bf16", bf16=toy.BF16_MASTERS, params={"lr": LR, "weight_decay": 0.0, "eps": 1e-8}
    )
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = torch.nn.Linear(8, 8)
    model.adapter = torch.nn.Parameter(torch.full([30_000], 1.5, device=model.weight.device))
    model.forward = lambda x: model.adapter.sum() + model.weight.sum()
    engine = toy.start(config, model=model, two_groups=False)
    for _ in range(LEARNING_STEPS):
        engine.backward(engine(None))
        engine.step()
    moved = 1.5 - float(model.adapter.ds_tensor.mean())
    return {"share": moved / (LR * LEARNING_STEPS), "dtype": str(model.adapter.ds_tensor.dtype)}


def shared_weights():
    """Copies of a weight on model-parallel ranks must stay equal, or the job must not start."""
    options = {"stage": 1, "dtype": "bf16", "bf16": toy.BF16_MASTERS}
    engine = sameness.start_tensor_parallel(options, True)
    for step in range(3):
        sameness.train_tensor_parallel(engine, step)
    found = {"copy": engine.module.long.tolist(), "even": engine.logged}
    uneven = toy.SHAPES | {"wide": (37 + dist.get_rank(), 5)}
    found["uneven"] = _refusal(partial(sameness.start_tensor_parallel, options, True, uneven))
    small = options | {"optimizer": "AdamW8bit"}
    found["8-bit slices"] = _refusal(partial(sameness.start_tensor_parallel, small, True))

    case = Case("Tied pipeline", 1, "bf16", model="tied pipeline")
    config = case.config(None) | {"bf16": {"enabled": True, **toy.BF16_MASTERS}}
    found["tied"] = _refusal(partial(start_engine, case, config))
    found["our AdamW, uneven"] = _refusal(
        partial(sameness.start_tensor_parallel, options | {"client": "AdamW"}, True, uneven)
    )
    found["8-bit tied"] = _refusal(partial(start_engine, case, _with_type(config, "AdamW8bit")))
    return found


_BF16 = {"bf16": toy.BF16_MASTERS}
_ONE_KEY = {"bf16": {"bf16_master_weights_and_grads": True}}
_RESUMED = {
    "bf16 masters, ZeRO-2": (toy.config(2, "bf16", **_BF16), None),
    "bf16 masters, ZeRO-3": (toy.config(3, "bf16", "Lion", **_BF16), None),
    "8 bits, ZeRO-0, fp32": (toy.config(0, "fp32", "AdamW8bit"), None),
    "8 bits, ZeRO-0, bf16": (toy.config(0, "bf16", "adamw8bit"), None),
    "8 bits, ZeRO-1, fp16": (toy.config(1, "fp16", "AdamW8bit"), None),
    "8 bits, ZeRO-2, bf16 masters": (toy.config(2, "bf16", "AdamW8bit", **_ONE_KEY), None),
    "8 bits, ZeRO-3, stock step": (toy.config(3, "bf16", "AdamW8bit"), None),
    "8 bits, ZeRO-3, bf16 masters": (toy.config(3, "bf16", None, **_BF16), "AdamW8bit"),
}
_SMALL = {
    "ZeRO-2": toy.config(2, "bf16", "AdamW8bit", **_BF16),
    "ZeRO-3": toy.config(3, "bf16", "AdamW8bit", zero={"sub_group_size": 100}),
    "BF16_Optimizer": toy.config(1, "bf16", "AdamW8bit", **features.FP32_SUMS),
}
SCENARIOS = {
    **{
        f"progress, {optimizer}, ZeRO-{stage}": partial(progress, stage, optimizer)
        for stage, optimizer in ((1, "Adam"), (2, "AdamW"), (2, "Lion"), (3, "AdamW"))
    },
    "nearest": nearest_warns_once,
    **{f"resume, {n}": partial(exact_resume, c, n, client) for n, (c, client) in _RESUMED.items()},
    "saved master": saved_master_is_a_partition,
    "set master": setting_a_master_sets_every_replica,
    "offload_states, bf16 masters": partial(offload_states, toy.config(2, "bf16", **_BF16)),
    "offload_states, 8 bits": partial(offload_states, _SMALL["ZeRO-2"]),
    **{f"values, {name}": partial(values_not_codes, config) for name, config in _SMALL.items()},
    **{f"conversions, {name}": partial(conversions, c, name) for name, c in _SMALL.items()},
    "refusals": refusals,
    "rounding refusals": rounding_refusals,
    "fp32 adapters": fp32_adapters,
    "shared weights": shared_weights,
}
