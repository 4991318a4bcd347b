"""Trains the toy in many configs, on whichever DeepSpeed the launch has: ours, or the stock one."""

from functools import partial

from deepspeed.utils import safe_get_full_fp32_param

from tests.rigs.worker import run_scenarios
from tests.training.jobs.start import start_distributed
from tests.zero import cases, toy


def train(options):
    config = toy.config(**options | {"params": {"torch_adam": True}})
    config["fp16"]["loss_scale_window"] = 1000  # stock unscales wrongly in a step that raises it
    engine = toy.start(config)
    for step, size in enumerate((1.0, 1e-3, 1.0)):
        toy.train(engine, step, size)
    trained = [getattr(engine.module, name) for name in toy.TRAINED]
    found = {
        "masters": [safe_get_full_fp32_param(each).flatten().tolist() for each in trained],
        "wrapper": type(engine.optimizer).__module__.partition(".")[0],
    }
    engine.destroy()
    return found


start_distributed()
run_scenarios({name: partial(train, options) for name, options in cases.BESIDE_STOCK.items()})
