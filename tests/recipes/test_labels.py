"""What is learnt of a file, under the real chat templates that TRL ships."""

import json
import re
from functools import cache
from importlib import import_module
from importlib.resources import files
from itertools import groupby

import pytest

ENDS = {
    "llama3_2": "<|eot_id|>",
    "qwen3": "<|im_end|>",
    "gemma3": "<end_of_turn>",
    "smollm2": "<|im_end|>",
}
each_template = pytest.mark.parametrize("template", ENDS)


@cache
def tokenizer_of(name):
    """Its tokens merge across spaces and line ends, as real ones can."""
    import tokenizers
    import transformers

    template = (files("trl") / f"chat_templates/{name}.jinja").read_text()
    core = tokenizers.ByteLevelBPETokenizer()
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    core.train_from_iterator(["Name a river. The Ebro.", template], 400, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core._tokenizer, bos_token="<bos>", eos_token="<eos>"
    )
    tokenizer.add_tokens(re.findall(r"<\|\w+\|>|<\w+_of_turn>", template), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


QUESTION, ANSWER = turn("user", "Name a river."), turn("assistant", "The Ebro.")


@pytest.fixture
def label(samples, tmp_path):
    def write_and_label(records, template, limit=2000, **options):
        (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
        labeller = import_module("labels").Labeller(tokenizer_of(template), limit, **options)
        return samples.labelled(samples.read_samples(str(path)), labeller, 0)

    return write_and_label


def learnt(data, template):
    """Each run of learnt tokens, without Qwen 3's empty reasoning and the line end before it."""
    runs = (groupby(row, lambda each: each >= 0) for row in data.train["labels"])
    texts = [tokenizer_of(template).decode(list(ids)) for run in runs for on, ids in run if on]
    return [each.replace("<think>\n\n</think>", "").strip() for each in texts]


SPELLINGS = {
    **{
        role: {
            "conversations": [
                {"from": "human", "value": "Hi"},
                {"from": role, "value": "The Ebro."},
            ]
        }
        for role in ("gpt", "chatgpt", "Bing", "bard", "model", "bot")
    },
    "parts": {
        "messages": [
            turn("user", [{"type": "text", "text": "Name a river."}]),
            turn(
                "assistant", [{"type": "text", "text": "The "}, {"type": "text", "text": "Ebro."}]
            ),
        ]
    },
    "weight 0": {"messages": [QUESTION, turn("assistant", "Wrong.", weight=0), QUESTION, ANSWER]},
    "a system turn": {"messages": [turn("developer", "Be brief."), QUESTION, ANSWER]},
    "a last question": {"messages": [QUESTION, ANSWER, QUESTION]},
    "a pair": {"prompt": [QUESTION, turn("assistant", "Wrong."), QUESTION], "completion": [ANSWER]},
    "Alpaca": {"instruction": "Answer.", "text": "Name a river.", "output": "The Ebro."},
}


@each_template
def test_each_spelling_teaches_the_answer_and_its_end_alone(label, template):
    data = label(SPELLINGS.values(), template)
    assert learnt(data, template) == [f"The Ebro.{ENDS[template]}"] * len(SPELLINGS)


@each_template
def test_every_answer_is_learnt_after_the_prompt_that_the_model_would_get(label, template):
    first = turn("assistant", "<think>\nIn Spain.\n</think>\n\nThe Ebro.")
    chat = [QUESTION, first, turn("user", "Another."), turn("assistant", "The Po.")]
    data, tokenizer = label([{"messages": chat}], template), tokenizer_of(template)
    wanted = [each["content"] + ENDS[template] for each in chat[1::2]]
    assert learnt(data, template) == wanted
    assert len(data.train) == (2 if template == "qwen3" else 1)  # which drops earlier reasoning
    prompt = tokenizer.apply_chat_template(chat[:3], add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(data.train[-1]["input_ids"]).startswith(prompt)


CALL = {"type": "function", "function": {"name": "find_river", "arguments": '{"land": "es"}'}}
WITH_TOOLS = [QUESTION, turn("assistant", None, tool_calls=[CALL]), turn("tool", "Ebro"), ANSWER]


@pytest.mark.parametrize("template", ["llama3_2", "qwen3"])
def test_a_tool_call_is_learnt_and_its_result_is_not(label, template):
    call, answer = learnt(label([{"messages": WITH_TOOLS}], template), template)
    assert "find_river" in call and "Ebro" not in call and answer.startswith("The Ebro.")


@pytest.mark.parametrize(
    ("template", "chat", "cause"),
    [
        ("smollm2", WITH_TOOLS, "record 9: the chat template would drop a tool call of turn 2"),
        ("gemma3", WITH_TOOLS, "record 9: the chat template would drop a tool call of turn 2"),
        ("qwen3", [QUESTION, turn("critic", "No."), ANSWER], "record 9: the role 'critic'"),
        ("mistral_nemo", [turn("system", "Be brief."), QUESTION, ANSWER], "record 9: .* turn 1"),
    ],
)
def test_one_turn_that_would_be_lost_stops_the_job(samples, label, template, chat, cause):
    with pytest.raises(samples.BadInput, match=cause):
        label([{"messages": [QUESTION, ANSWER]}] * 8 + [{"messages": chat}], template)


def test_a_few_unusable_records_are_skipped_and_counted(label):
    long = " la" * 200
    pairs = [("Hi", "Yes."), ("Hi", long), ("Hi", " "), (long, "Yes."), *[("Hi", "Yes.")] * 4]
    data = label([{"instruction": a, "output": b} for a, b in pairs], "qwen3", limit=80)
    assert (
        "6 records kept, 1 of them cut short at 80 tokens and 0 held out; 2 skipped" in data.summary
    )
    assert 'record 3: "output" must be text' in data.summary and "Yes.<|im_end|>]]" in data.summary
    assert len(data.train) == 6 and data.longest == 80


def test_many_stop_the_job(samples, label):
    records = [{"prompt": " la" * count, "completion": " Yes."} for count in (1, *[99] * 5)]
    with pytest.raises(samples.BadInput, match=r"5 of 6 .* record 2: .* Raise --max_length"):
        label(records, "qwen3", limit=32)
    assert len(label(records, "qwen3", limit=32, keeps_end=True).train) == 6


def test_a_completion_is_learnt_without_its_prompt_unless_all_is_asked_for(label):
    records = [{"prompt": "Name a river.", "completion": "Ebro"}]
    assert learnt(label(records, "qwen3"), "qwen3") == ["Ebro<eos>"]
    assert learnt(label(records, "qwen3", learns_all=True), "qwen3") == ["Name a river.Ebro<eos>"]
