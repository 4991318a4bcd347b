"""Reads records into samples, and labels them. Both lie on disk, in the cache of `datasets`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import layouts
import sources
from datasets import Dataset, Features, List, Value
from datasets.exceptions import DatasetGenerationError
from labels import Labeller
from sources import BadInput, Row, Unusable

_MOST_HELD_OUT = 1000
_MOST_SKIPPED = 0.05  # or, of a short file, three records but no more than a quarter
_ENOUGH_TO_GIVE_UP = 100  # unusable records at the start
_REFERENCE = "Python's language reference"
_READ = Features(dict.fromkeys(["place", "layout", "sample", "flaw"], Value("string")))
_TOKENS = List(List(Value("int32")))
_LABELLED = Features(
    {"input_ids": _TOKENS, "labels": _TOKENS, "is_cut": Value("bool"), "flaw": Value("string")}
)


@dataclass
class Data:
    train: Dataset
    held_out: Dataset | None
    tokens: int  # in `train`
    longest: int
    summary: str


def read_samples(source: str | None, has_template: bool = True) -> Dataset:
    """For each record, its `sample` as JSON, or the `flaw` that makes it unusable."""
    places: dict[str, Any] = {_REFERENCE: None}  # which needs no download
    files = [] if source is None else sources.files_of(source)
    if source is not None:
        places = {str(each): each for each in files} or {source: sources.from_the_hub(source)}
    # The cache goes by these arguments, so they must change when a file or its reader does.
    read = [*files, *sorted(Path(__file__).parent.glob("*.py"))]
    stamps = tuple((each.stat().st_size, each.stat().st_ctime_ns) for each in read)
    arguments = {"places": places, "has_template": has_template, "_stamps": stamps}
    if next(_samples(places, has_template), None) is None:
        raise BadInput(f"{source} is empty")
    try:
        samples = Dataset.from_generator(_samples, _READ, gen_kwargs=arguments)
    except DatasetGenerationError as error:
        raise error.__cause__ or error from None
    _usable(samples, samples)
    return samples


def first_of(samples: Dataset) -> tuple[str, Row]:
    """The layout and the sample of the first usable record."""
    row = next(each for each in samples if not each["flaw"])
    return row["layout"], json.loads(row["sample"])


def labelled(
    samples: Dataset, labeller: Labeller, held_out_share: float, processes: int | None = None
) -> Data:
    every = samples.map(
        _label,
        fn_kwargs={"labeller": labeller},
        features=_LABELLED,
        remove_columns=samples.column_names,
        num_proc=processes,
    )
    kept, skipped = _usable(every, samples)
    train, held_out, first = every.select(kept), None, every[kept[0]]
    cut = sum(train["is_cut"][:])
    if held := min(int(len(kept) * held_out_share), _MOST_HELD_OUT):
        train, held_out = train.train_test_split(held, seed=0).values()
    train = _sequences(train)
    lengths = train["length"][:]
    shown = labeller.shown(first["input_ids"][-1], first["labels"][-1])
    summary = (
        f"Read as {first_of(samples)[0]}: {len(kept):,} records kept, {cut:,} of them cut short"
        f"{f' at {labeller.limit:,} tokens' if cut else ''} and {held:,} held out; "
        f"{len(every) - len(kept):,} skipped.{skipped and f' The first is {skipped}.'}\n"
        "The first sample, with [[ and ]] around what is learnt:\n"
        + "\n".join(f"  | {line}" for line in shown.splitlines())
    )
    return Data(train, held_out and _sequences(held_out), sum(lengths), max(lengths), summary)


def _samples(places: dict[str, Any], has_template: bool, _stamps: Any = None) -> Iterator[Row]:
    first = None  # its kind
    for name, place in places.items():
        records, end = _records(place), object()
        for number in count(1):
            row = dict.fromkeys(_READ, "") | {"place": f"{name}, record {number}"}
            try:
                if (record := next(records, end)) is end:
                    break
                row["layout"], sample = layouts.to_sample(record, has_template)
                first = first or layouts.kind_of(sample)
                if layouts.kind_of(sample) != first:
                    raise BadInput(f"it is {layouts.kind_of(sample)}, but the first is {first}")
                row["sample"] = json.dumps(sample)
            except BadInput as error:
                if not isinstance(error, Unusable) or (not first and number == _ENOUGH_TO_GIVE_UP):
                    raise BadInput(f"{row['place']}: {error}") from None
                row["flaw"] = str(error)
            yield row


def _records(place: Any) -> Iterator[Row]:
    if place is None:
        found = sources.paragraphs("\n\n".join(topics.values()).split("\n"))
        # The reference repeats some paragraphs, which would then be held out and trained on too.
        return ({"text": text} for text in dict.fromkeys(row["text"] for row in found))
    return (sources.file_records if isinstance(place, Path) else sources.table_records)(place)


def _label(row: Row, labeller: Labeller) -> Row:
    nothing = {"input_ids": [], "labels": [], "is_cut": False, "flaw": row["flaw"]}
    try:
        return nothing if row["flaw"] else nothing | labeller(json.loads(row["sample"]))
    except Unusable as error:
        return nothing | {"flaw": str(error)}
    except BadInput as error:
        raise BadInput(f"{row['place']}: {error}") from None


def _usable(rows: Dataset, samples: Dataset) -> tuple[list[int], str]:
    """The rows without a flaw, and the first of the others with its cause. Many stop the job."""
    flaws = rows["flaw"][:]
    kept = [at for at, flaw in enumerate(flaws) if not flaw]
    causes = (f"{samples[at]['place']}: {flaw}" for at, flaw in enumerate(flaws) if flaw)
    first, skipped = next(causes, ""), len(rows) - len(kept)
    if skipped > max(_MOST_SKIPPED * len(rows), min(3, len(rows) // 4)):
        raise BadInput(f"{skipped:,} of {len(rows):,} records are unusable. The first is {first}")
    return kept, first


def _sequences(records: Dataset) -> Dataset:
    def flattened(batch: Row) -> Row:
        found = {name: list(chain(*batch[name])) for name in ("input_ids", "labels")}
        return found | {"length": list(map(len, found["labels"]))}

    return records.map(flattened, batched=True, batch_size=100, remove_columns=records.column_names)
