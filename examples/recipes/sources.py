"""The records of a file, a folder or a dataset on the Hub, one at a time.

JSON and CSV do not go through `datasets`' own readers, which would hold a JSON array in memory
whole, and turn text such as "2026-01-02" or "007" into dates and numbers.
"""

import codecs
import csv
import re
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import datasets
import ijson
from datasets.data_files import DataFilesList, get_data_patterns

Row = dict[str, Any]

_JSON, _TABLES, _ARROW = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".arrow")
_SUFFIXES = (*_JSON, *_TABLES, *_ARROW, ".txt", ".md")
_LONGEST_FIELD = 1 << 30
_GLANCE = 4096  # bytes at each end of a file
# Data that was copied from a web page or a chat often comes inside Markdown's fences.
_OPENING_FENCE, _CLOSING_FENCE = rb"\s*```[^\r\n]*", rb"[\r\n]\s*```\s*\Z"


class BadInput(ValueError):
    """It stops the job."""


class Unusable(BadInput):
    """A record with nothing to learn. A few of these are skipped."""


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
            raise BadInput(f"{source} holds no file to train on, of {', '.join(_SUFFIXES)}")
        return files
    if path.exists():
        return [path]
    if path.suffix.lower() in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise BadInput(f"cannot read {source}: No such file or directory")
    return []


def from_the_hub(name: str) -> datasets.Dataset:
    try:
        return datasets.load_dataset(name, split="train")
    except (OSError, ValueError) as error:
        raise BadInput(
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
            if "\0" in text.read(_GLANCE):
                raise BadInput("it holds NUL bytes, so it is not text: save it as UTF-8")
        body, start = _body(path)
        if suffix in _TABLES:
            yield from _rows(path, is_fenced=body.stop < path.stat().st_size)
        elif suffix in _JSON or re.match(rb'(\[\s*)?\{\s*"', start):
            yield from _json(path, body, is_array=start.startswith(b"[")) if start else ()
        else:
            with open(path, encoding="utf-8-sig") as text:
                yield from paragraphs(text)
    except UnicodeDecodeError:
        raise BadInput("it is not UTF-8: save it as UTF-8") from None
    except OSError as error:
        raise BadInput(f"cannot read it: {error.strerror or error}") from None


def paragraphs(lines: Any) -> Iterator[Row]:
    for has_text, run in groupby(map(str.rstrip, lines), key=bool):
        if has_text:
            yield {"text": "\n".join(run)}


def _parquet(path: str) -> Any:
    from pyarrow import ArrowInvalid

    try:
        return datasets.IterableDataset.from_parquet(path)
    except ArrowInvalid as error:
        raise BadInput(str(error)) from None


def _body(path: Path) -> tuple[range, bytes]:
    """Where the records lie, without a byte-order mark or fences, and how they begin."""
    size = path.stat().st_size
    with open(path, "rb") as raw:
        head = raw.read(_GLANCE)
        raw.seek(max(size - _GLANCE, 0))
        closing = re.search(_CLOSING_FENCE, raw.read())
    first = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    if closing and (opening := re.match(_OPENING_FENCE, head[first:])):
        first, size = first + opening.end(), size - len(closing[0])
    return range(first, size), head[first:size].lstrip()


def _json(path: Path, body: range, is_array: bool) -> Iterator[Row]:
    with open(path, "rb") as raw:
        raw.seek(body.start)
        inside = SimpleNamespace(read=lambda size: raw.read(min(size, body.stop - raw.tell())))
        try:
            prefix = "item" if is_array else ""
            yield from ijson.items(inside, prefix, multiple_values=True, use_float=True)
        except ijson.JSONError as error:
            raise BadInput(f"it is not JSON: {str(error).splitlines()[0]}") from None


def _rows(path: Path, is_fenced: bool) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_FIELD)
    with open(path, encoding="utf-8-sig") as text:
        lines = islice(filter(str.strip, text), is_fenced, None)
        header = next(lines, "")
        delimiter = max(",;\t", key=header.count)
        if named := re.fullmatch(r'"?sep=(.)"?', header.strip(" \n"), re.IGNORECASE):  # for Excel
            delimiter, header = named[1], next(lines, "")
        # A space before a value may belong to it, unless the header has such spaces too.
        form: Row = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in header}
        names = next(csv.reader([header], **form), [])
        try:
            for cells in csv.reader(text, strict=True, **form):
                if any(map(str.strip, cells[len(names) :])):
                    raise BadInput(f"it has more cells than the columns {names}: quote the text")
                if "".join(cells).strip() not in ("", "```" * is_fenced):
                    yield dict(zip(names, cells, strict=False))
        except csv.Error as error:
            raise BadInput(f"it is not CSV: {error}") from None


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(each) for key, each in value.items() if each is not None}
    return list(map(_without_none, value)) if isinstance(value, list) else value
