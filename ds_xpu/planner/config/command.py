"""The arguments of `ds_xpu_report config`."""

from argparse import ArgumentParser, Namespace

from ds_xpu.commands.arguments import Command, add_file_argument, file_name, read_file, whole_number
from ds_xpu.commands.findings import Report, UsageError
from ds_xpu.planner.config import check_config
from ds_xpu.planner.config.job import add_job_arguments, job_of, on_this_machine


def _add_arguments(parser: ArgumentParser) -> None:
    add_file_argument(parser)
    size = parser.add_mutually_exclusive_group().add_argument
    size("--model", help="a Hugging Face name, folder or config.json")
    size("--params", type=whole_number, help="the model's parameters, as in 7e9 or 7B")
    add_job_arguments(parser)
    add = parser.add_argument
    add("--checkpointing", action="store_true", help="the script checkpoints activations")
    add("--liger", action="store_true", help="the script uses Liger-Kernel's loss")


def _run(arguments: Namespace) -> Report:
    job = job_of(arguments)
    if not job.model and (job.seq_len or job.lora_rank or job.checkpointing or job.liger):
        raise UsageError("--seq-len, --lora-rank, --checkpointing and --liger need --model")
    if job.model or job.params:
        job, _ = on_this_machine(job, arguments.timeout)
    elif job.device or job.host_ram:
        flag = "--device" if job.device else "--host-ram"
        raise UsageError(f"{flag} needs --params or --model, to know what must fit")
    return check_config(
        read_file(arguments.file), file_name(arguments.file), job, arguments.timeout
    )


COMMAND = Command("config", "check a DeepSpeed config, and try it", _add_arguments, _run)
