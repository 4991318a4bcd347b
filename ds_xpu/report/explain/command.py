"""The arguments of `ds_xpu_report explain`."""

from argparse import Namespace

from ds_xpu.commands.arguments import Command, add_file_argument, opened
from ds_xpu.commands.findings import Report
from ds_xpu.report.explain import explain


def _run(arguments: Namespace) -> Report:
    with opened(arguments.file) as log:
        return explain(log)


COMMAND = Command(
    "explain", "say why a job failed", lambda parser: add_file_argument(parser, "LOG"), _run
)
