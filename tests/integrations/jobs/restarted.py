"""Reports how it was started. Its first argument says how the last rank ends."""

import os
import signal
import sys

import ds_xpu
from tests.rigs.worker import report

ds_xpu.use_all_devices()

world_size = os.environ["WORLD_SIZE"]
report({"arguments": sys.argv[1:], "world_size": world_size, "folder": os.getcwd()})
if int(os.environ["RANK"]) == int(world_size) - 1:
    if sys.argv[1] == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    sys.exit(int(sys.argv[1]))
