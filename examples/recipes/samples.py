"""Makes a dataset for TRL's SFTTrainer. It lies on disk, in the cache of `datasets`."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import layouts
import sources
from datasets import Dataset, Features, Json, List, Value
from datasets.exceptions import DatasetGenerationError
from sources import BadData, Row


def read_samples(source: str | None, has_template: bool = True) -> Dataset:
    """With no source, Python's own language reference, which needs no download."""
    if source is None:
        found = sources.paragraphs("\n\n".join(topics.values()).split("\n"))
        # The reference repeats some paragraphs, which would then be held out and trained on too.
        return Dataset.from_dict({"text": list(dict.fromkeys(row["text"] for row in found))})
    files = sources.files_of(source)
    places = {str(each): each for each in files} or {source: sources.from_the_hub(source)}
    # The cache goes by these arguments, so they must change when a file or its reader does.
    read = [*files, Path(layouts.__file__), Path(sources.__file__)]
    stamps = tuple((each.stat().st_size, each.stat().st_ctime_ns) for each in read)
    arguments = {"places": places, "has_template": has_template, "_stamps": stamps}
    if (first := next(_samples(places, has_template), None)) is None:
        raise BadData(f"{source} is empty")
    features = Features({name: _feature(value) for name, value in first.items()})
    try:
        return Dataset.from_generator(_samples, features, gen_kwargs=arguments)
    except DatasetGenerationError as error:
        raise error.__cause__ or error from None


def _samples(places: dict[str, Any], has_template: bool, _stamps: Any = None) -> Iterator[Row]:
    first = None
    for name, place in places.items():
        read = sources.file_records if isinstance(place, Path) else sources.table_records
        records, end = read(place), object()
        for number in count(1):
            try:
                if (record := next(records, end)) is end:
                    break
                sample = layouts.to_sample(record, has_template)
                first = first or _kind(sample)
                if _kind(sample) != first:
                    raise BadData(f"it has {_kind(sample)}, but the first has {first}")
            except BadData as error:
                raise BadData(f"{name}, record {number}: {error}") from None
            yield sample


def _kind(sample: Row) -> str:
    names = (name for name in sample if name not in ("tools", "chat_template_kwargs"))
    return f"{' and '.join(names)} as {'a chat' if layouts.is_chat(sample) else 'plain text'}"


def _feature(value: object) -> Any:
    """Messages are kept as JSON, so that each has its own fields and no other's."""
    if isinstance(value, str):
        return Value("string")
    return List(Json()) if isinstance(value, list) else Json()
