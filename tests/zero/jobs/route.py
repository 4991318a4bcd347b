"""Routes of configs and engines. With an argument, it trains at each stage instead."""

import sys
from functools import partial
from unittest.mock import patch

import deepspeed.comm as dist
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

from ds_xpu.zero import route
from tests.rigs.worker import run_scenarios
from tests.training.jobs.start import start_distributed
from tests.truth.draws import PLAIN_CONFIG, PLAIN_MODEL
from tests.truth.job import Job
from tests.zero import toy

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
REASONS = {
    "reduce_scatter": (2, {"reduce_scatter": False}),
    "elastic_checkpoint": (2, {"elastic_checkpoint": True}),
    "zenflow": (2, OFFLOAD | {"zenflow": {}}),
    "reflow": (3, OFFLOAD | {"reflow": {}}),
    "zero_hpz_partition_size": (3, {"zero_hpz_partition_size": 2}),
    "use_all_reduce_for_fetch_params": (3, {"stage3_use_all_reduce_for_fetch_params": True}),
}


def keys():
    def reason(stage, zero):
        config = DeepSpeedConfig(toy.config(stage, "bf16", zero=zero))
        return route.route_of(config, 2).why_stock_collectives

    known = list(DeepSpeedZeroConfig.model_fields)
    reasons = {key: reason(*job) for key, job in REASONS.items() if key in known}
    return {"all": known, "reasons": reasons, "plain": reason(3, OFFLOAD)}


def disagreeing():
    try:
        toy.start(toy.config(2, "bf16"), fused=dist.get_rank() == 0)
    except ValueError as error:
        return str(error)


def many_ranks():
    with patch.object(route, "MOST_RANKS_SCATTERED", 1):
        engine = toy.start(toy.config(2, "bf16"))
    return {"wrapper": type(engine.optimizer).__name__, "log": engine.logged}


def train(stage):
    """The job holds every tensor to plain torch's."""
    config = PLAIN_CONFIG | {"stage": stage, "precision": "fp32", "accumulation": 1}
    job = Job(PLAIN_MODEL | {"width": 151}, config, f"saved{stage}")
    job.live([("step",), ("reload", "into the running engine")])
    return type(job.engine.optimizer).__name__


start_distributed()
if sys.argv[1:]:
    run_scenarios({f"ZeRO-{stage}": partial(train, stage) for stage in (1, 2, 3)})
else:
    run_scenarios({"keys": keys, "disagreeing": disagreeing, "many ranks": many_ranks})
