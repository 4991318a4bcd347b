"""The recipes' reader of data."""

import copy
import json
import tracemalloc
from importlib import import_module

import pytest

from tests.rigs.tools import REPO

TEXT = "Première ligne\n  indented\n\nSecond paragraph\n"
TEXT_ROWS = [{"text": "Première ligne\n  indented"}, {"text": "Second paragraph"}]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hé\u2028llo"}]
NO_TOOLS = {"tools": "[]", "chat_template_kwargs": {}}
PAIR = {"prompt": CHAT[:1], "completion": CHAT[1:]}
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": CHAT[1]["content"]}]
# A record, and the sample that it gives.
LAYOUTS = [
    ({"text": "2026-01-02"},) * 2,
    ({"prompt": "Two", "completion": " three"},) * 2,
    ({"messages": CHAT}, {"messages": CHAT} | NO_TOOLS),
    (PAIR, PAIR | NO_TOOLS),
    ({"conversations": SHAREGPT}, {"messages": CHAT} | NO_TOOLS),
    ({"instruction": "Hi", "input": "", "output": CHAT[1]["content"]}, PAIR | NO_TOOLS),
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
def samples(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(REPO / "examples" / "recipes")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    return import_module("samples")


@pytest.fixture
def read(samples, tmp_path):
    def write_and_read(content, name, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(samples.read_samples(str(tmp_path / name), **options))

    return write_and_read


@pytest.mark.parametrize("saved", AS_SAVED)
def test_text_is_cut_at_blank_lines(read, saved):
    assert read(AS_SAVED[saved](TEXT), "notes.txt") == TEXT_ROWS


@pytest.mark.parametrize("saved", AS_SAVED)
@pytest.mark.parametrize("name", ["data.JSONL", "data.txt"])
def test_json_keeps_only_what_is_trained_on(read, name, saved):
    for record, sample in LAYOUTS:
        line = json.dumps({"id": 7, **record}, ensure_ascii=False)
        assert read(AS_SAVED[saved](f"{line}\n\n{line}\n"), name) == [sample, sample]
        assert read(AS_SAVED[saved](json.dumps([record], indent=2)), name) == [sample]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table_has_a_sample_in_each_row(read, delimiter):
    text = f'\ufeff\r\nPrompt{delimiter}Completion\r\n007{delimiter}NA\r\n\r\n"a,\r\nb"{delimiter}c'
    rows = [{"prompt": "007", "completion": "NA"}, {"prompt": "a,\nb", "completion": "c"}]
    assert read(text, "data.csv") == rows


def test_alpaca_is_plain_text_for_a_model_without_a_chat_template(read):
    record = json.dumps({"instruction": "Add", "input": "1 2", "output": "3"})
    wanted = [{"prompt": "Add\n\n1 2\n\n", "completion": "3"}]
    assert read(record, "data.json", has_template=False) == wanted


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_tools_and_their_calls_are_kept(samples, tmp_path, form):
    import pyarrow.parquet

    def record(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        asks = {"role": "assistant", "content": "", "tool_calls": [call]}
        answer = {"role": "tool", "name": "f", "content": "9"}
        return {"messages": [CHAT[0], asks, answer], "tools": [{"name": "f"}]}

    wanted = [record({"day": "2026-01-02"}), record({"x": 0.25})]
    records, path = copy.deepcopy(wanted), tmp_path / f"data.{form}"
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        records[0] = record('{"day": "2026-01-02"}')
        records[1]["messages"][1]["content"] = None
        path.write_text("\n".join(map(json.dumps, records)))
    found = list(samples.read_samples(str(path)))
    assert [each["messages"] for each in found] == [each["messages"] for each in wanted]
    assert json.loads(found[0]["tools"]) == [{"name": "f"}]


def test_a_folder_gives_its_training_split(samples, tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name in ("train-1.jsonl", "train-0.jsonl", "test.jsonl", "README.md"):
        (folder / name).write_text(json.dumps({"text": name}))
    assert list(samples.read_samples(str(folder))["text"]) == ["train-0.jsonl", "train-1.jsonl"]


def test_a_name_goes_to_the_hub(samples, monkeypatch):
    import datasets

    with pytest.raises(samples.BadInput, match="someone/chats is no file or folder, and the Hub"):
        samples.read_samples("someone/chats")
    hub = {"someone/chats": datasets.Dataset.from_list([{"conversations": SHAREGPT}])}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, split: hub[name])
    assert samples.read_samples("someone/chats")[0]["messages"] == CHAT


def test_a_json_array_is_never_in_memory_whole(samples, tmp_path):
    (path := tmp_path / "data.json").write_text(json.dumps([{"text": "word " * 400}] * 20_000))
    tracemalloc.start()
    found = samples.read_samples(str(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found) == 20_000 and found.cache_files and peak < path.stat().st_size / 3


def test_names_and_roles_may_have_any_case(read):
    line = '{" Messages": [{"Role": "User ", "CONTENT": "Hi"}]}'
    assert read(line, "data.jsonl") == [{"messages": CHAT[:1]} | NO_TOOLS]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "is empty"),
        ("é".encode("latin-1"), "not UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "NUL bytes"),
        ('{"text": "a"}\n\n{"text": ', "record 2: it is not JSON"),
        ('["a"]', "record 1: each record must be an object"),
        ('{"question": "a"}', r"record 1: it needs .* but has \['question'\]"),
        ('{"text": null}', '"text" must be text'),
        ('{"messages": "a"}', "a list of messages"),
        ('{"messages": [{"from": "human"}]}', 'needs "role" and "content"'),
        (json.dumps({"prompt": CHAT, "completion": "a"}), "both text or both messages"),
        (json.dumps([LAYOUTS[1][0], PAIR]), "record 2: .* as a chat, but .* as plain text"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(samples, read, content, message):
    with pytest.raises(samples.BadInput, match=message):
        read(content, "data.jsonl")


def test_a_row_with_an_unquoted_comma_is_refused(samples, read):
    with pytest.raises(samples.BadInput, match="record 1: it has more cells"):
        read("text\nWell, no", "data.csv")


def test_the_default_text_repeats_nothing(samples):
    texts = list(samples.read_samples(None)["text"])
    assert len(set(texts)) == len(texts) > 1000


def test_a_space_after_a_comma_is_text_unless_the_header_has_one_too(read):
    assert read("prompt,completion\nTwo, three\n", "a.csv")[0]["completion"] == " three"
    assert read('prompt, completion\nTwo, "3, 4"\n', "b.csv")[0]["completion"] == "3, 4"


@pytest.mark.parametrize("role", ["Human:", " USER ", "\uff55ser"])
def test_a_role_as_typed_is_the_usual_one(read, role):
    record = {"messages": [CHAT[0] | {"role": role}, CHAT[1]]}
    assert read(json.dumps(record), "chat.jsonl")[0]["messages"] == CHAT
