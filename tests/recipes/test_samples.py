"""The recipes' reader of data files."""

import json
import runpy

import pytest

from tests.rigs.tools import REPO

samples = runpy.run_path(str(REPO / "examples" / "recipes" / "samples.py"))

TEXT = "Première ligne\n  indented\n\nSecond paragraph\n"
TEXT_ROWS = [{"text": "Première ligne\n  indented"}, {"text": "Second paragraph"}]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hé\u2028llo"}]
LAYOUTS = [
    {"text": "One"},
    {"prompt": "Two", "completion": " three"},
    {"messages": CHAT},
    {"prompt": CHAT[:1], "completion": CHAT[1:]},
]
AS_SAVED = {
    "clean": lambda text: text,
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old Mac": lambda text: text.replace("\n", "\r"),
    "trailing spaces": lambda text: text.replace("\n", " \t\n"),
    "blank lines": lambda text: "\n \n" + text.replace("\n\n", "\n\n\n\n\n") + "\n\n",
    "no last line end": str.rstrip,
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return samples["read_samples"](tmp_path / name)

    return write_and_read


@pytest.mark.parametrize("saved", AS_SAVED)
def test_text_is_cut_at_blank_lines(read, saved):
    assert read(AS_SAVED[saved](TEXT), "notes.txt") == TEXT_ROWS


@pytest.mark.parametrize("saved", AS_SAVED)
@pytest.mark.parametrize("name", ["data.JSONL", "data.txt"])
def test_json_lines_keep_only_what_is_trained_on(read, name, saved):
    for row in LAYOUTS:
        line = json.dumps({"id": 7, **row}, ensure_ascii=False)
        assert read(AS_SAVED[saved](f"{line}\n\n{line}\n"), name) == [row, row]


def test_names_and_roles_may_have_any_case(read):
    line = '{" Messages": [{"Role": "User ", "CONTENT": "Hi"}]}'
    assert read(line, "data.jsonl") == [{"messages": CHAT[:1]}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "is empty"),
        ("é".encode("latin-1"), "not UTF-8 at byte 0"),
        ('{"text": "a"}'.encode("utf-16-le"), "NUL bytes"),
        ('{"text": "a"}\n\n{"text": ', "line 3: Expecting value"),
        ('[{"text": "a"}]', "line 1: each line must be one JSON object"),
        ('{"question": "a"}', r"line 1: it needs .* but has \['question'\]"),
        ('{"text": null}', '"text" must be text'),
        ('{"messages": "a"}', "a list of messages"),
        ('{"messages": [{"from": "human"}]}', 'needs "role" and "content"'),
        (json.dumps({"prompt": CHAT, "completion": "a"}), "both text or both messages"),
        ("\n".join(map(json.dumps, LAYOUTS[1::2])), "line 2: .* as a chat, but .* as plain text"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(samples["BadData"], match=message):
        read(content, "data.jsonl")


def test_the_default_text_repeats_nothing():
    texts = [row["text"] for row in samples["read_samples"](None)]
    assert len(set(texts)) == len(texts) > 1000
