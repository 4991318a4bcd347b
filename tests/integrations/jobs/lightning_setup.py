"""What Lightning makes of its arguments, with two devices in sight."""

import pickle
from functools import partial

import lightning
from lightning.pytorch import strategies

import ds_xpu.lightning
from tests.rigs.worker import report


class FromStock(strategies.DDPStrategy):
    pass


class FromOurs(ds_xpu.lightning.for_xpu(strategies.DDPStrategy)):
    pass


def trainer(**options):
    return lightning.Trainer(**{"accelerator": "xpu", "logger": False} | options)


def indices(devices):
    return [
        device.index
        for device in trainer(devices=devices, strategy="ddp").strategy.parallel_devices
    ]


def outcome(function):
    try:
        return function()
    except (TypeError, ValueError) as error:
        return str(error)


def survives_pickle(strategy):
    original = trainer(strategy=strategy).strategy
    return type(pickle.loads(pickle.dumps(original))) is type(original)


DEVICES = ["auto", -1, "-1", 2, " 2 ", "1,", "1, 0", [1], 3, 10**12, [2], [0, 0], "two", -2, [0.0]]
on_cpu = trainer(accelerator="cpu", devices=2, strategy="ddp", precision="bf16-mixed")
report(
    {
        "devices": {repr(d): outcome(partial(indices, d)) for d in DEVICES},
        "own_stock_subclass": outcome(lambda: trainer(strategy=FromStock()) and "accepted"),
        "dp": outcome(lambda: lightning.Fabric(accelerator="xpu", strategy="dp") and "accepted"),
        "on_the_cpu": outcome(
            trainer(
                strategy=strategies.SingleDeviceStrategy(), devices=1
            ).strategy.setup_environment
        ),
        "for_xpu_of_fsdp": outcome(lambda: ds_xpu.lightning.for_xpu(strategies.FSDPStrategy)),
        "deepspeed_on_second": outcome(
            trainer(strategy="deepspeed", devices=[1]).strategy.setup_environment
        ),
        "pickles": [survives_pickle("ddp_spawn"), survives_pickle(FromOurs())],
        "on_cpu": [str(on_cpu.strategy.root_device), on_cpu.precision_plugin.device],
    }
)
