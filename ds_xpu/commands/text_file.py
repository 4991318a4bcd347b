"""The files that `config` and `hostfile` read. DeepSpeed opens both as plain UTF-8."""

import codecs
import shlex

from ds_xpu.commands.findings import Check, fix


def check_encoding(check_id: str, content: bytes, path: str) -> Check | None:
    """A failure if DeepSpeed could not decode the file."""
    for encoding, marks in (
        ("UTF-32", (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)),
        ("UTF-16", (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
    ):
        if content.startswith(marks):
            summary = f"line 1: the file is {encoding}, and DeepSpeed reads UTF-8."
            return Check(check_id, "fail", summary, _copy(f"iconv -f {encoding} -t UTF-8", path))
    try:
        content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        summary = (
            f"line {line}: byte {content[error.start]:#x} is not UTF-8, which DeepSpeed reads."
        )
        return Check(check_id, "fail", summary, "Save the file as UTF-8, or retype that line.")
    if b"\0" in content:
        line = content.count(b"\n", 0, content.index(b"\0")) + 1
        summary = f"line {line}: the file has NUL bytes: stray ones, or half of UTF-16."
        return Check(check_id, "fail", summary, _copy(r"tr -d '\000'", path))
    return None


def remove_bom(path: str) -> str:
    return _copy("tail -c +4", path)


def _copy(converter: str, path: str) -> str:
    """With `set -C`, the shell refuses to write over a file that exists."""
    command = f"(set -C; {converter} < {shlex.quote(path)} > {shlex.quote(path + '.utf8')})"
    return fix("Make a copy in plain UTF-8, and use that:", command)
