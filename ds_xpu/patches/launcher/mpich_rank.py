"""What mpirun starts for each rank. DeepSpeed's helper would drop its child's exit status."""

import os
from typing import Any
from unittest.mock import patch

from deepspeed.launcher import launcher_helper


def _become(command: list[str], env: dict[str, str], **_options: Any) -> None:
    os.execvpe(command[0], command, env)


if __name__ == "__main__":
    with patch("subprocess.Popen", _become):
        launcher_helper.main()
