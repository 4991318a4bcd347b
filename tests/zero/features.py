"""What scripts do around a step. Each scenario returns what it saw, with each step."""

import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import deepspeed.comm as dist
import torch
from deepspeed import utils
from deepspeed.checkpoint import ds_to_universal
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum as State

from ds_xpu.zero.route import route_of
from tests.zero import toy
from tests.zero.record import compare, error, errors, snapshot

FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
WRAPPERS = {
    "ZeRO-2": toy.config(2, "bf16"),
    "ZeRO-3": toy.config(3, "fp16"),
    "BF16_Optimizer": toy.config(1, "bf16", **FP32_SUMS),
    "FP16_Optimizer": toy.config(0, "bf16"),
    "FP16_UnfusedOptimizer": toy.config(0, "bf16", "Lion"),
}
# As Trainer makes it, when the config names no optimizer.
TORCH_ADAMW = toy.config(2, "bf16", params={"torch_adam": True, "fused": True})
STEPS = [partial(toy.train, step=step) for step in range(3)]


def debugging_api(config):
    """Reads and writes gradients, masters and moments between the calls."""
    seen = {False: [], True: []}

    def start(fused):
        engine = toy.start(config, fused, two_groups=False)
        engine.seen = seen[fused]
        return engine

    def step(engine, number):
        # DeepSpeed cannot set a padded ZeRO-3 parameter whole.
        param = engine.module.long
        whole = engine.zero_optimization_stage() < 3
        toy.backward(engine, toy.gradients(toy.SHAPES, number))
        engine.seen.append(grad := utils.safe_get_full_grad(param).clone())
        if whole:
            utils.safe_set_full_grad(param, 3 * grad)
        else:
            utils.safe_set_local_grad(param, 3 * utils.safe_get_local_grad(param))
        engine.step()
        engine.seen.append(utils.safe_get_full_fp32_param(param))
        engine.seen.append(moment := utils.safe_get_full_optimizer_state(param, "exp_avg"))
        if whole:
            utils.safe_set_full_optimizer_state(param, -moment, "exp_avg")
        else:
            utils.safe_set_local_optimizer_state(
                param, -utils.safe_get_local_optimizer_state(param, "exp_avg"), "exp_avg"
            )

    result = compare(start, [partial(step, number=number) for number in range(3)])
    ours, theirs = ([each.cpu() for each in seen[fused]] for fused in (True, False))
    return result | {"seen": len(ours), "seen error": error(ours, theirs)}


def hooks(config, replace_step=False):
    """One hook changes the gradients and the other the masters. Both must take effect."""
    seen = {False: [], True: []}

    def params(optimizer):
        return [param for group in optimizer.param_groups for param in group["params"]]

    def start(fused):
        engine = toy.start(config, fused)
        optimizer = engine.basic_optimizer

        def before(*_):
            seen[fused].append(["before", len(params(optimizer))])
            for param in params(optimizer):
                param.grad.clamp_(-0.01, 0.01)

        def after(*_):
            seen[fused].append(["after", len(params(optimizer))])
            for param in params(optimizer):
                param.data.clamp_(-1, 1)

        if replace_step:
            inner = optimizer.step
            optimizer.step = lambda: (before(), inner(), after())
        else:
            optimizer.register_step_pre_hook(before)
            optimizer.register_step_post_hook(after)
        return engine

    return compare(start, STEPS) | {"calls": [seen[True], seen[False]]}


def gradient_hook():
    """A script's own hook finds each micro-batch's gradient."""
    seen = {False: [], True: []}

    def start(fused):
        engine = toy.start(toy.config(2, "bf16", gradient_accumulation_steps=2), fused)
        note = seen[fused].append
        engine.module.wide.register_post_accumulate_grad_hook(lambda p: note(p.grad.sum().item()))
        return engine

    return compare(start, STEPS) | {"calls": [seen[True], seen[False]]}


class _Twins(toy.Toy):
    """Autograd gives both weights the same memory for their gradients."""

    def forward(self, gradients):
        return ((self.left.view(-1) + self.right.view(-1)) * gradients["left"]).sum()


def gradients_in_one_place():
    config = toy.config(2, "fp32", gradient_accumulation_steps=2)
    shapes = {"left": (8,), "right": (8,)}
    return compare(partial(_start_anew, config, partial(_Twins, shapes)), STEPS)


def _start_anew(config, make_model, fused):
    return toy.start(config, fused, model=make_model(), two_groups=False)


def step_replaced_midway():
    """torch's own step goes on from the state that the fused one left."""

    def replace_and_train(engine):
        inner = engine.basic_optimizer.step
        engine.basic_optimizer.step = lambda: inner()
        toy.train(engine, 3)

    return compare(partial(toy.start, TORCH_ADAMW), [*STEPS, replace_and_train])


def torch_scheduler():
    def start(fused):
        decay = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
        return toy.start(WRAPPERS["ZeRO-2"], fused, lr_scheduler=decay)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = compare(start, STEPS)
    return result | {"warnings": [str(w.message) for w in caught if "scheduler" in str(w.message)]}


def moved_parameter(config):
    def start(fused):
        engine = toy.start(config, fused)
        engine.module.long.data = engine.module.long.data.clone()
        return engine

    return compare(start, STEPS)


def timers(config):
    engine = toy.start(config | {"wall_clock_breakdown": True})
    logged = set()
    log = engine.timers.log
    engine.timers.log = lambda names, **options: (logged.update(names), log(names, **options))
    for step, event in enumerate((1.0, float("inf"), 1.0)):
        toy.train(engine, step, event)
    running = [name for name, timer in engine.timers.get_timers().items() if timer.started_]
    return {"logged": sorted(logged & engine.timers.get_timers().keys()), "running": running}


