"""The child's side of a probe: code that may crash or hang runs in a process of its own.

A probe module's `run` yields facts as it learns them, so that those before a crash survive it.
Before a risky call it yields `step`, which names what it is about to do.
"""

import json
import os
import resource
import signal
from importlib import import_module
from pathlib import Path
from typing import Any

Facts = dict[str, Any]
_LONGEST_MESSAGE = 1000
_SECONDS_PAST_LIMIT = 30


def serve(folder: str) -> None:
    request = json.loads(Path(folder, "request").read_text())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Ends a hung probe whose parent was killed before it could.
    signal.alarm(int(request["timeout"]) + _SECONDS_PAST_LIMIT)
    with open(Path(folder, "facts"), "a", buffering=1) as stream:
        print(json.dumps({"step": f"starting the {request['module']} probe"}), file=stream)
        try:
            for facts in import_module(f"{request['package']}.{request['module']}").run(
                **request["arguments"]
            ):
                print(json.dumps(facts), file=stream)
            print(json.dumps({"finished": True}), file=stream)
        except Exception as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            print(json.dumps({"exception": describe(error), "missing": missing}), file=stream)
            os._exit(1)
    # Shutting torch and the drivers down takes a second, and can hang.
    os._exit(0)


def describe(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_MESSAGE]
