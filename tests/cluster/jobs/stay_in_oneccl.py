"""Becomes the oneCCL program in argv, with the variables that ds_xpu gives a rank.

With DS_XPU_TEST_DEAF it ignores SIGTERM, as a blocked rank does whose handler is written in Python.
"""

import os
import signal
import sys

from ds_xpu.launch import defaults
from ds_xpu.launch.collectives import transport_variables
from ds_xpu.launch.placement import rendezvous_variables
from ds_xpu.launch.rank import current_placement

placement = current_placement()
transport = transport_variables(placement, defaults.given(), range(os.cpu_count()))
defaults.provide(rendezvous_variables(placement, os.environ) | transport)
if "DS_XPU_TEST_DEAF" in os.environ:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
program, meeting, keep_going = sys.argv[-3:]
os.execve(program, [program, meeting, keep_going], os.environ | {"CCL_YIELD": "sleep"})
