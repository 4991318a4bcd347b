"""The version is the contract: an edit changes nothing, and an untested release is not trusted."""

import ast
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.rigs.launch import launch
from tests.rigs.tools import REPO, TOOLS, require_path

JOB = Path(__file__).parent / "jobs/other_deepspeed.py"
LEARNED = pytest.approx(0.99, abs=5e-4)

pytestmark = [pytest.mark.slow, pytest.mark.other_versions]


def run_with(folder):
    return launch(JOB, ranks=1, env={"PYTHONPATH": f"{folder}{os.pathsep}{REPO}"})


def test_a_harmless_line_in_every_function_changes_nothing(tmp_path):
    copy = shutil.copytree(Path(find_spec("deepspeed").origin).parent, tmp_path / "deepspeed")
    for path in (path for part in ("runtime", "ops") for path in (copy / part).rglob("*.py")):
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                node.body.append(ast.Pass())
        path.write_text(ast.unparse(tree))
    run = run_with(tmp_path)
    for job in ("ordinary", "bf16 masters", "8 bits"):
        (result,) = run.scenario(job)
        assert result["weight"] == LEARNED
        assert "the fused optimizer step is in use" in result["lines"][0]
    assert "stands aside" not in run.output


def test_an_older_release_takes_the_stock_step_or_is_refused():
    run = run_with(require_path(TOOLS / "deepspeed-0.19.9", ".ci/install-training.sh"))
    assert run.scenario("version") == ["0.19.9"]
    (first,), (second,) = run.scenario("ordinary"), run.scenario("ordinary again")
    assert first["weight"] == second["weight"] == LEARNED
    (warning,) = first["lines"] + second["lines"]
    assert "stock step is in use" in warning
    assert "stands aside" not in run.output
    for message in (warning, *run.scenario("bf16 masters"), *run.scenario("8 bits")):
        assert "DeepSpeed 0.19.9. Run: pip install 'deepspeed" in message
