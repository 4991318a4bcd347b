"""Runs each of `cases` with the stock step and with the fused one."""

from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import patch

import deepspeed
import deepspeed.comm as dist
import torch
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from deepspeed.utils import groups

from tests.training.matrix.training import start_engine, train_step
from tests.zero import cases, toy
from tests.zero.record import compare

_SLICED = ("wide", "end")


def _start(options, fused, model=None, **more):
    options = dict(options)
    shapes, client = options.pop("shapes", toy.SHAPES), options.pop("client", None)
    model = model or toy.Toy(shapes)
    return toy.start(toy.config(**options), fused, client, model, len(shapes) > 2, **more)


def _steps(train):
    return [partial(train, step=step, event=event) for step, event in enumerate(cases.EVENTS)]


def _norm(tensors):
    return float(torch.cat([tensor.flatten() for tensor in tensors]).norm())


def compare_toy(options):
    return compare(partial(_start, options), _steps(toy.train))


@cache
def _all_ranks_one_model():
    ranks = range(dist.get_world_size())
    alone = [dist.new_group([rank]) for rank in ranks][dist.get_rank()]
    together = dist.new_group(list(ranks))
    return SimpleNamespace(
        get_model_parallel_group=lambda: together,
        get_model_parallel_rank=dist.get_rank,
        get_model_parallel_world_size=dist.get_world_size,
        get_data_parallel_group=lambda: alone,
        get_data_parallel_rank=lambda: 0,
        get_data_parallel_world_size=lambda: 1,
    )


def start_tensor_parallel(options, fused, shapes=toy.SHAPES):
    model = toy.Toy(shapes)
    for name in _SLICED:
        getattr(model, name).tensor_model_parallel = True
    return _start(options, fused, model, mpu=_all_ranks_one_model())


def train_tensor_parallel(engine, step, event=1.0):
    """A bad value goes to a copy, whose gradient is left out of the norm."""
    bad = not 0 < event < float("inf")
    size = 1.0 if bad else event
    own = toy.gradients(engine.module.shapes, step, size)
    values = toy.gradients(toy.SHAPES, step, size, rank=0) | {name: own[name] for name in _SLICED}
    if bad and dist.get_rank() == 1:
        values["long"][0] = event
    toy.backward(engine, values)
    engine.step()


def compare_tensor_parallel(options):
    result = compare(partial(start_tensor_parallel, options), _steps(train_tensor_parallel))
    ranks = [toy.gradients(toy.SHAPES, 0, rank=rank) for rank in range(dist.get_world_size())]
    slices = [values[name] for values in ranks[1:] for name in _SLICED]
    return result | {"first norm": _norm([*ranks[0].values(), *slices])}


def compare_sequence_parallel(options):
    if parallel_state_sp._SEQUENCE_PARALLEL_GROUP is None:
        parallel_state_sp.initialize_sequence_parallel(dist.get_world_size())
    result = compare(partial(_start, options, mpu=parallel_state_sp), _steps(toy.train))
    ranks = [toy.gradients(toy.SHAPES, 0, rank=rank) for rank in range(dist.get_world_size())]
    return result | {"first norm": _norm(sum(each[name] for each in ranks) for name in ranks[0])}


def compare_sliced_by_deepspeed(options):
    from tests.features.models import prompts, tiny_model  # Transformers is slow to import

    options, shares = dict(options), []
    kind = options.pop("model")
    replica = 0 if "tensor_parallel" in options else dist.get_rank()

    def start(fused):
        with toy.choosing(fused):
            model = tiny_model(kind).train()
            engine = deepspeed.initialize(model=model, config=toy.config(**options))[0]
        held = sum(getattr(each, "ds_numel", each.numel()) for each in engine.parameters())
        shares.append(held / tiny_model(kind).num_parameters())
        return engine

    def train(engine, step):
        tokens = prompts(2 * step + replica, padding=0)["input_ids"]
        engine.backward(engine(tokens, labels=tokens, use_cache=False).loss)
        engine.step()

    with patch.dict(vars(groups)):  # where DeepSpeed keeps each job's process groups
        result = compare(start, [partial(train, step=step) for step in range(2)])
    return result | {"share of the model": shares[-1]}


def compare_model(case):
    def start(fused):
        with toy.choosing(fused):
            return start_engine(case, case.config(None))

    return compare(start, [partial(train_step, case=case, step=step) for step in range(4)])


SCENARIOS = {
    **{name: partial(compare_toy, o) for name, o in (cases.TOYS | cases.OFFLOADED).items()},
    **{name: partial(compare_tensor_parallel, o) for name, o in cases.TENSOR_PARALLEL.items()},
    **{name: partial(compare_sequence_parallel, o) for name, o in cases.SEQUENCE_PARALLEL.items()},
    **{n: partial(compare_sliced_by_deepspeed, o) for n, o in cases.SLICED_BY_DEEPSPEED.items()},
    **{f"model: {case.name}": partial(compare_model, case) for case in cases.MODELS},
}
