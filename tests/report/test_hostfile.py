import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_xpu.report.hostfile import check_hostfile
from tests.report.computer import complaints, rows_of
from tests.rigs.tools import REPO

CLEAN = "node1 slots=4\nnode2 slots=4\n"


def check(text):
    return check_hostfile(text if isinstance(text, bytes) else text.encode(), "hostfile")


def hosts(report):
    return {row["host"]: row["slots"] for row in rows_of(report, "hosts")}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "# rack 1\n\n  node1\tslots=4  # head, once slots=2\nnode2 slots=4 max_slots=8",
    ],
)
def test_files_that_deepspeed_reads_as_meant(text):
    report = check(text)
    assert complaints(report) == {}
    assert hosts(report) == {"node1": 4, "node2": 4}


def test_the_example_hostfile_is_clean():
    assert complaints(check((REPO / "hostfile.example").read_bytes())) == {}


@pytest.mark.parametrize(
    ("line", "check_id", "status", "words"),
    [
        ("node3", "hostfile.syntax", "fail", "node3 slots=4"),
        ("node3:8", "hostfile.syntax", "fail", "node3 slots=8"),
        ("node3 slots = 8", "hostfile.syntax", "fail", "node3 slots=8"),
        ("node3 SLOTS=8", "hostfile.syntax", "fail", "node3 slots=8"),
        ("node3 slots=-1", "hostfile.syntax", "fail", "not HOST slots=N"),
        ("node3 slots=4x", "hostfile.slots", "fail", "ignores 'x'"),
        ("node3 slots=4.5", "hostfile.slots", "fail", "ignores '.5'"),
        ("node3 slots=4 node4 slots=4", "hostfile.slots", "fail", "ignores 'node4 slots=4'"),
        ("node3 slots=4 port=22", "hostfile.slots", "warn", "ignores 'port=22'"),
        ("node3 slots=0", "hostfile.slots", "fail", "no ranks"),
        ("node1 slots=4", "hostfile.duplicate", "fail", "on line 1 too"),
        ("NODE2 slots=4", "hostfile.duplicate", "fail", "start it twice"),
        ("node[3-9] slots=4", "hostfile.name", "fail", "scontrol show hostnames 'node[3-9]'"),
        ("node3:2222 slots=4", "hostfile.name", "fail", "--ssh_port"),
        ("\ufeffnode3 slots=4", "hostfile.name", "fail", "\\ufeffnode3"),
        ("node3 slots=2", "hostfile.uneven", "warn", "node1 has 4"),
        ("localhost slots=4", "hostfile.loopback", "warn", "different machine"),
    ],
)
def test_faulty_line(line, check_id, status, words):
    report = check(f"{CLEAN}\n{line}\n")
    assert complaints(report) == {check_id: status}
    assert report.checks[0].summary.startswith("line 4: ")
    assert words in report.checks[0].summary + report.checks[0].fix


def test_every_faulty_line_is_reported():
    report = check("a\nb slots=1\nc\n")
    assert [finding.summary[:6] for finding in report.checks] == ["line 1", "line 3"]


@pytest.mark.parametrize("text", ["", "# nothing yet\n"])
def test_no_hosts(text):
    assert complaints(check(text)) == {"hostfile.hosts": "fail"}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.encode("utf-16"), "UTF-16"),
        (CLEAN.encode("utf-32"), "UTF-32"),
        (CLEAN.encode("utf-16-le"), "UTF-16"),
        (CLEAN.encode() + b"\0\0", "line 3: the file has NUL"),
    ],
)
def test_the_fix_for_an_encoding_works_when_pasted(content, words, tmp_path, run_json):
    path = tmp_path / "my hosts"
    path.write_bytes(content)
    status, document = run_json("hostfile", path)
    assert status == 1 and words in document["checks"][0]["summary"]
    original, copy = path.read_bytes(), tmp_path / "my hosts.utf8"
    paste = ["bash", "-c", document["checks"][0]["fix"].splitlines()[1]]
    subprocess.run(paste, check=True)
    assert copy.read_text() == CLEAN

    copy.write_text("edited since")
    assert subprocess.run(paste, capture_output=True).returncode != 0
    assert (path.read_bytes(), copy.read_text()) == (original, "edited since")


@pytest.mark.parametrize(
    "text",
    [
        "-" * 20_000,
        "a" + " " * 20_000 + "b",
        "a slots=" + "9" * 20_000,
        "a\n" * 500_000,
        "a slots=1\n" * 9000,
    ],
    ids=range(5),
)
def test_a_file_that_is_no_hostfile_gets_a_short_answer(text):
    report = check(text)
    assert report.first_failure and len(str(report.checks)) < 20_000


def test_a_byte_that_is_not_utf8():
    assert "line 3" in check(CLEAN.encode() + "# café\n".encode("latin-1")).first_failure.summary


PIECES = [
    "a",
    "b",
    " ",
    "\t",
    "\xa0",
    "\n",
    "\r",
    "\f",
    "#",
    "slots=",
    " slots=2",
    "c slots=2\n",
    "2",
]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_agrees_with_deepspeeds_parser(tmp_path_factory, text):
    from deepspeed.launcher.runner import fetch_hostfile

    path = tmp_path_factory.getbasetemp() / "hostfile"
    path.write_bytes(text.encode())
    report = check(text)
    try:
        expected = fetch_hostfile(path)
    except ValueError:
        assert report.first_failure
    else:
        assert hosts(report) == dict(expected)
        assert "hostfile.syntax" not in complaints(report)
