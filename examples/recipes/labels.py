"""A sample's tokens, and which of them are learnt."""

from itertools import groupby
from typing import Any

from chats import Chats, Text, common_length
from sources import Row, Unusable

NOT_LEARNT = -100
_SHOWN_OF_A_PART = 200  # characters


class Labeller:
    def __init__(
        self, tokenizer: Any, limit: int | None, keeps_end: bool = False, learns_all: bool = False
    ) -> None:
        """A sequence is cut to `limit` tokens. With `learns_all`, questions are learnt too."""
        self.tokenizer, self.limit = tokenizer, limit
        self._kept = slice(-limit, None) if keeps_end and limit else slice(limit)
        self._learns_all, self._chats = learns_all, Chats(tokenizer)

    def __call__(self, sample: Row) -> Row:
        """The `input_ids` and `labels` of each of its sequences, and whether any `is_cut`."""
        is_chat = "messages" in sample
        found: Row = {"input_ids": [], "labels": [], "is_cut": False}
        for text in self._chats.texts(sample) if is_chat else [self._plain(sample)]:
            if self._learns_all:
                if any(each.get("weight") == 0 for each in sample.get("messages", ())):
                    raise Unusable("it cannot be learnt whole, since an answer in it has weight 0")
                text = Text(text.whole, [(0, len(text.whole))])
            ids, labels = self._tokens(text, is_chat)
            found["is_cut"] |= len(ids[self._kept]) < len(ids)
            if any(each != NOT_LEARNT for each in labels[self._kept][1:]):
                found["input_ids"].append(ids[self._kept])
                found["labels"].append(labels[self._kept])
        if not found["labels"]:
            raise Unusable(
                f"it has {len(ids):,} tokens, and no answer within the first {self.limit:,}. "
                "Raise --max_length"
            )
        return found

    def shown(self, input_ids: list[int], labels: list[int]) -> str:
        """With [[ and ]] around what is learnt."""
        parts, pairs = [], zip(input_ids, labels, strict=True)
        for is_learnt, run in groupby(pairs, key=lambda pair: pair[1] != NOT_LEARNT):
            text, half = self.tokenizer.decode([token for token, _ in run]), _SHOWN_OF_A_PART // 2
            text = f"{text[:half]} ... {text[-half:]}" if len(text) > 3 * half else text
            parts.append(f"[[{text}]]" if is_learnt else text)
        return "".join(parts)

    def _plain(self, sample: Row) -> Text:
        prompt, end = sample.get("prompt", ""), self.tokenizer.eos_token
        whole = (
            prompt + sample["text" if "text" in sample else "completion"].removesuffix(end) + end
        )
        return Text(whole, [(len(prompt), len(whole))])

    def _tokens(self, text: Text, is_chat: bool) -> tuple[list[int], list[int]]:
        """A part begins and ends where the tokens of the text up to there stop being the same."""
        ends = sorted({len(text.whole), *(at for part in text.learnt for at in part)})
        texts = [text.whole[:end] for end in ends]
        # A template writes its own special tokens.
        found = self.tokenizer(texts, add_special_tokens=not is_chat, verbose=False)["input_ids"]
        ids = found[-1]
        before = {end: common_length(each, ids) for end, each in zip(ends, found, strict=True)}
        labels = [NOT_LEARNT] * len(ids)
        for start, end in text.learnt:
            labels[before[start] : before[end]] = ids[before[start] : before[end]]
        return ids, labels
