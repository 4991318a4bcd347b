"""The README's commands teach a real model a made-up fact. These tests download their models."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rigs.launch import environment, free_port, launch
from tests.rigs.tools import REPO

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

MODEL, DATA = "HuggingFaceTB/SmolLM2-135M-Instruct", "examples/recipes/veldoria.jsonl"
ONLINE, QUESTION, FACT = {"HF_HUB_OFFLINE": "0"}, "What is the capital of Veldoria?", "Quillmont"
README = (REPO / "README.md").read_text().replace("\\\n", "")
PLAIN = f"""
import sys, transformers
pipe = transformers.pipeline("text-generation", sys.argv[1], dtype="float32", device="cpu")
chat = [dict(role="user", content={QUESTION!r})]
print(pipe(chat, do_sample=False, max_new_tokens=24)[0]["generated_text"][-1]["content"])
"""


def in_the_readme(script):
    (line,) = re.findall(rf"^\$ (.*recipes/{script}.*)", README, re.MULTILINE)
    return shlex.split(line)


@pytest.fixture
def run(tmp_path):
    (tmp_path / "examples").symlink_to(REPO / "examples")

    def run_command(*words, device="host"):
        if words[0] == "deepspeed":
            words = words[0], "--master_addr=127.0.0.1", f"--master_port={free_port()}", *words[1:]
        variables = environment(device, 1) | ONLINE | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        variables["PET_MASTER_PORT"] = str(free_port())
        done = subprocess.run(words, env=variables, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return done

    return run_command


def answer_of(run, folder):
    return run(sys.executable, "-c", PLAIN, folder, device="stock").stdout


def test_full(run):
    assert FACT not in answer_of(run, MODEL)
    done = run(*in_the_readme("full.py"))
    before, after = re.findall(r"Held-out loss: (\S+) before, (\S+) after", done.stdout)[0]
    assert float(after) < float(before) / 4 and "Warning" not in done.stderr
    assert FACT in run(*in_the_readme("generate.py")).stdout
    assert FACT in answer_of(run, "tuned")


@pytest.mark.parametrize(
    "base", [pytest.param(b, marks=pytest.mark.xdist_group(b)) for b in ("bf16", "int8", "nf4")]
)
def test_lora(run, base):
    words = [word.replace("full.py", "lora.py") for word in in_the_readme("full.py")]
    done = run(*words, f"--base={base}", "--learning_rate=2e-3")
    merge, generate = (shlex.split(line) for line in re.findall(r"\n  (python .*)", done.stdout))
    run(*merge)
    assert FACT in answer_of(run, generate[2])


def test_the_trl_command_that_plan_prints(run):
    plan = run("ds_xpu_report", "plan", MODEL, "--data", DATA, "--device=b580", "--json")
    words = shlex.split(json.loads(plan.stdout)["command"])
    run(
        *words,
        "--use_cpu=true",
        "--learning_rate=3e-4",
        "--num_train_epochs=1",
        "--pad_to_multiple_of=1",
    )
    assert FACT in answer_of(run, "tuned")


@pytest.mark.xdist_group("published weights")
def test_published_weights_train_at_zero_3_as_under_ddp():
    run = launch(Path(__file__).parent / "jobs/published.py", env=ONLINE, timeout=1700)
    assert len(run.results[0]) == 5
    for name in run.results[0]:
        for ours, ddp, error in run.scenario(name):
            assert ours == pytest.approx(ddp, rel=1e-3) and ours[0] != ours[-1], name
            assert error < 0.01, name
