"""Trace a model, and estimate each way to train it."""

import gc
from collections.abc import Iterator
from typing import Any

from ds_xpu.commands.child import Facts
from ds_xpu.commands.findings import UsageError
from ds_xpu.planner.config.job import Job
from ds_xpu.planner.memory import open_model
from ds_xpu.planner.plan.choices import Request


def run(job: dict[str, Any], micro_batch: int | None, accumulation: int) -> Iterator[Facts]:
    gc.disable()  # it would sweep the imports and timelines again and again, and find no garbage
    wanted = Job.from_json(job)
    assert wanted.model and wanted.device
    try:
        yield {"step": "reading the model's config"}
        model = open_model(wanted.model)
        from ds_xpu.planner.plan.answer import answer

        yield {"step": "tracing the model"}
        length = wanted.seq_len or model.usual_length
        batch = micro_batch or 1, accumulation
        request = Request(wanted, wanted.device, length, *batch, may_merge=micro_batch is None)
        yield answer(request, model)
    except UsageError as error:
        yield {"refusal": str(error)}
