"""`interrupted.py SCRIPT` cuts its saves short at many points, and runs the same command again."""

import gc
import itertools
import os
import resource
import shutil
import signal
import sys
import traceback
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

from tests.rigs.tools import REPO
from tests.rigs.worker import run_scenarios

SCRIPT = sys.argv[1]
FOLDER = "saved_here"
CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
sys.path[:0] = [str(REPO / "examples"), str(REPO / "examples/recipes")]
script = import_module(SCRIPT)
if SCRIPT == "train":
    config = f"--deepspeed_config={REPO}/examples/configs/zero2.json"
    words = [config, f"--checkpoint_dir={FOLDER}", "--steps=2", "--layers=1", "--width=64"]
else:
    from tests.recipes.test_recipes import save_base

    save_base(Path())
    Path("data.txt").write_text("small cards train large models\n\n" * 60)
    words = ["--model=base", "--data=data.txt", f"--output_dir={FOLDER}", "--max_length=32"]
    words += ["--max_steps=4", "--save_steps=2", "--save_total_limit=1", "--held_out=0"]
gc.freeze()


def kill_at_change(number):
    changes = itertools.count()

    def watch(event, arguments):
        writes = event == "open" and "w" in str(arguments[1])
        if (writes or event in CHANGES) and FOLDER in str(arguments[0]) and next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def fill_the_disk_after(saves):
    """From then on no file can grow past 2,000 bytes."""
    started = itertools.count()

    def watch(event, arguments):
        if event == "os.mkdir" and "global_step" in str(arguments[0]) and next(started) >= saves:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    sys.addaudithook(watch)


def succeeds(mishap=lambda: None):
    if os.fork():
        return os.wait()[1] == 0
    try:
        sys.argv = [SCRIPT, *words]
        mishap()
        script.main()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def result():
    if SCRIPT == "train":
        tag = Path(FOLDER, "latest").read_text()
        saved = torch.load(Path(FOLDER, tag, "mp_rank_00_model_states.pt"), weights_only=False)
        return [tag, sum(float(each.double().sum()) for each in saved["module"].values())]
    from safetensors.torch import load_file

    (file,) = Path(FOLDER).glob("*.safetensors")
    return sum(float(each.double().abs().sum()) for each in load_file(file).values())


def start_afresh():
    shutil.rmtree(FOLDER, ignore_errors=True)
    assert SCRIPT != "train" or succeeds()  # so that there is a checkpoint to lose


def after(mishap):
    """None if the mishap never came."""
    start_afresh()
    if succeeds(mishap):
        return None
    assert succeeds(), "the same command failed"
    return result()


def unbroken():
    start_afresh()
    assert succeeds()
    return result()


def killed():
    points = itertools.count(0, 1 if SCRIPT == "train" else 3)
    return list(iter(lambda: after(partial(kill_at_change, next(points))), None))


run_scenarios(
    {
        "unbroken": unbroken,
        "killed": killed,
        "full disk": partial(after, partial(fill_the_disk_after, 0 if SCRIPT == "train" else 3)),
    }
)
