"""With only a wheel, the command that `plan` prints trains as pasted, and resumes."""

import json
import shutil

import pytest

from tests.packaging.test_installs import install_wheel
from tests.recipes.test_recipes import ANSWER, PROMPT, save_base
from tests.rigs.launch import free_port
from tests.rigs.tools import REPO


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--gpus=2"], ["--gpus=1", "--lora-rank=4"]], ids=" ".join)
def test_the_printed_trl_command_trains_and_resumes(fresh, checkout, tmp_path, options):
    install_wheel(fresh, checkout)
    shutil.rmtree(checkout / "ds_xpu")
    save_base(fresh.path)
    data = fresh.path / "it's my [data].jsonl"
    data.write_text(f"{json.dumps({'text': f'{PROMPT} {ANSWER}'})}\n" * 8)
    (tmp_path / "tests").symlink_to(REPO / "tests")  # the simulated device, without the package
    paths = f"{REPO / 'tests/rigs/simulated_xpu/site'}:{tmp_path}"

    def run(*command):
        return fresh.run(*command, device="xpu", PYTHONPATH=paths, PET_MASTER_PORT=free_port())

    plan = ["plan", "base", "--data", data, "--seq-len=32", "--timeout=300", "--json", *options]
    output = run(fresh.path / "bin/ds_xpu_report", *plan)
    command = json.loads(output[output.index("{") :])["command"]
    more = "--max_steps 4 --save_steps 2 --logging_steps 1 --learning_rate 1e-2"
    assert "the fused optimizer step is in use" in run("bash", "-c", f"{command} {more}")
    last = fresh.path / "tuned/checkpoint-4"
    whole = json.loads((last / "trainer_state.json").read_text())["log_history"]
    assert whole[-1]["loss"] < whole[0]["loss"]

    if "--gpus=2" in options:
        shutil.rmtree(last)
        run("bash", "-c", f"{command} {more} --resume_from_checkpoint tuned/checkpoint-2")
        resumed = json.loads((last / "trainer_state.json").read_text())["log_history"]
        assert [each["loss"] for each in resumed] == [each["loss"] for each in whole]