def offload_states(config):
    def step(engine, number, include):
        toy.train(engine, number)
        engine.offload_states(include=include)
        engine.reload_states()

    kinds = (None, [State.hp_params], [State.lp_params], [State.optim_states], [State.lp_grads])
    steps = [partial(step, number=number, include=kind) for number, kind in enumerate(kinds)]
    # DeepSpeed cannot move a frozen ZeRO-3 parameter.
    shapes = {name: toy.SHAPES[name] for name in toy.TRAINED}
    return compare(lambda fused: toy.start(config, fused, model=toy.Toy(shapes)), steps)


def repeats(config):
    def run():
        engine = toy.start(config)
        for step in STEPS:
            step(engine)
        return snapshot(engine)

    first, second = run(), run()
    return {"errors": errors(first, second), "norms": [first["norm"], second["norm"]]}


def save(engine, folder, universal):
    engine.save_checkpoint(folder, "saved")
    dist.barrier()
    if universal and dist.get_rank() == 0:
        _convert(Path(folder, "saved"), Path(folder, "saved_universal"))
    dist.barrier()


def _convert(source, target):
    paths = {"input_folder": str(source), "output_folder": str(target)}
    workers = {"num_extract_workers": 1, "num_merge_workers": 1}
    flags = {"keep_temp_folder": False, "strict": True, "inject_missing_state": True}
    ds_to_universal.main(SimpleNamespace(**paths, **workers, **flags))


def resume(config, fused, folder, universal, **options):
    engine = toy.start(config | {"checkpoint": {"load_universal": universal}}, fused, **options)
    engine.load_checkpoint(folder, "saved_universal" if universal else "saved")
    return engine


def checkpoints(config, name, universal=False):
    """Each step resumes what the other saved, and must end where an unbroken run does."""
    # DeepSpeed's universal checkpoints give every ZeRO-3 group the first one's settings.
    options = {"two_groups": not universal}
    found = {}
    for saver in (False, True):
        folder = f"{name} {saver} {universal}"
        unbroken = toy.start(config, saver, **options)
        for step in STEPS[:2]:
            step(unbroken)
        save(unbroken, folder, universal)
        resumed = resume(config, not saver, folder, universal, **options)
        for engine in (unbroken, resumed):
            STEPS[2](engine)
        ours, theirs = snapshot(resumed), snapshot(unbroken)
        found[f"saved by fused: {saver}"] = {
            "errors": errors(ours, theirs),
            **{key: [ours[key], theirs[key]] for key in ("norm", "facts")},
        }
    return {"steps": list(found.values())}


def log_lines():
    class Mine(deepspeed.ops.adam.FusedAdam):
        pass

    fp16_autocast = {"torch_autocast": {"enabled": True, "dtype": "float16"}}
    untested = {"optimizer": None, "zero_allow_untested_optimizer": True}
    nadam, amsgrad = torch.optim.NAdam, {"torch_adam": True, "amsgrad": True}
    starts = {
        "fused": partial(toy.start, toy.config(2, "bf16")),
        "switched off": partial(toy.start, toy.config(2, "bf16"), fused=False),
        "Muon": partial(toy.start, toy.config(2, "bf16", "Muon"), two_groups=False),
        "torch's NAdam": partial(toy.start, toy.config(3, "bf16", **untested), client=nadam),
        "amsgrad": partial(toy.start, toy.config(2, "bf16", params=amsgrad)),
        "subclass": partial(toy.start, toy.config(0, "bf16", None), client=Mine),
        "fp16 autocast": partial(toy.start, toy.config(2, "fp32", **fp16_autocast)),
        "no wrapper": partial(toy.start, toy.config(0, "fp32")),
    }
    found = {}
    for name, start in starts.items():
        engine = start()
        with toy.choosing(name != "switched off"):
            found[name] = {
                "lines": engine.logged,
                "from the config": route_of(engine._config, 2).why_stock_step,
            }
    return found


def _each(name, function, *wrappers):
    return {f"{name}, {each}": partial(function, WRAPPERS[each]) for each in wrappers or WRAPPERS}


_PARTITIONED = ("ZeRO-2", "ZeRO-3", "BF16_Optimizer")
SCENARIOS = {
    **_each("debugging API", debugging_api, *_PARTITIONED),
    **_each("hooks", hooks),
    **_each("replaced step", partial(hooks, replace_step=True), "ZeRO-2"),
    "step replaced midway": step_replaced_midway,
    "gradient hook": gradient_hook,
    "gradients in one place": gradients_in_one_place,
    "torch's scheduler": torch_scheduler,
    **_each("moved parameter", moved_parameter, "ZeRO-2", "FP16_Optimizer"),
    **_each("timers", timers, "ZeRO-2", "ZeRO-3", "FP16_Optimizer"),
    **_each("offload_states", offload_states, "ZeRO-2", "ZeRO-3"),
    **_each("repeats", repeats, "ZeRO-2", "ZeRO-3"),
    **{f"checkpoints, {name}": partial(checkpoints, c, name) for name, c in WRAPPERS.items()},
    **{
        f"universal checkpoints, {name}": partial(checkpoints, WRAPPERS[name], name, universal=True)
        for name in _PARTITIONED
    },
    "checkpoints, torch's AdamW": partial(checkpoints, TORCH_ADAMW, "torch"),
    "universal checkpoints, torch's AdamW": partial(checkpoints, TORCH_ADAMW, "torch", True),
    "log lines": log_lines,
}
