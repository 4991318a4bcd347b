"""The arguments of `ds_xpu_report plan`, and its report."""

import json
import math
import os
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rich.text import Text

from ds_xpu.commands.arguments import Command, whole_number
from ds_xpu.commands.children import Probe, run_probe
from ds_xpu.commands.findings import Check, Report, UsageError
from ds_xpu.planner import probes
from ds_xpu.planner.config import ON_A_HOST_DEVICE
from ds_xpu.planner.config.job import Job, add_job_arguments, job_of, on_this_machine
from ds_xpu.planner.plan import chart, launch, trl

_USUAL_NAME = "ds_config.json"


def _add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, folder or config.json")
    add_job_arguments(parser)
    add("--micro-batch", type=whole_number, help="sequences on each device (default 1, or merged)")
    add("--accumulation", type=whole_number, default=1, help="micro batches in a step (default 1)")
    add("--link", type=_rate, metavar="GB/S", help="the rate of collectives between the cards")
    add("--data", help="a file, a folder or a Hub name: print a `trl sft` command for it")
    add("--output", metavar="FILE", help="write the config here, instead of printing it")


def _rate(text: str) -> float:
    with suppress(ValueError):
        if 0 < (rate := float(text.lower().removesuffix("gb/s"))) < math.inf:
            return rate
    raise ArgumentTypeError(f"{text!r} is not a number of GB/s above 0")


def _run(arguments: Namespace) -> Report:
    output = _check_output(arguments.output, arguments.model) if arguments.output else None
    job, found = on_this_machine(job_of(arguments), arguments.timeout)
    if not job.device:
        raise UsageError("torch sees no Intel GPU here, so name one, as in --device b580")
    if job.data:
        trl.check(job)
    rates = job.device.rates._replace(link=arguments.link or job.device.rates.link)
    job = replace(job, device=job.device._replace(rates=rates))
    job = replace(job, gpus=job.gpus or (found or 1) * (job.nodes or 1))
    batch = {"micro_batch": arguments.micro_batch, "accumulation": arguments.accumulation}
    probe = Probe("plan", {"job": asdict(job), **batch}, ON_A_HOST_DEVICE, probes.__name__)
    outcome = run_probe(probe, arguments.timeout)
    if "refusal" in outcome.facts:
        raise UsageError(outcome.facts["refusal"])
    if outcome.problem:
        advice = "Allow it longer with --timeout, or run ds_xpu_report to check the install."
        return Report([Check("plan.model", "fail", outcome.problem, advice)], "")
    if output and outcome.facts["config"]:
        _write(output, outcome.facts["config"])
    return _report(outcome.facts, job, arguments.output)


def _report(facts: dict[str, Any], job: Job, path: str | None) -> Report:
    assert job.device
    checks = [Check(**check) for check in facts.pop("checks")]
    shown = [choice for choice in facts["choices"] if choice.pop("shown")]
    drawings = chart.draw(shown, job.device.memory)
    fields = facts | {"device_bytes": job.device.memory, "gpus": job.gpus}
    del fields["checkpointing_option"]
    fields |= dict.fromkeys(["peak_bytes", "host_bytes", "command", "trainer_arguments"])
    best = next((choice for choice in shown if choice["chosen"]), None)
    if best is None:
        return Report(checks, "", [], fields, drawings)

    trainer = launch.trainer_arguments(best, facts, path or _USUAL_NAME)
    words = [*launch.launcher(job), "train.py", *trainer]
    if job.data:
        words = trl.command(job, best, facts, path)
    fields |= {key: best[key] for key in ("peak_bytes", "host_bytes")}
    fields |= {"command": shlex.join(words), "trainer_arguments": trainer}
    saved = f"Wrote {path}.\n" if path else ""
    if not job.data:
        saved = (
            saved or f"Save this as {_USUAL_NAME}, or use --output:\n{_as_text(facts['config'])}\n"
        )
        notes = "".join(f"\n- {note}" for note in launch.assumptions(best, facts["seq_len"]))
        saved += f"The plan takes for granted:{notes}\n\n"
    heading = "Run it:" if job.data else "Run it, with your script for train.py:"
    drawings.append(Text.assemble(f"{saved}{heading}\n ", (_in_lines(words), "cyan")))
    return Report(checks, f"Train with {best['name']}.", [], fields, drawings)


def _in_lines(words: list[str]) -> str:
    """An option to a line, since a line that the terminal wrapped would spoil the paste."""
    starts_a_line = [word.startswith("--") and "=" not in word for word in words]
    pairs = zip(words, starts_a_line, strict=True)
    return "".join((" \\\n    " if new else " ") + shlex.quote(word) for word, new in pairs)


def _check_output(name: str, model: str) -> Path:
    """Before the work starts, and through any link."""
    path, source = (Path(os.path.realpath(os.path.expanduser(each))) for each in (name, model))
    if not os.path.isdir(path.parent) or (os.path.exists(path) and not os.path.isfile(path)):
        raise UsageError(f"--output must name a file in a folder that exists, and {name} does not")
    if path in (source, Path(os.path.realpath(f"{source}/config.json"))):
        raise UsageError(f"--output would overwrite the model's own {name}")
    return path


def _write(path: Path, config: dict[str, Any]) -> None:
    unfinished = path.with_name(f".ds_xpu-{os.getpid()}.part")
    try:
        unfinished.write_text(f"{_as_text(config)}\n")
        unfinished.replace(path)
    except OSError as error:
        with suppress(OSError):
            unfinished.unlink()
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def _as_text(config: dict[str, Any]) -> str:
    return json.dumps(config, indent=2)


COMMAND = Command("plan", "find the fastest config that fits a model", _add_arguments, _run)
