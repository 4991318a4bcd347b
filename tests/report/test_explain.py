import gzip
import io
import json
import re
import tracemalloc

import pytest

from ds_xpu.commands.findings import UsageError
from ds_xpu.report.explain import BLOCK_SIZE, explain, signatures
from tests.report.computer import rows_of

ERROR = "RuntimeError: Can't initialize Level Zero Sysman"
STEP = b"[2026-01-02 03:04:05] [INFO] [engine.py:2712] step=120 loss=2.31 lr=[5e-05] rank 3\n"


def found(log):
    report = explain(io.BytesIO(log if isinstance(log, bytes) else log.encode()))
    return [(row["id"], row["line"]) for row in rows_of(report, "matches")]


def notebook(indent):
    traceback = ["\x1b[0;31m------\x1b[0m", ERROR.replace("Error", "Error\x1b[0m")]
    return json.dumps({"cells": [{"outputs": [{"traceback": traceback}]}]}, indent=indent)


@pytest.mark.parametrize(
    "log",
    [
        ERROR,
        f"x4706c1s0b0n0: [rank11]: {ERROR}\r\n",
        "\x1b[1;31mRuntimeError\x1b[0m: Can't \x1b[38;5;28minitialize\x1b[39m Level Zero Sysman",
        "Can't initialize Level\n    Zero Sysman",
        ERROR.upper(),
        ERROR.replace("'", "\u2019").replace(" ", "\xa0"),
        notebook(None),
        notebook(1),
        json.dumps({"text": f"epoch 1\n{ERROR}\n"}).replace("'", "\\u0027"),
        ERROR.encode("utf-16"),
        b"\xff\xfe\x00\x00 \x80 " + ERROR.encode(),
    ],
)
def test_a_failure_is_found_however_it_was_saved(log):
    assert [check_id for check_id, _ in found(log)] == ["log.sysman"]


def test_each_failure_once_and_causes_before_effects():
    log = "UserWarning: XPU device count is zero!\n" * 12 + "WARNING: Resizable BAR not detected\n"
    assert found(log) == [("log.resizable-bar", 13), ("log.no-xpu", 1)]


@pytest.mark.parametrize("offset", [1, 20, len(ERROR) - 1, 5000])
def test_a_failure_across_two_blocks_keeps_its_line_number(offset):
    lines = (2 * BLOCK_SIZE - offset) // len(STEP)
    log = (STEP * lines).ljust(2 * BLOCK_SIZE - offset) + ERROR.encode() + b"\n" + STEP * 99
    assert found(log) == [("log.sysman", lines + 1)]


def test_every_plain_phrase_finds_its_own_signature():
    for signature in signatures():
        for phrase in signature.phrases:
            assert phrase.pattern.groups == re.sub("<<.+?>>", "", phrase.text).count("*")
            text = phrase.text.replace("*", ".1 2025.3 ").replace("<<name>>", "x1")
            if "<<" not in text:
                assert (signature.id, 2) in found(f"start\n[rank0]: {text} 5.25 GiB\n"), text


@pytest.mark.parametrize(
    ("size", "name"),
    [
        ("3.99 GiB", "out-of-memory"),
        ("512.00 MiB", "out-of-memory"),
        ("13.04 GiB", "large-allocation"),
    ],
)
def test_only_a_large_request_can_have_met_the_allocation_cap(size, name):
    assert found(f"XPU out of memory. Tried to allocate {size}.") == [(f"log.{name}", 1)]


def test_words_of_a_failure_in_other_sentences_are_no_failure():
    log = "could not create a directory for an engine\n"
    log += "libsycl.so.9 loaded\ncannot open shared object file"
    report = explain(io.BytesIO(STEP + log.encode()))
    assert [(check.id, check.status) for check in report.checks] == [("log.unknown", "skip")]


def test_a_harmless_message_is_no_failure():
    report = explain(io.BytesIO(b"|CCL_WARN| did not find MPI-launcher specific variables, switch"))
    assert [check.status for check in report.checks] == ["warn"]


class OneEndlessLine:
    def __init__(self, blocks):
        self.blocks = blocks

    def read(self, size):
        self.blocks -= 1
        if self.blocks < 0:
            return ERROR.encode() if self.blocks == -1 else b""
        return (b" 12%|###| 120/1000\r" * size)[:size]


def test_memory_does_not_grow_with_the_log():
    peaks = []
    for blocks in (3, 12):
        tracemalloc.start()
        report = explain(OneEndlessLine(blocks))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert report.first_failure.id == "log.sysman"
    assert peaks[1] < peaks[0] + BLOCK_SIZE


def test_a_compressed_log_is_refused_rather_than_found_clean():
    with pytest.raises(UsageError, match="zcat"):
        explain(io.BytesIO(gzip.compress(ERROR.encode())))


@pytest.mark.parametrize(
    "leak",
    [
        "HF_TOKEN=hunter2hunter2",
        '"api_key": "hunter2hunter2"',
        "--hub_token hunter2hunter2",
        "https://me:hunter2hunter2@example.org/x",
        "hf_hunter2hunter2hunter2",
        "as given: hunter2-from-the-environment",
    ],
)
def test_quoted_lines_hold_no_secrets(leak, tmp_path, monkeypatch, run_json):
    monkeypatch.setenv("WANDB_API_KEY", "hunter2-from-the-environment")
    (tmp_path / "log").write_text(f"{leak} {ERROR} {leak}")
    status, document = run_json("explain", tmp_path / "log")
    assert status == 1 and "***" in document["matches"][0]["text"]
    assert "hunter2" not in json.dumps(document)
