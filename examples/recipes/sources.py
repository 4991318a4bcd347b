"""The records of a file, a folder or a dataset on the Hub, one at a time.

JSON and CSV do not go through `datasets`' own readers, which would hold a JSON array in memory
whole, and turn text such as "2026-01-02" or "007" into dates and numbers.
"""

import codecs
import csv
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import datasets
import ijson
from datasets.data_files import DataFilesList, get_data_patterns

Row = dict[str, Any]

_JSON, _TABLES, _ARROW = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".arrow")
_SUFFIXES = (*_JSON, *_TABLES, *_ARROW, ".txt", ".md")
_LONGEST_FIELD = 1 << 30


class BadData(ValueError):
    pass


def files_of(source: str) -> list[Path]:
    """Empty for a name on the Hub. Of a folder with splits, only the files for training."""
    path = Path(source).expanduser().absolute()
    if path.is_dir():
        try:
            patterns = get_data_patterns(str(path)).get("train", [])
        except FileNotFoundError:
            patterns = []
        found = map(Path, DataFilesList.from_patterns(patterns, str(path))) if patterns else ()
        files = sorted(each for each in found if each.suffix.lower() in _SUFFIXES)
        # `save_to_disk` describes its Arrow files in JSON.
        files = [each for each in files if each.suffix == ".arrow"] or files
        if not files:
            raise BadData(f"{source} holds no file to train on, of {', '.join(_SUFFIXES)}")
        return files
    if path.exists():
        return [path]
    if path.suffix.lower() in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise BadData(f"cannot read {source}: No such file or directory")
    return []


def from_the_hub(name: str) -> datasets.Dataset:
    try:
        return datasets.load_dataset(name, split="train")
    except (OSError, ValueError) as error:
        raise BadData(
            f"{name} is no file or folder, and the Hub gave no dataset: {error}"
        ) from None


def table_records(table: Any) -> Iterator[Row]:
    """Arrow gives every message the fields of every other, filled with None."""
    return map(_without_none, table)


def file_records(path: Path) -> Iterator[Row]:
    suffix = path.suffix.lower()
    try:
        if suffix in _ARROW:
            reader = datasets.Dataset.from_file if suffix == ".arrow" else _parquet
            yield from table_records(reader(str(path)))
            return
        with open(path, encoding="utf-8-sig") as text:
            start = text.read(4096)
        if "\0" in start:
            raise BadData("it holds NUL bytes, so it is not text: save it as UTF-8")
        if suffix in _TABLES:
            yield from _rows(path)
        elif suffix in _JSON or re.match(r'\s*(\[\s*)?\{\s*"', start):
            yield from _json(path, start.lstrip()[:1]) if start.strip() else ()
        else:
            with open(path, encoding="utf-8-sig") as text:
                yield from paragraphs(text)
    except UnicodeDecodeError:
        raise BadData("it is not UTF-8: save it as UTF-8") from None
    except OSError as error:
        raise BadData(f"cannot read it: {error.strerror or error}") from None


def paragraphs(lines: Any) -> Iterator[Row]:
    for has_text, run in groupby(map(str.rstrip, lines), key=bool):
        if has_text:
            yield {"text": "\n".join(run)}


def _parquet(path: str) -> Any:
    from pyarrow import ArrowInvalid

    try:
        return datasets.IterableDataset.from_parquet(path)
    except ArrowInvalid as error:
        raise BadData(str(error)) from None


def _json(path: Path, first: str) -> Iterator[Row]:
    with open(path, "rb") as raw:
        raw.seek(3 if raw.read(3) == codecs.BOM_UTF8 else 0)
        try:
            prefix = "item" if first == "[" else ""
            yield from ijson.items(raw, prefix, multiple_values=True, use_float=True)
        except ijson.JSONError as error:
            raise BadData(f"it is not JSON: {str(error).splitlines()[0]}") from None


def _rows(path: Path) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_FIELD)
    with open(path, encoding="utf-8-sig") as text:
        header = next((line for line in text if line.strip()), "")
        delimiter = max(",;\t", key=header.count)
        # A space before a value may belong to it, unless the header has such spaces too.
        form: Row = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in header}
        names = next(csv.reader([header], **form), [])
        try:
            for cells in csv.reader(text, strict=True, **form):
                if any(map(str.strip, cells[len(names) :])):
                    raise BadData(f"it has more cells than the columns {names}: quote the text")
                if any(map(str.strip, cells)):
                    yield dict(zip(names, cells, strict=False))
        except csv.Error as error:
            raise BadData(f"it is not CSV: {error}") from None


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(each) for key, each in value.items() if each is not None}
    return list(map(_without_none, value)) if isinstance(value, list) else value
