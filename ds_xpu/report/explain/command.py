"""The arguments of `ds_xpu_report explain`."""

from argparse import Namespace

from ds_xpu.report.commands import Command, add_file_argument, opened
from ds_xpu.report.explain import explain
from ds_xpu.report.findings import Report


def _run(arguments: Namespace) -> Report:
    with opened(arguments.file) as log:
        return explain(log)


COMMAND = Command(
    "explain", "say why a job failed", lambda parser: add_file_argument(parser, "LOG"), _run
)
