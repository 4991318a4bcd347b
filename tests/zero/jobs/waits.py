"""Removes each wait of ds_xpu/zero in turn, and looks for a history that then has a race."""

import itertools
import sys
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist

from ds_xpu.zero.offload import streaming
from ds_xpu.zero.wire.side_stream import SideStream
from tests.rigs.simulated_xpu import races
from tests.rigs.tools import REPO
from tests.rigs.worker import run_scenarios
from tests.training.jobs.start import start_distributed
from tests.truth.draws import PLAIN_CONFIG, PLAIN_MODEL
from tests.truth.job import Job
from tests.zero.waits import waits

OFFLOADED = {"stage": 3, "offload": "both"}
STEP, GIVE_UP = ("step",), ("failed backward", 1, "engine")
HISTORIES = [
    ({}, {"stage": 2}, [STEP, ("sum the loss",), GIVE_UP, ("edit gradient", "safe_set")]),
    ({"twice": True, "checkpoints": "reentrant"}, {"stage": 2}, [("edit gradient", "safe_set")]),
    ({"graph": ["collective"]}, {"stage": 3}, [STEP, GIVE_UP]),
    ({"one_rank": True, "sometimes": True, "tied": True}, {"stage": 3}, [STEP, STEP]),
    ({"one_rank": True, "twice": True}, {"stage": 3, "reuse distance": 10**9}, [STEP, STEP]),
    ({}, {"stage": 2, "offload": "optimizer"}, [STEP, ("reload", "whole"), GIVE_UP]),
    ({}, {"stage": 2, "offload": "optimizer"}, [("read the masters",), ("on one rank", "hook")]),
    ({}, OFFLOADED, [("freeze",), ("edit gradient", "safe_set"), ("on one rank", "hook")]),
    ({"sometimes": True}, OFFLOADED | {"accumulation": 1}, [("abandoned batch", 0, "engine")]),
    ({}, {"stage": 2, "offload": "optimizer", "bucket": 100_000}, [STEP, ("sum the loss",)]),
    ({}, OFFLOADED | {"persistence": 100_000}, [STEP]),
    ({}, {"stage": 3}, [("edit gradient", "safe_set")]),
    ({"checkpoints": "offloaded"}, {"stage": 3}, [STEP]),
    ({"unused": True}, OFFLOADED, [STEP, GIVE_UP, ("reload", "whole")]),
    (
        {"twice": True, "checkpoints": "reentrant"},
        {"stage": 3, "bucket": 100_000, "zero": {"reduce_scatter": False}},
        [STEP],
    ),
]
numbers = itertools.count()


def live(history, on_wait):
    """Returns the races of any rank. `on_wait` gets the places on the stack, and may veto."""

    def vetoable(stock):
        def wait(*args, **kwargs):
            frame, places = sys._getframe(1), set()
            while frame:
                places.add(f"{frame.f_code.co_filename.removeprefix(f'{REPO}/')}:{frame.f_lineno}")
                frame = frame.f_back
            return None if on_wait(places) else stock(*args, **kwargs)

        return wait

    model, config, events = history
    stream = torch.xpu.Stream
    with races.watching() as found, ExitStack() as undo:
        undo.enter_context(patch.object(streaming, "CHUNK", 1 << 10))
        for owner, name in (
            *((stream, "wait_stream"), (stream, "wait_event")),
            *((torch.xpu, "synchronize"), (SideStream, "join")),
        ):
            undo.enter_context(patch.object(owner, name, vetoable(getattr(owner, name))))
        Job(PLAIN_MODEL | model, PLAIN_CONFIG | config, f"saved{next(numbers)}").live(events)
    return everyones(found)


def everyones(values):
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, list(values))
    return sorted(set(itertools.chain(*by_rank)))


reached = []  # by history


def with_every_wait():
    found = []
    for history in HISTORIES:
        places = set()
        found += live(history, places.update)
        reached.append(everyones(places))
    return found


def without(place):
    """The first race that follows."""
    for history, places in zip(HISTORIES, reached, strict=True):
        if place in places and (found := live(history, lambda stack: place in stack)):
            return found[0].partition("\n")[0]


start_distributed()
places = [place for place in waits() if any(part in place for part in sys.argv[1:] or [""])]
run_scenarios({"all": with_every_wait} | {place: partial(without, place) for place in places})
