"""Running a build tool."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ds_xpu.runtime.errors import KernelError

_PATIENCE_SECONDS = 600
_QUOTED_CHARACTERS = 1500


def run_tool(tool: str, command: Sequence[str | Path], **options: Any) -> str:
    """What it printed. The options are those of `subprocess.run`."""
    try:
        finished = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            **options,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelError(f"{tool} did not run: {error}") from error
    if finished.returncode:
        output = finished.stderr.strip()[:_QUOTED_CHARACTERS]
        raise KernelError(f"{tool} failed with status {finished.returncode}: {output}")
    return finished.stdout
