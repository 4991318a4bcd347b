"""The arguments of `ds_xpu_report config`."""

from argparse import ArgumentParser, Namespace

from ds_xpu.report.commands import Command, add_file_argument, file_name, read_file, whole_number
from ds_xpu.report.config import check_config
from ds_xpu.report.config.job import DEVICES, Job
from ds_xpu.report.findings import Report, UsageError


def _add_arguments(parser: ArgumentParser) -> None:
    add_file_argument(parser)
    add = parser.add_argument
    add("--params", type=whole_number, help="the model's parameters, as in 7e9 or 7B")
    add("--gpus", type=whole_number, help="devices in the whole job; a tile is a device")
    add("--nodes", type=whole_number, help="nodes in the job")
    add("--device", type=str.lower, choices=DEVICES, help="the GPU to fit into")


def _run(arguments: Namespace) -> Report:
    job = _job(arguments)
    path = arguments.file
    return check_config(read_file(path), file_name(path), job, arguments.timeout)


def _job(arguments: Namespace) -> Job:
    job = Job(arguments.params, arguments.gpus, arguments.nodes, arguments.device)
    if job.device and not job.params:
        raise UsageError("--device needs --params, to know what must fit")
    if job.gpus and job.nodes and job.gpus % job.nodes:
        raise UsageError(
            f"--gpus counts the whole job, and {job.nodes} nodes cannot share {job.gpus}"
        )
    return job


COMMAND = Command("config", "check a DeepSpeed config", _add_arguments, _run)
