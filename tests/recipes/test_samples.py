"""The recipes' reader of data."""

import copy
import json
import tracemalloc

import pytest

TEXT = "Première ligne\n  indented\n\nSecond paragraph\n"
TEXT_ROWS = [{"text": "Première ligne\n  indented"}, {"text": "Second paragraph"}]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hé\u2028llo"}]
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": CHAT[1]["content"]}]
PAIR, AS_A_CHAT = {"prompt": CHAT[:1], "completion": CHAT[1:]}, {"messages": CHAT, "options": {}}
ALPACA = {"instruction": "Hi", "input": "", "output": CHAT[1]["content"]}
# A record, and the sample that it gives.
LAYOUTS = [
    ({"text": "2026-01-02"},) * 2,
    ({"prompt": "Two", "completion": " three"},) * 2,
    *(
        (each, AS_A_CHAT)
        for each in ({"messages": CHAT}, PAIR, {"conversations": SHAREGPT}, ALPACA)
    ),
    (ALPACA | {"text": f"### Instruction: Hi ### Response: {ALPACA['output']}"}, AS_A_CHAT),
]
AS_SAVED = {
    "clean": lambda text: text,
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old Mac": lambda text: text.replace("\n", "\r"),
    "trailing spaces": lambda text: text.replace("\n", " \t\n"),
    "blank lines": lambda text: "\n \n" + text.replace("\n\n", "\n\n\n\n\n") + "\n\n",
    "no last line end": str.rstrip,
}


def listed(found):
    return [json.loads(each["sample"]) for each in found if not each["flaw"]]


@pytest.fixture
def read(samples, tmp_path):
    def write_and_read(content, name, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return listed(samples.read_samples(str(tmp_path / name), **options))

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
    found = listed(samples.read_samples(str(path)))
    assert [each["messages"] for each in found] == [each["messages"] for each in wanted]
    assert found[0]["options"]["tools"] == [{"name": "f"}]


def test_a_folder_gives_its_training_split(samples, tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name in ("train-1.jsonl", "train-0.jsonl", "test.jsonl", "README.md"):
        (folder / name).write_text(json.dumps({"text": name}))
    found = listed(samples.read_samples(str(folder)))
    assert [each["text"] for each in found] == ["train-0.jsonl", "train-1.jsonl"]


def test_a_name_goes_to_the_hub(samples, monkeypatch):
    import datasets

    with pytest.raises(samples.BadInput, match="someone/chats is no file or folder, and the Hub"):
        samples.read_samples("someone/chats")
    hub = {"someone/chats": datasets.Dataset.from_list([{"conversations": SHAREGPT}])}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, split: hub[name])
    assert listed(samples.read_samples("someone/chats")) == [AS_A_CHAT]


def test_a_json_array_is_never_in_memory_whole(samples, tmp_path):
    (path := tmp_path / "data.json").write_text(json.dumps([{"text": "word " * 400}] * 20_000))
    tracemalloc.start()
    found = samples.read_samples(str(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found) == 20_000 and found.cache_files and peak < path.stat().st_size / 3


def test_names_and_roles_may_have_any_case(read):
    line = '{" Messages": [{"Role": "User ", "CONTENT": "Hi"}]}'
    assert read(line, "data.jsonl") == [{"messages": CHAT[:1], "options": {}}]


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
        (json.dumps([LAYOUTS[1][0], PAIR]), "record 2: it is a chat, but the first is a pair"),
        ('{"text": "Why?", "answer": "So."}', '"answer" is not part of "text"'),
        ('{"prompt": "Add", "input": "1 2", "completion": "3"}', '"input" is not part of'),
        (json.dumps(ALPACA | {"input": "a", "text": "b"}), "not clear which of"),
        (json.dumps({"messages": [CHAT[1] | {"weight": 0.5}]}), "must be 1 or 0, not 0.5"),
        (json.dumps({"messages": [CHAT[0] | {"content": [{"type": "image"}]}]}), "not text"),
        (
            json.dumps([ALPACA | {"output": ""}] * 9 + [ALPACA] * 91),
            "9 of 100 records are unusable",
        ),
        (json.dumps([{"question": "a"}] * 101), "record 100: it needs the columns"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(samples, read, content, message):
    with pytest.raises(samples.BadInput, match=message):
        read(content, "data.jsonl")


def test_a_row_with_an_unquoted_comma_is_refused(samples, read):
    with pytest.raises(samples.BadInput, match="record 1: it has more cells"):
        read("text\nWell, no", "data.csv")


def test_the_default_text_repeats_nothing(samples):
    texts = samples.read_samples(None)["sample"][:]
    assert len(set(texts)) == len(texts) > 1000


def test_a_space_after_a_comma_is_text_unless_the_header_has_one_too(read):
    assert read("prompt,completion\nTwo, three\n", "a.csv")[0]["completion"] == " three"
    assert read('prompt, completion\nTwo, "3, 4"\n', "b.csv")[0]["completion"] == "3, 4"


@pytest.mark.parametrize("role", ["Human:", " USER ", "\uff55ser"])
def test_a_role_as_typed_is_the_usual_one(read, role):
    record = {"messages": [CHAT[0] | {"role": role}, CHAT[1]]}
    assert read(json.dumps(record), "chat.jsonl")[0]["messages"] == CHAT


@pytest.mark.parametrize("saved", AS_SAVED)
def test_excels_line_and_markdowns_fences_are_no_part_of_the_data(read, saved):
    rows = [{"prompt": "a,b", "completion": "c"}]
    for name, text in {
        "excel.csv": "sep=|\nprompt|completion\na,b|c",
        "fenced.csv": '```csv\nprompt,completion\n"a,b","c"\n```\n',
        "fenced.jsonl": f"```json\n{json.dumps(rows[0])}\n```\n",
        "fenced.txt": f"```\n{json.dumps(rows, indent=2)}\n```",
    }.items():
        if saved != "trailing spaces" or not name.endswith(".csv"):  # there they are a cell's
            assert read(AS_SAVED[saved](text), name) == rows, name


def test_a_text_column_beside_an_instruction_is_its_input(read):
    (sample,) = read(
        json.dumps({"instruction": "Answer.", "text": "Why?", "output": "So."}), "a.json"
    )
    assert [each["content"] for each in sample["messages"]] == ["Answer.\n\nWhy?", "So."]
