"""What the report prints: no secrets, and its verdict on any standard streams."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ds_xpu.commands.redaction import redact

COMMAND = str(Path(sys.executable).with_name("ds_xpu_report"))
SECRET = "hunter2hunter2"
NAMED = [
    "['--hub_token', 'X']",
    '["--wandb-api-key","X"]',
    "--password X",
    "--hf-token=X",
    "Authorization: Basic X",
    "{'Authorization': 'Bearer X'}",
    "Cookie: X",
    "WANDB_KEY=X",
    "AWS_SECRET_ACCESS_KEY = X",
    "GITHUB_PAT=X",
    "AccountKey=X",
    "password:X",
    'passphrase="two X"',
    '{"token":"X"}',
    "x-api-key: X",
    "https://host/file?sv=1&sig=X",
    "https://host/file?X-Amz-Signature=X",
    "postgres://me:X@host/db",
    "hf_XX",
    "eyJX.X",
]
UNNAMED = ["['--login', 'X']", "run --pw X", "MY_THING=X", "https://host/a?k=X", "got XX back"]


@pytest.mark.parametrize("form", NAMED + UNNAMED)
@pytest.mark.parametrize(
    "line",
    [
        "{} exits with return code = 1",
        "{0}could not create an engine{0}",
        "Permission denied {} /dev/dri/renderD128",
        "ValueError: the command {} failed",
    ],
)
def test_explain_prints_no_secret(form, line, tmp_path, run_json):
    (tmp_path / "log").write_text(line.format(form.replace("X-Amz", "Amz").replace("X", SECRET)))
    status, document = run_json("explain", tmp_path / "log")
    assert status == 1 and "hunter2" not in json.dumps(document)


@pytest.mark.parametrize("form", NAMED)
def test_other_quoted_text_is_masked_by_the_secrets_name(form):
    assert "hunter2" not in redact(form.replace("X-Amz", "Amz").replace("X", SECRET))


@pytest.mark.parametrize("variable", ["TOKENIZER_NAME", "HF_TOKEN"])
def test_our_ids_are_never_masked(variable, tmp_path, monkeypatch, run_json):
    monkeypatch.setenv(variable, "hostfile")
    (tmp_path / "hosts").write_text("node1\n")
    _, document = run_json("hostfile", tmp_path / "hosts")
    assert document["first_failure"] == document["checks"][0]["id"] == "hostfile.syntax"


def test_ordinary_words_are_not_masked(monkeypatch):
    monkeypatch.setenv("TOKENIZER_NAME", "gpt2-medium")
    text = "tokenizer=gpt2-medium max_tokens: 5, unknown key: stage, signal: 9, author=me"
    assert redact(text) == text


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("PYTHONIOENCODING=latin-1 $R explain log", 1),
        ("PYTHONIOENCODING=ascii $R hostfile log", 1),
        ("$R hostfile hosts 2>&-", 0),
        ("$R explain nowhere 2>&-", 2),
        ("$R explain log >&-", 1),
        ("$R hostfile hosts --json | head -1", 0),
        ("$R hostfile hosts | true", 0),
        ("$R explain - <&-", 2),
        ("$R config - <&-", 2),
        ("$R explain log > /dev/full", 2),
    ],
)
def test_odd_standard_streams(line, status, tmp_path):
    (tmp_path / "log").write_text("KeyError: '\u6587\u672c'\n", "utf-8")
    (tmp_path / "hosts").write_text(
        "".join(f"n{i} slots=4\n" for i in range(2000 * ("head" in line) + 1))
    )
    script, env = f"set -o pipefail; {line}", os.environ | {"R": COMMAND}
    run = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=env, capture_output=True)
    assert run.returncode == status
    assert run.stderr == b"" or (status == 2 and run.stderr.count(b"\n") == 1)
