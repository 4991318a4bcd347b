"""Running a build tool."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from ds_xpu.runtime.errors import KernelError

_PATIENCE_SECONDS = 600
_QUOTED_CHARACTERS = 1500


def run_tool(
    tool: str, command: Sequence[str | Path], environment: Mapping[str, str] | None = None
) -> None:
    try:
        finished = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelError(f"{tool} did not run: {error}") from error
    if finished.returncode:
        output = finished.stderr.strip()[:_QUOTED_CHARACTERS]
        raise KernelError(f"{tool} failed with status {finished.returncode}: {output}")
