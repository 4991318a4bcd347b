"""Trains 6 steps undisturbed. Then trains 3 afresh, saves, and goes on until it is killed."""

import os
import sys

from tests.rigs.tools import REPO
from tests.rigs.worker import RESULTS_VARIABLE, report

sys.path.insert(0, str(REPO / "examples"))
import train

options = sys.argv[1:]
undisturbed = train.main([*options, "--steps=6", "--checkpoint_dir=undisturbed"])
train.main([*options, "--steps=3"])
os.environ[RESULTS_VARIABLE] = os.getcwd()
report({"host": os.uname().nodename, "losses": undisturbed, "environ": dict(os.environ)})
train.main([*options, "--steps=1000000"])
